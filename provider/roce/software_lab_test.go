//go:build lab && linux

package roce_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/gopacket/layers"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
	"github.com/rdmaconn/rdmaconn/internal/wire/dissect"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/qos"
)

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
			runAgainstRstream(t, c, run, run.Client, server)

			l := s.Listener(t)
			client := rstreamClient(t, l, run)
			c = conntest.Accept(t, l)
			require.Equal(t, link.pathMTU, c.Info().Path.MTU.Value)
			runAgainstRstream(t, c, run, run.Server, client)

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

// TestLabSoftwareOnTheWire decodes the traffic with rstream in each IP family, using
// tshark and gopacket, and checks the class of every packet.
func TestLabSoftwareOnTheWire(t *testing.T) {
	guest := lab.Guest(t, 1)
	capture := guest.Capture(t, rail)
	s, p := onHost(t, softib.Config{})
	s.Dialer.Class = qos.LowLatency
	for _, ip := range []netip.Addr{guest.Addr(rail), guest.Addr6(rail)} {
		addr, server := rstreamServer(t, ip, shortRun)
		c := dialAddr(t, s, addr)
		require.True(t, c.Info().ClassApplied)
		runAgainstRstream(t, c, shortRun, shortRun.Client, server)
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
	if runIfEchoer(t) {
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

func TestLabSoftwareUnprivileged(t *testing.T) {
	if lab.Role() == "nobody" {
		require.NotZero(t, os.Getuid())
		c, err := conn.Dial("roce", os.Getenv("ADDR"))
		require.NoError(t, err)
		require.Equal(t, provider.Software, c.(*conn.Conn).Info().Backend)
		_, err = shortRun.Client(c)
		require.NoError(t, err)
		require.NoError(t, c.Close())
		return
	}
	addr, server := rstreamServer(t, lab.Guest(t, 1).Addr(rail), shortRun)
	lab.Host.Spawn(t, "nobody", lab.Unprivileged(0), lab.Env("ADDR", addr)).Wait()
	_, err := shortRun.Elapsed(server.Wait())
	require.NoError(t, err)
}

func TestLabSoftwareWithoutOffload(t *testing.T) {
	addr, server := rstreamServer(t, lab.Guest(t, 1).Addr(rail), shortRun)
	s := streams(roce.Software(roce.Config{DisableOffload: true}), lab.Host.Addr(rail))
	runAgainstRstream(t, dialAddr(t, s, addr), shortRun, shortRun.Client, server)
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

// The kernel's rxe driver holds UDP port 4791 on every address of a guest.
func TestLabSoftwarePortTaken(t *testing.T) {
	if guest := lab.Guest(t, 1); guest.Enter(t) {
		lc := conn.ListenConfig{Backend: provider.Software}
		_, err := lc.Listen(t.Context(), "roce", netip.AddrPortFrom(guest.Addr(rail), 0).String())
		require.ErrorIs(t, err, conn.ErrNoDevice)
		require.ErrorContains(t, err, "rdma_rxe")
	}
}

// A client that restarts with the same GUID and queue pair number as before is
// rejected as stale by Linux, which also ends the old connection.
func TestLabSoftwareStale(t *testing.T) {
	if runIfEchoer(t) {
		return
	}
	e := startEchoer(t, lab.Guest(t, 1), time.Minute)
	same := rand.Uint64() | 1<<20
	// A provider's first two random numbers are its GUID and its first queue pair number.
	sameIDs := func() softib.Config {
		var draws atomic.Int32
		return softib.Config{Rand: func() uint64 {
			if draws.Add(1) <= 2 {
				return same
			}
			return rand.Uint64()
		}}
	}
	s, p := onHost(t, sameIDs())
	requireEcho(t, dialAddr(t, s, e.addr), 100)
	require.NoError(t, p.Close())

	s, _ = onHost(t, sameIDs())
	retried := make(chan error, 16)
	s.Dialer.Trace = &conn.Trace{Retry: func(a conn.Attempt, _ time.Duration) { retried <- a.Err }}
	requireEcho(t, dialAddr(t, s, e.addr), 100)
	require.NotEmpty(t, retried)
	require.ErrorContains(t, <-retried, "stale")
	_, why := e.ended(t)
	require.NotEqual(t, "<nil>", why)
}
