//go:build lab

package conn_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// TestLabDeviceHost has both ends in one guest.
func TestLabDeviceHost(t *testing.T) {
	here := lab.Guest(t, 1)
	if !here.Enter(t) {
		return
	}
	t.Run("PortHeldByTCP", func(t *testing.T) {
		held := netip.AddrPortFrom(here.Addr(lab.SIW), lab.Port(t))
		tcp, err := net.Listen("tcp", held.String())
		require.NoError(t, err)
		defer tcp.Close()
		_, err = conn.Listen("iwarp", held.String())
		require.ErrorIs(t, err, syscall.EADDRINUSE)
		require.ErrorContains(t, err, "a TCP socket holds it")

		l := conntest.Setup{Network: "rdma", Address: fmt.Sprint(":", held.Port())}.Listener(t)
		require.True(t, slices.ContainsFunc(l.Bindings(), func(a conn.Attempt) bool {
			return a.Addr == held && errors.Is(a.Err, syscall.EADDRINUSE)
		}), l.Bindings())
		labRXE.dial(t, netip.AddrPortFrom(here.Addr(lab.RXE1), held.Port()))
		labRXE.accept(t, l)
	})

	t.Run("Refusals", func(t *testing.T) {
		eachLabDevice(t, func(t *testing.T, b labBackend) {
			l, err := b.adapters().(verbs.Provider).Listen(netip.AddrPortFrom(here.Addr(b.rail), 0), verbs.ListenConfig{})
			require.NoError(t, err)
			go func() {
				if req, err := l.Next(t.Context()); err == nil {
					_ = req.Reject([]byte("not today")) // the dialer checks that it arrives
				}
			}()
			s := b.setup(l.Addr())
			_, rejected := s.Dialer.Dial(s.Network, s.Address)
			require.NoError(t, l.Close())
			_, refused := s.Dialer.Dial(s.Network, s.Address)

			require.ErrorIs(t, rejected, conn.ErrRejected)
			require.ErrorIs(t, refused, conn.ErrNoListener)
			for err, want := range map[error]string{rejected: "28 not today", refused: "8 "} {
				require.ErrorIs(t, err, syscall.ECONNREFUSED)
				reject, _ := errors.AsType[*conn.RejectError](err)
				require.Equal(t, want, fmt.Sprint(reject.Reason, " ", strings.TrimRight(string(reject.Data), "\x00")))
			}
		})
	})
}

// TestLabDeviceDial connects from one guest to another.
func TestLabDeviceDial(t *testing.T) {
	withEchoPeer(t, func(here lab.Machine, peer echoPeer) {
		port := peer.listen(t, echoRequest{})
		t.Run("Info", func(t *testing.T) { checkDeviceInfo(t, peer) })
		t.Run("Class", func(t *testing.T) { checkDeviceClass(t, here, peer, port) })
		t.Run("Silence", func(t *testing.T) {
			eachLabDevice(t, func(t *testing.T, b labBackend) { checkSilentHost(t, b, here, peer, port) })
		})
		t.Run("LostResolutions", func(t *testing.T) { checkLostResolutions(t, here, peer, port) })
		t.Run("UnequalMTUs", func(t *testing.T) {
			eachLabDevice(t, func(t *testing.T, b labBackend) { checkUnequalMTUs(t, b, here, peer, port) })
		})
		t.Run("MovingGID", func(t *testing.T) { checkMovingGID(t, here, peer, port) })
	})
}

func checkDeviceInfo(t *testing.T, peer echoPeer) {
	const timeout = 20 * time.Second
	port := peer.listen(t, echoRequest{FailureTimeout: timeout / 2})
	derived := qos.Timers{}.Derive(timeout)

	c := peer.dial(t, labRXE, port, conn.Dialer{FailureTimeout: timeout})
	info := c.Info()
	require.Equal(t, "rxe1", info.Path.Device)
	require.Equal(t, qos.Figure[int]{Value: 4096, Source: qos.Reported}, info.Path.MTU)
	require.Equal(t, derived.QP, info.Timers.QP)
	require.Equal(t, timeout, info.DetectionTime)
	require.Empty(t, info.Unapplied)
	require.NoError(t, c.Close())
	theirs := peer.report(t, c)
	require.Equal(t, qos.Timers{}.Derive(timeout/2).QP, theirs.Timers.QP, "each end has its own timers")
	require.Equal(t, derived.QP.AckTimeout, theirs.SuggestedAckTimeout)

	expert := qos.Timers{CM: qos.CMTimers{Retries: 3}, QP: qos.QPTimers{AckTimeout: qos.Timeout(21), Retries: 7}}
	info = peer.dial(t, labRXE, port, conn.Dialer{FailureTimeout: timeout, Timers: expert}).Info()
	require.Equal(t, timeout/4+7*qos.Timeout(21), info.DetectionTime)
	require.Regexp(t, `^\[Timers.CM.Retries is not in force.* Timers.QP.Retries .* for ever, so it is 6\]$`, fmt.Sprint(info.Unapplied))

	info = peer.dial(t, labSIW, port, conn.Dialer{FailureTimeout: timeout, Timers: expert}).Info()
	require.Equal(t, "siw3", info.Path.Device)
	require.Zero(t, info.Timers.QP)
	require.Equal(t, timeout, info.DetectionTime)
	require.Len(t, info.Unapplied, 3)

	for _, b := range labDevices {
		require.Zero(t, peer.dial(t, b, port, conn.Dialer{Timers: qos.Timers{Keepalive: -1}}).Info().DetectionTime)
	}
}

func checkDeviceClass(t *testing.T, here lab.Machine, peer echoPeer, port uint16) {
	own, err := qos.NewClass(46, 0)
	require.NoError(t, err)
	converse := func(b labBackend, port uint16, class qos.Class) (ours conn.Info, theirs echoReport) {
		c := peer.dial(t, b, port, conn.Dialer{Class: class})
		requireEchoes(t, c, 10_000)
		require.NoError(t, c.Close())
		return c.Info(), peer.report(t, c)
	}
	bulkPort := peer.listen(t, echoRequest{Class: qos.Bulk})
	capture := here.Capture(t, lab.RXE1)
	for port, class := range map[uint16]qos.Class{port: qos.LowLatency, bulkPort: own} {
		ours, theirs := converse(labRXE, port, class)
		require.True(t, ours.ClassApplied && theirs.ClassApplied)
	}
	seen := map[string]bool{}
	for _, row := range capture.Fields("infiniband.bth.destqp > 1", "ip.src", "ip.dsfield.dscp") {
		seen[strings.Join(row, " ")] = true
	}
	require.Equal(t, map[string]bool{"198.18.1.12 18": true, "198.18.1.11 18": true, "198.18.1.12 46": true, "198.18.1.11 10": true}, seen)

	ours, theirs := converse(labSIW, port, qos.LowLatency)
	require.False(t, ours.ClassApplied || theirs.ClassApplied)
	require.Equal(t, []string{"Class is not in force: siw does not mark its packets"}, ours.Unapplied)
}

// checkMovingGID dials from an address whose entry in the GID table follows an empty
// one. It dials again once the address has moved to the empty entry, and a third time
// after the link has been down.
func checkMovingGID(t *testing.T, here lab.Machine, peer echoPeer, port uint16) {
	const filler, source = "198.18.1.101", "198.18.1.102"
	slot := func() string {
		c := peer.dial(t, labRXE, port, conn.Dialer{Source: netip.MustParseAddr(source)})
		requireEchoes(t, c, 1000)
		require.NoError(t, c.Close())
		return here.Run(t, "grep -ls ffff:c612:0166 /sys/class/infiniband/rxe1/ports/1/gids/?; true")
	}
	t.Cleanup(func() { here.Run(t, "ip addr delete %s/24 dev rail1", source) })
	here.Run(t, "ip addr add %s/24 dev rail1; ip addr add %s/24 dev rail1; ip addr delete %[1]s/24 dev rail1", filler, source)
	before := slot()
	here.Run(t, "ip addr delete %s/24 dev rail1; ip addr add %[1]s/24 dev rail1", source)
	require.NotEqual(t, before, slot())

	ended := awaitEnd(peer.dial(t, labRXE, port, conn.Dialer{FailureTimeout: time.Hour}), false)
	restore := here.LinkDown(t, lab.RXE1)
	err := (<-ended).err
	require.ErrorIs(t, err, conn.ErrPeerLost)
	require.ErrorContains(t, err, "rail1 went down")
	restore()
	slot()
}

// checkSilentHost dials a host whose link address is known, and which does not answer.
// The kernel alone would keep trying for over a minute.
func checkSilentHost(t *testing.T, b labBackend, here lab.Machine, peer echoPeer, port uint16) {
	const prompt = 5 * time.Second
	rail := b.rail.Interface()
	here.Run(t, "ip neighbour replace %v dev %s lladdr 52:54:00:00:0%d:11 nud permanent", peer.Addr(b.rail), rail, b.rail)
	t.Cleanup(func() { here.Run(t, "ip neighbour delete %v dev %s", peer.Addr(b.rail), rail) })
	restore := peer.Cut(t, b.rail)

	d := conn.Dialer{Backend: provider.Adapter, FailureTimeout: time.Second}
	began := time.Now()
	_, err := d.Dial(b.rail.Network(), peer.address(b, port))
	require.ErrorIs(t, err, conn.ErrUnreachable)
	require.Less(t, time.Since(began), d.FailureTimeout+prompt)

	d.FailureTimeout = time.Hour
	requireCancels(t, d, b, peer.address(b, port), conn.StageConnect)
	if b == labRXE {
		requireCancels(t, d, b, "198.18.1.99:1", conn.StageAddress)
	}
	restore()
	requireEchoes(t, peer.dial(t, b, port, conn.Dialer{}), 1000)
}

// requireCancels cancels a dial in the middle of a stage.
func requireCancels(t *testing.T, d conn.Dialer, b labBackend, address string, stage conn.Stage) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	cancelled := make(chan time.Time, 1)
	d.Trace = &conn.Trace{StageStart: func(s conn.Step) {
		if s.Stage == stage {
			time.AfterFunc(100*time.Millisecond, func() {
				cancelled <- time.Now()
				cancel()
			})
		}
	}}
	_, err := d.DialContext(ctx, b.rail.Network(), address)
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorContains(t, err, string(stage))
	require.Less(t, time.Since(<-cancelled), 1500*time.Millisecond, "resolution alone would take 2 s")
}

func checkLostResolutions(t *testing.T, here lab.Machine, peer echoPeer, port uint16) {
	restore := peer.Cut(t, lab.RXE1)
	here.Run(t, "ip neighbour flush dev rail1")
	var lost atomic.Int32
	go func() {
		for lost.Load() < 3 && t.Context().Err() == nil {
			time.Sleep(10 * time.Millisecond)
		}
		restore()
	}()
	c := peer.dial(t, labRXE, port, conn.Dialer{
		FailureTimeout: time.Minute, Timers: qos.Timers{CM: qos.CMTimers{ResolveTimeout: 100 * time.Millisecond}},
		Trace: &conn.Trace{Retry: func(failed conn.Attempt, _ time.Duration) {
			if staged, ok := errors.AsType[*conn.StageError](failed.Err); ok && staged.Stage == conn.StageAddress {
				lost.Add(1)
			}
		}},
	})
	require.GreaterOrEqual(t, lost.Load(), int32(3))
	requireEchoes(t, c, 1000)
}

func checkUnequalMTUs(t *testing.T, b labBackend, here lab.Machine, peer echoPeer, port uint16) {
	for name, narrow := range map[string]lab.Machine{"Dialer": here, "Listener": peer.Machine} {
		t.Run(name, func(t *testing.T) {
			narrow.SetMTU(t, b.rail, 1500)
			require.NoError(t, conntest.Echo(peer.dial(t, b, port, conn.Dialer{}), conntest.Bytes(1, 100_000)))
		})
	}
}
