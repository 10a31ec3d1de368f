//go:build lab

package conn_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
)

// iwarpWithTimeout sets up software iWARP with a failure timeout.
func iwarpWithTimeout(timeout time.Duration) conntest.Setup {
	s := over(iwarp.Software(iwarp.Config{}), "")
	s.Dialer.FailureTimeout, s.Listen.FailureTimeout = timeout, timeout
	return s
}

// startIWARPEcho is startSoftwareEcho for iWARP.
func startIWARPEcho(t *testing.T, m lab.Machine, timeout time.Duration) (peer *lab.Process, port uint16) {
	return startSoftwareEcho(t, m, "iwarp", timeout)
}

// startSoftwareEcho has serveSoftwareEcho listen on all of a machine's addresses.
func startSoftwareEcho(t *testing.T, m lab.Machine, network string, timeout time.Duration) (peer *lab.Process, port uint16) {
	port = lab.Port(t)
	peer = m.Spawn(t, "echo", lab.Env("NETWORK", network), lab.Env("PORT", port), lab.Env("TIMEOUT", timeout))
	peer.WaitFor("listening")
	return peer, port
}

// serveSoftwareEcho reports whether this process is startSoftwareEcho's. If so it
// echoes until it is killed, and prints when and how each connection ends.
func serveSoftwareEcho(t *testing.T) bool {
	if lab.Role() != "echo" {
		return false
	}
	timeout, err := time.ParseDuration(os.Getenv("TIMEOUT"))
	require.NoError(t, err)
	config := conn.ListenConfig{Backend: provider.Software, FailureTimeout: timeout}
	l := conntest.Setup{Network: os.Getenv("NETWORK"), Address: ":" + os.Getenv("PORT"), Listen: config}.Listener(t)
	fmt.Println("listening")
	for {
		c, err := l.Accept()
		require.NoError(t, err)
		go func() {
			_, err := io.Copy(c, c)
			fmt.Printf("ended at %d, lost %t: %v\n", time.Now().UnixNano(), errors.Is(err, conn.ErrPeerLost), err)
			c.Close()
		}()
	}
}

// An ending is when and how some work on a connection failed.
type ending struct {
	at  time.Time
	err error
}

func untilItFails(work func() error) <-chan ending {
	ended := make(chan ending, 1)
	go func() {
		err := work()
		for err == nil {
			err = work()
		}
		ended <- ending{time.Now(), err}
	}()
	return ended
}

func readByte(c net.Conn) func() error {
	return func() error {
		_, err := c.Read(make([]byte, 1))
		return err
	}
}

// requireLostInTime checks the ending of a connection that was cut.
func requireLostInTime(t *testing.T, what string, e ending, cut time.Time, timeout time.Duration) {
	t.Helper()
	t.Logf("%s: after %v: %v", what, e.at.Sub(cut).Round(time.Millisecond), e.err)
	require.ErrorIs(t, e.err, conn.ErrPeerLost, what)
	require.LessOrEqual(t, e.at.Sub(cut), timeout*3/2, what)
}

func requireAlive(t *testing.T, endings map[string]<-chan ending) {
	t.Helper()
	for what, ended := range endings {
		select {
		case e := <-ended:
			t.Fatalf("%s: %v", what, e.err)
		default:
		}
	}
}

// TestLabIWARPCut has rdmaconn at both ends of a cable that fails.
func TestLabIWARPCut(t *testing.T) {
	for _, c := range []struct {
		name    string
		timeout time.Duration
		cut     func(lab.Machine, testing.TB, lab.Rail) func()
		outage  bool
	}{
		{"BothWays", time.Second, lab.Machine.Cut, true},
		{"TowardsTheListener", time.Second, lab.Machine.CutInbound, false},
		{"TowardsTheDialer", time.Second, lab.Machine.CutOutbound, false},
		// From about this timeout up, which includes the default, TCP's keepalives are used.
		{"TCPKeepalive", 5 * time.Second, lab.Machine.Cut, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			if serveSoftwareEcho(t) {
				return
			}
			there := lab.Namespace(t)
			there.Limit(t, lab.SIW, 400e6)
			peer, port := startIWARPEcho(t, there, c.timeout)
			dial := func() *conn.Conn {
				return dialSetup(t, iwarpWithTimeout(c.timeout), netip.AddrPortFrom(there.Addr(lab.SIW), port))
			}
			idle, busy, closing, data := dial(), dial(), dial(), conntest.Bytes(1, 1<<20)
			require.Equal(t, c.timeout, idle.Info().DetectionTime)
			var echoes atomic.Int64
			endings := map[string]<-chan ending{
				"idle": untilItFails(readByte(idle)),
				"busy": untilItFails(func() error {
					defer echoes.Add(1)
					return conntest.Echo(busy, data)
				}),
			}
			if c.outage {
				start := time.Now()
				require.NotZero(t, there.Outage(t, lab.SIW, c.timeout/4), "frames dropped")
				time.Sleep(time.Until(start.Add(c.timeout * 5 / 4)))
			}
			twoMore := echoes.Load() + 2
			for echoes.Load() < twoMore {
				requireAlive(t, endings)
				time.Sleep(time.Millisecond)
			}
			requireAlive(t, endings)
			require.NotContains(t, peer.Output(), "ended")

			c.cut(there, t, lab.SIW)
			cut := time.Now()
			endings["closing"] = untilItFails(func() error {
				_, err := closing.Write(data[:100])
				return errors.Join(err, closing.Close())
			})
			for what, ended := range endings {
				requireLostInTime(t, what, <-ended, cut, c.timeout)
			}
			for range endings {
				report := peer.WaitFor(`ended at (\d+), lost (\w+): (.*)`)
				at, err := strconv.ParseInt(report[1], 10, 64)
				require.NoError(t, err)
				took := time.Unix(0, at).Sub(cut)
				t.Logf("listener: after %v: %s", took.Round(time.Millisecond), report[3])
				require.LessOrEqual(t, took, c.timeout*3/2)
				// If the listener can still receive, it sees the closing connection end normally.
				endedInOrder := c.name == "TowardsTheDialer" && report[3] == "<nil>"
				require.True(t, report[2] == "true" || endedInOrder, report[0])
			}
		})
	}
}

// TestLabIWARPCutFromSIW has a C program at the other end, which sends no probes.
func TestLabIWARPCutFromSIW(t *testing.T) {
	const timeout = lab.GuestTimeout
	guest, endings := lab.Guest(t, 1), map[string]<-chan ending{}
	for _, dial := range []bool{true, false} {
		greeting := rstream.Test{Size: 63, Count: 1, Verify: true}
		once := greeting
		once.Iterations = 1
		c, _ := connectSIW(t, iwarpWithTimeout(timeout), lab.Machine.Addr, dial, once)
		if dial {
			_, err := greeting.Client(c)
			require.NoError(t, err)
		}
		endings[fmt.Sprint("idle, dialed ", dial)] = untilItFails(readByte(c))
	}
	long := rstream.Test{Size: 10_001, Count: 2, Iterations: 1e6, Verify: true}
	c, _ := connectSIW(t, iwarpWithTimeout(timeout), lab.Machine.Addr, true, long)
	endings["busy"] = untilItFails(func() error {
		_, err := long.Client(c)
		return err
	})

	require.NotZero(t, guest.Outage(t, lab.SIW, timeout/4), "frames dropped")
	time.Sleep(timeout)
	requireAlive(t, endings)
	guest.Cut(t, lab.SIW)
	cut := time.Now()
	for what, ended := range endings {
		requireLostInTime(t, what, <-ended, cut, timeout)
	}
}
