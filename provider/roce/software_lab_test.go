//go:build lab && linux

package roce_test

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/gopacket/layers"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/wire/dissect"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/qos"
)

const rail = lab.RXE1

// onHost returns settings for the host's software RoCE, with a provider that has
// learnt nothing from earlier tests.
func onHost(t *testing.T, cfg softib.Config) (conntest.Setup, *softib.Provider) {
	// What is known of a link may be 100 ms old, and an earlier test may have changed it.
	link, err := net.InterfaceByName(rail.Interface())
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		mtu, err := netinfo.LinkMTU(link.Name)
		return err == nil && mtu == link.MTU
	}, lab.Patience, 10*time.Millisecond)
	cfg.Exclusive = true
	p := softib.New(udplink.Network{Buffer: udplink.StockBuffer}, cfg)
	t.Cleanup(func() { _ = p.Close() })
	return streams(p, lab.Host.Addr(rail)), p
}

func dialAddr(t *testing.T, s conntest.Setup, addr netip.AddrPort) *conn.Conn {
	t.Helper()
	c, err := s.Dialer.Dial(s.Network, addr.String())
	require.NoError(t, err)
	t.Cleanup(c.(*conn.Conn).Abort)
	require.NoError(t, c.SetDeadline(time.Now().Add(lab.Patience)))
	return c.(*conn.Conn)
}

// rstreamServer starts rstream on an address of guest 1's.
func rstreamServer(t *testing.T, ip netip.Addr, run rstream.Test) (netip.AddrPort, *lab.Process) {
	addr := netip.AddrPortFrom(ip, lab.Port(t))
	server := lab.Guest(t, 1).Start(t, "%s", run.ServerCommand(addr))
	lab.Guest(t, 1).WaitListening(t, addr.Port())
	return addr, server
}

func rstreamClient(t *testing.T, l net.Listener, run rstream.Test) *lab.Process {
	return lab.Guest(t, 1).Start(t, "%s", run.ClientCommand(l.Addr().(*net.TCPAddr).AddrPort()))
}

// play runs one end of rstream's test on c, and checks that rstream is content.
func play(t *testing.T, c *conn.Conn, run rstream.Test, end func(io.ReadWriter) (time.Duration, error), other *lab.Process) {
	t.Helper()
	require.NoError(t, c.SetDeadline(time.Now().Add(lab.Patience)))
	_, err := end(c)
	require.NoError(t, err)
	require.NoError(t, c.Close())
	_, err = run.Elapsed(other.Wait())
	require.NoError(t, err)
}

// An echoer is another process of ours, which echoes streams: through rxe in a
// guest, and in software elsewhere.
type echoer struct {
	*lab.Process
	addr netip.AddrPort
}

func startEchoer(t *testing.T, m lab.Machine, failureTimeout time.Duration) echoer {
	return startEchoerAt(t, m, netip.AddrPortFrom(m.Addr(rail), lab.Port(t)), failureTimeout)
}

func startEchoerAt(t *testing.T, m lab.Machine, addr netip.AddrPort, failureTimeout time.Duration) echoer {
	backend := provider.Software
	if strings.HasPrefix(m.String(), "guest") {
		backend = provider.Adapter
	}
	p := m.Spawn(t, "echoer", lab.Env("ADDR", addr), lab.Env("BACKEND", backend), lab.Env("TIMEOUT", failureTimeout))
	p.WaitFor("^listening")
	return echoer{p, addr}
}

// echoing reports whether this process is an echoer, once it has finished.
func echoing(t *testing.T) bool {
	if lab.Role() != "echoer" {
		return false
	}
	timeout, err := time.ParseDuration(os.Getenv("TIMEOUT"))
	require.NoError(t, err)
	lc := conn.ListenConfig{Backend: provider.Backend(os.Getenv("BACKEND")), FailureTimeout: timeout}
	l := conntest.Setup{Network: "roce", Address: os.Getenv("ADDR"), Listen: lc}.Listener(t)
	fmt.Println("listening")
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			go func() {
				defer c.Close()
				err := echo(c)
				fmt.Println("ended", time.Now().UnixNano(), err)
			}()
		}
	}()
	_, _ = io.Copy(io.Discard, os.Stdin)
	return true
}

// ended waits for a stream to end, and returns when and why it did.
func (e echoer) ended(t *testing.T) (time.Time, string) {
	m := e.WaitFor(`^ended (\d+) (.*)`)
	at, err := strconv.ParseInt(m[1], 10, 64)
	require.NoError(t, err)
	return time.Unix(0, at), m[2]
}

var someBulk = rstream.Test{Size: 70_001, Count: 2, Iterations: 2, Verify: true}

func TestLabSoftwareRstream(t *testing.T) {
	run := rstream.Test{Size: 300_001, Count: 4, Iterations: 2, Verify: true}
	for _, link := range []struct {
		mtu, pathMTU int
		loss         float64
	}{{4200, 4096, 0}, {4200, 4096, 1}, {1500, 1024, 0}, {1500, 1024, 1}} {
		t.Run(fmt.Sprintf("MTU%dLoss%v", link.mtu, link.loss), func(t *testing.T) {
			rail.SetMTU(t, link.mtu)
			if link.loss > 0 {
				rail.Lose(t, link.loss)
			}
			s, p := onHost(t, softib.Config{})
			addr, server := rstreamServer(t, lab.Guest(t, 1).Addr(rail), run)
			c := dialAddr(t, s, addr)
			require.Equal(t, link.pathMTU, c.Info().Path.MTU.Value)
			play(t, c, run, run.Client, server)

			l := s.Listener(t)
			client := rstreamClient(t, l, run)
			c = conntest.Accept(t, l)
			require.Equal(t, link.pathMTU, c.Info().Path.MTU.Value)
			play(t, c, run, run.Server, client)

			counters := p.Counters()
			t.Logf("%+v", counters)
			require.Zero(t, counters.Corrupt+counters.Malformed+counters.Truncated+counters.NotReady)
			if link.loss > 0 {
				require.NotZero(t, counters.Retransmitted)
				require.NotZero(t, counters.OutOfSequence)
			}
		})
	}
}

// TestLabSoftwareOnTheWire has tshark and gopacket read a conversation with
// rstream in each family, and checks the class of every packet.
func TestLabSoftwareOnTheWire(t *testing.T) {
	guest := lab.Guest(t, 1)
	capture := guest.Capture(t, rail)
	s, p := onHost(t, softib.Config{})
	s.Dialer.Class = qos.LowLatency
	for _, ip := range []netip.Addr{guest.Addr(rail), guest.Addr6(rail)} {
		addr, server := rstreamServer(t, ip, someBulk)
		c := dialAddr(t, s, addr)
		require.True(t, c.Info().ClassApplied)
		play(t, c, someBulk, someBulk.Client, server)
	}
	counters := p.Counters()
	require.Zero(t, counters.Corrupt+counters.Malformed+counters.Truncated, "%+v", counters)

	file, err := os.ReadFile(capture.Stop())
	require.NoError(t, err)
	packets, err := dissect.ReadCapture(bytes.NewReader(file))
	require.NoError(t, err)
	messages, data := map[string]int{}, map[netip.Addr]int{}
	for i, packet := range packets {
		bth, ok := packet.Layer(dissect.LayerTypeBTH).(*dissect.BTH)
		require.True(t, ok, "packet %d is not RoCE", i+1)
		require.Equal(t, dissect.ICRC(packet), bth.ICRC, "the ICRC of packet %d", i+1)
		from, _ := netip.AddrFromSlice(packet.NetworkLayer().NetworkFlow().Src().Raw())
		if mad, ok := packet.Layer(dissect.LayerTypeMAD).(*dissect.MAD); ok {
			if from == lab.Host.Addr(rail) || from == lab.Host.Addr6(rail) {
				messages[mad.Kind]++
			}
			continue
		}
		var class uint8
		switch ip := packet.NetworkLayer().(type) {
		case *layers.IPv4:
			class = ip.TOS
		case *layers.IPv6:
			class = ip.TrafficClass
		}
		require.Equal(t, qos.LowLatency.DSCP(), class>>2, "the DSCP of packet %d, from %v", i+1, from)
		data[from]++
	}
	require.Len(t, data, 4, "both directions of both families")
	require.GreaterOrEqual(t, min(messages["REQ"], messages["RTU"]), 2)
	require.Empty(t, capture.Malformed(lab.Host.Addr(rail)))
	require.Empty(t, capture.Malformed(lab.Host.Addr6(rail)))
}

// A listener in software answers in its dialer's class.
func TestLabSoftwareClassBetweenOurEnds(t *testing.T) {
	if echoing(t) {
		return
	}
	far := lab.Namespace(t)
	e, capture := startEchoer(t, far, 0), far.Capture(t, rail)
	s, _ := onHost(t, softib.Config{})
	s.Dialer.Class = qos.Bulk
	requireEcho(t, dialAddr(t, s, e.addr), 100_000)
	for _, addr := range []netip.Addr{lab.Host.Addr(rail), far.Addr(rail)} {
		rows := capture.Fields(lab.From(addr)+" && infiniband.bth.destqp != 1", "ip.dsfield.dscp")
		require.NotEmpty(t, rows)
		for _, row := range rows {
			require.Equal(t, []string{fmt.Sprint(qos.Bulk.DSCP())}, row, "from %v", addr)
		}
	}
}

func TestLabSoftwareMTU(t *testing.T) {
	const narrow, wide = 1024, 4096
	narrowSwitch := func(t *testing.T, m lab.Machine) {
		// The machine keeps its own MTU, and so knows nothing of this.
		m.SetMTU(t, rail, 1500)
		rail.Lose(t, 0) // for no batch to slip through whole
		m.Run(t, "ip link set %s mtu $LAB_MTU", rail.Interface())
	}
	narrowHost := func(t *testing.T, _ lab.Machine) { lab.Host.SetMTU(t, rail, 1500) }
	narrowPeer := func(t *testing.T, m lab.Machine) { m.SetMTU(t, rail, 1500) }
	narrowRoute := func(t *testing.T, m lab.Machine) {
		lab.Host.Run(t, "ip route add %v dev %s mtu 2200", m.Addr(rail), rail.Interface())
		t.Cleanup(func() { lab.Host.Run(t, "ip route delete %v", m.Addr(rail)) })
	}

	for name, machine := range map[string]func(testing.TB) lab.Machine{
		"ToSoftware": lab.Namespace,
		"ToRXE":      func(tb testing.TB) lab.Machine { return lab.Guest(tb, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			if echoing(t) {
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

	// Linux asks for its own link's MTU and no other, so it can only be told.
	for name, arrange := range map[string]func(*testing.T, lab.Machine){"NarrowHost": narrowHost, "NarrowSwitch": narrowSwitch} {
		t.Run("FromRstream/"+name, func(t *testing.T) {
			arrange(t, lab.Guest(t, 1))
			s, _ := onHost(t, softib.Config{})
			failures := make(chan error, 8)
			s.Listen.Trace = &conn.Trace{AttemptFailed: func(a conn.Attempt) { failures <- a.Err }}
			l := s.Listener(t)
			if name == "NarrowSwitch" {
				first := rstreamClient(t, l, someBulk)
				select {
				case err := <-failures:
					require.ErrorContains(t, err, "MTU, 4096 bytes")
				case <-time.After(lab.Patience / 4):
					t.Fatal("the listener saw nothing wrong")
				}
				first.Kill()
			}
			client := rstreamClient(t, l, someBulk)
			require.NotErrorIs(t, client.Exit(lab.Patience/4), os.ErrDeadlineExceeded)
			require.Contains(t, client.Output(), "Connection refused")
		})
	}

	t.Run("NarrowedLater", func(t *testing.T) {
		if echoing(t) {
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

func TestLabSoftwareUnprivileged(t *testing.T) {
	if lab.Role() == "nobody" {
		require.NotZero(t, os.Getuid())
		c, err := conn.Dial("roce", os.Getenv("ADDR"))
		require.NoError(t, err)
		require.Equal(t, provider.Software, c.(*conn.Conn).Info().Backend)
		_, err = someBulk.Client(c)
		require.NoError(t, err)
		require.NoError(t, c.Close())
		return
	}
	addr, server := rstreamServer(t, lab.Guest(t, 1).Addr(rail), someBulk)
	lab.Host.Spawn(t, "nobody", lab.Unprivileged(0), lab.Env("ADDR", addr)).Wait()
	_, err := someBulk.Elapsed(server.Wait())
	require.NoError(t, err)
}

func TestLabSoftwareWithoutOffload(t *testing.T) {
	addr, server := rstreamServer(t, lab.Guest(t, 1).Addr(rail), someBulk)
	s := streams(roce.Software(roce.Config{DisableOffload: true}), lab.Host.Addr(rail))
	play(t, dialAddr(t, s, addr), someBulk, someBulk.Client, server)
}

func TestLabSoftwareRefused(t *testing.T) {
	s, _ := onHost(t, softib.Config{})
	dial := func(m lab.Machine, port uint16) error {
		_, err := s.Dialer.Dial(s.Network, netip.AddrPortFrom(m.Addr(rail), port).String())
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		return err
	}
	guest := lab.Guest(t, 1)
	require.ErrorIs(t, dial(guest, lab.Port(t)), conn.ErrNoListener)
	require.ErrorContains(t, dial(lab.Namespace(t), lab.Port(t)), "UDP port 4791 is closed")
}

// The kernel's own rxe has the port on every address of a guest.
func TestLabSoftwarePortTaken(t *testing.T) {
	if guest := lab.Guest(t, 1); guest.Enter(t) {
		lc := conn.ListenConfig{Backend: provider.Software}
		_, err := lc.Listen(t.Context(), "roce", netip.AddrPortFrom(guest.Addr(rail), 0).String())
		require.ErrorIs(t, err, conn.ErrNoDevice)
		require.ErrorContains(t, err, "rdma_rxe")
	}
}

// A client that comes back with its last life's GUID and queue pair number is
// rejected as stale by Linux, which also ends the old connection.
func TestLabSoftwareStale(t *testing.T) {
	if echoing(t) {
		return
	}
	e := startEchoer(t, lab.Guest(t, 1), time.Minute)
	same := rand.Uint64() | 1<<20
	life := func() softib.Config {
		var draws atomic.Int32
		return softib.Config{Rand: func() uint64 {
			if draws.Add(1) <= 2 {
				return same
			}
			return rand.Uint64()
		}}
	}
	s, p := onHost(t, life())
	requireEcho(t, dialAddr(t, s, e.addr), 100)
	require.NoError(t, p.Close())

	s, _ = onHost(t, life())
	retried := make(chan error, 16)
	s.Dialer.Trace = &conn.Trace{Retry: func(a conn.Attempt, _ time.Duration) { retried <- a.Err }}
	requireEcho(t, dialAddr(t, s, e.addr), 100)
	require.NotEmpty(t, retried)
	require.ErrorContains(t, <-retried, "stale")
	_, why := e.ended(t)
	require.NotEqual(t, "<nil>", why)
}
