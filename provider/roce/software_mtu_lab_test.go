//go:build lab && linux

package roce_test

import (
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

func TestLabSoftwareMTU(t *testing.T) {
	const narrow, wide = 1024, 4096
	narrowSwitch := func(t *testing.T, m lab.Machine) {
		// Only the switch's port is narrowed. The machine's own MTU is put back, so it does not know.
		m.SetMTU(t, rail, 1500)
		rail.Lose(t, 0) // This makes the switch split batches, so that none passes whole.
		m.Run(t, "ip link set %s mtu $LAB_MTU", rail.Interface())
	}
	narrowHost := func(t *testing.T, _ lab.Machine) { lab.Host.SetMTU(t, rail, 1500) }
	narrowPeer := func(t *testing.T, m lab.Machine) { m.SetMTU(t, rail, 1500) }
	// A guest's interface still receives long packets, so the trial cannot show this.
	narrowInterface := func(t *testing.T, m lab.Machine) {
		m.Run(t, "ip link set %s mtu 1500", rail.Interface())
		t.Cleanup(func() { m.Run(t, "ip link set %s mtu $LAB_MTU", rail.Interface()) })
	}
	narrowRoute := func(t *testing.T, m lab.Machine) {
		lab.Host.Run(t, "ip route add %v dev %s mtu 2200", m.Addr(rail), rail.Interface())
		t.Cleanup(func() { lab.Host.Run(t, "ip route delete %v", m.Addr(rail)) })
	}

	for name, machine := range map[string]func(testing.TB) lab.Machine{
		"ToSoftware": lab.Namespace,
		"ToRXE":      func(tb testing.TB) lab.Machine { return lab.Guest(tb, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			if runIfEchoer(t) {
				return
			}
			m := machine(t)
			e := startEchoer(t, m, 0)
			for _, test := range []struct {
				name    string
				arrange func(*testing.T, lab.Machine)
				want    int
			}{
				{"Wide", func(*testing.T, lab.Machine) {}, wide},
				{"NarrowHost", narrowHost, narrow},
				{"NarrowRoute", narrowRoute, 2048},
				{"NarrowPeer", narrowPeer, narrow},
				{"NarrowInterface", narrowInterface, narrow},
				{"NarrowSwitch", narrowSwitch, narrow},
			} {
				t.Run(test.name, func(t *testing.T) {
					test.arrange(t, m)
					s, _ := onHost(t, softib.Config{})
					c := dialAddr(t, s, e.addr)
					require.Equal(t, test.want, c.Info().Path.MTU.Value)
					requireEcho(t, c, 100_000)
					require.NoError(t, c.Close())
				})
			}
		})
	}

	// Linux asks for its own link's MTU and no other, so the listener can only refuse it.
	for name, arrange := range map[string]func(*testing.T, lab.Machine){
		"NarrowHost":   narrowHost,
		"NarrowSwitch": narrowSwitch,
	} {
		t.Run("FromRstream/"+name, func(t *testing.T) {
			arrange(t, lab.Guest(t, 1))
			s, _ := onHost(t, softib.Config{})
			failures := make(chan error, 8)
			s.Listen.Trace = &conn.Trace{AttemptFailed: func(a conn.Attempt) { failures <- a.Err }}
			l := s.Listener(t)
			if name == "NarrowSwitch" {
				first := rstreamClient(t, l, shortRun)
				select {
				case err := <-failures:
					require.ErrorContains(t, err, "MTU, 4096 bytes")
				case <-time.After(lab.Patience / 4):
					t.Fatal("the listener saw nothing wrong")
				}
				first.Kill()
			}
			client := rstreamClient(t, l, shortRun)
			require.NotErrorIs(t, client.Exit(lab.Patience/4), os.ErrDeadlineExceeded)
			require.Contains(t, client.Output(), "Connection refused")
		})
	}

	t.Run("FromNarrowRstream", func(t *testing.T) {
		narrowInterface(t, lab.Guest(t, 1))
		s, _ := onHost(t, softib.Config{})
		l := s.Listener(t)
		client := rstreamClient(t, l, shortRun)
		c := conntest.Accept(t, l)
		require.Equal(t, narrow, c.Info().Path.MTU.Value)
		runAgainstRstream(t, c, shortRun, shortRun.Server, client)
	})

	t.Run("NarrowedLater", func(t *testing.T) {
		if runIfEchoer(t) {
			return
		}
		e := startEchoer(t, lab.Namespace(t), 0)
		s, _ := onHost(t, softib.Config{})
		c := dialAddr(t, s, e.addr)
		requireEcho(t, c, 100_000)
		lab.Host.SetMTU(t, rail, 1500)
		_, _ = c.Write(make([]byte, 8000))
		_, err := io.ReadAll(c)
		require.ErrorIs(t, err, conn.ErrPeerLost)
		require.ErrorContains(t, err, "MTU of 4096")
	})
}
