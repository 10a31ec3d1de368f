//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/test/adapters"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

var (
	vlanAddr   = netip.MustParseAddr("198.18.77.1")
	prohibited = netip.MustParseAddr("fd00:1::99")
)

func TestLabConnecting(t *testing.T) {
	if !lab.InGuest(t, 1, adapters.Layer(t)) {
		return
	}
	adapters.Each(t, []adapters.Profile{adapters.CXGB4, adapters.IRDMAIWARP}, func(t *testing.T, p adapters.Profile) {
		t.Run("Refusals", checkIWARPRefusals)
		t.Run("UnequalDepths", checkUnequalDepths)
		if p == adapters.CXGB4 {
			t.Run("NoNeighbour", checkARPFailure)
			t.Run("PortMapper", checkPortMapperIsNamed)
		}
	})
	adapters.Each(t, []adapters.Profile{adapters.BnxtRE}, func(t *testing.T, _ adapters.Profile) {
		path := listenOn(t, lab.RXE1).path(t)
		path.FlowLabel = 7
		require.Regexp(t, "FlowLabel is not in force: bnxt_re", newDialer(t, path, verbs.Options{}).Info().Unapplied)
	})
	adapters.Each(t, []adapters.Profile{adapters.Plain}, func(t *testing.T, _ adapters.Profile) {
		// Each command costs a second, so one sets up for all of these.
		guest := lab.Guest(t, 1)
		guest.Run(t, "ip link add vlan77 link %s up type vlan id 77 egress-qos-map 0:1 6:5 && "+
			"ip address add %v/24 dev vlan77 && ip -6 rule add to %v prohibit", lab.RXE1.Interface(), vlanAddr, prohibited)
		defer guest.Run(t, "ip link delete vlan77 && ip -6 rule delete to %v prohibit", prohibited)
		t.Run("NoFreePort", checkNoFreePort)
		t.Run("BadRoutes", checkBadRoutes)
		t.Run("AcceptorsClass", checkAcceptorsClass)
		t.Run("AddressRemoved", checkAddressRemoved)
	})
}

// A testListener listens on one of guest 1's own addresses.
type testListener struct {
	verbs.Listener
	provider *Provider
}

func listenOn(t *testing.T, rail lab.Rail) testListener {
	return listenAt(t, rail.Network(), lab.Guest(t, 1).Addr(rail))
}

func listenAt(t *testing.T, network string, addr netip.Addr) testListener {
	l := testListener{provider: New(network, nil)}
	// A new address takes a moment to be noticed.
	require.Eventually(t, func() bool {
		var err error
		l.Listener, err = l.provider.Listen(netip.AddrPortFrom(addr, lab.Port(t)), verbs.ListenConfig{})
		return err == nil
	}, lab.Patience, 10*time.Millisecond)
	t.Cleanup(func() { l.Close() })
	return l
}

func (l testListener) path(t *testing.T) provider.Path {
	path, err := l.provider.Route(t.Context(), verbs.Query{Local: l.Addr().Addr(), Remote: l.Addr()})
	require.NoError(t, err)
	return path
}

func smallQueues(o verbs.Options) verbs.QPConfig {
	cfg := conformance.Config()
	cfg.Options = o
	return cfg
}

func newDialer(t *testing.T, path provider.Path, o verbs.Options) verbs.ActiveQP {
	qp, err := path.Provider.(*Provider).NewQP(t.Context(), path, smallQueues(o))
	require.NoError(t, err)
	t.Cleanup(func() { qp.Close() })
	return qp
}

// connect dials l with asked, and accepts with the given options and the most depth.
func (l testListener) connect(t *testing.T, asked verbs.Params, o verbs.Options) (client, server verbs.QP) {
	dialer := newDialer(t, l.path(t), verbs.Options{})
	g, ctx := errgroup.WithContext(t.Context())
	g.Go(func() error {
		_, err := dialer.Connect(ctx, asked)
		return err
	})
	req, err := l.Next(ctx)
	require.NoError(t, err)
	server, err = req.NewQP(smallQueues(o))
	require.NoError(t, err)
	t.Cleanup(func() { server.Close() })
	require.NoError(t, req.Accept(ctx, verbs.Params{InitiatorDepth: 16, ResponderDepth: 16}))
	require.NoError(t, g.Wait())
	return dialer, server
}

func checkIWARPRefusals(t *testing.T) {
	l := listenOn(t, lab.SIW)
	go func() {
		if req, err := l.Next(t.Context()); err == nil {
			_ = req.Reject(nil)
		}
	}()
	hello := verbs.Params{PrivateData: []byte("hello")}
	_, err := newDialer(t, l.path(t), verbs.Options{}).Connect(t.Context(), hello)
	require.ErrorIs(t, err, verbs.ErrRejected)

	require.NoError(t, l.Close())
	_, err = newDialer(t, l.path(t), verbs.Options{}).Connect(t.Context(), hello)
	require.ErrorIs(t, err, verbs.ErrNoListener)
	reject, _ := errors.AsType[*verbs.RejectError](err)
	require.Empty(t, reject.Data)
}

func checkUnequalDepths(t *testing.T) {
	client, server := listenOn(t, lab.SIW).connect(t, verbs.Params{InitiatorDepth: 8, ResponderDepth: 2}, verbs.Options{})
	require.Equal(t, 8, client.Info().InitiatorDepth)
	require.Equal(t, 2, client.Info().ResponderDepth)
	require.Equal(t, 2, server.Info().InitiatorDepth)
	require.GreaterOrEqual(t, server.Info().ResponderDepth, 8)
}

func checkARPFailure(t *testing.T) {
	adapters.Enable(t, "arp_failure_is_a_connect_error")
	_, err := newDialer(t, listenOn(t, lab.SIW).path(t), verbs.Options{}).Connect(t.Context(), verbs.Params{})
	require.ErrorIs(t, err, verbs.ErrUnreachable)
}

// iw_cm_map waits inside rdma_connect, and no signal ends that.
func checkPortMapperIsNamed(t *testing.T) {
	l := listenOn(t, lab.SIW)
	path := l.path(t)
	require.NoError(t, l.Close())
	defer adapters.CallOf(t, "rdma_connect").Block()()
	ctx, cancel := context.WithTimeout(t.Context(), 2*slowConnectCall)
	defer cancel()
	_, err := newDialer(t, path, verbs.Options{}).Connect(ctx, verbs.Params{})
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorContains(t, err, "iwpmd is waiting for the peer's port mapper")
}

func checkNoFreePort(t *testing.T) {
	path := listenOn(t, lab.RXE1).path(t)
	const setting = "/proc/sys/net/ipv4/ip_local_port_range" // the guest's
	usual, err := os.ReadFile(setting)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(setting, []byte("50000 50003"), 0))
	defer func() { require.NoError(t, os.WriteFile(setting, usual, 0)) }()
	for range 5 {
		var qp verbs.QP
		qp, err = path.Provider.(*Provider).NewQP(t.Context(), path, conformance.Config())
		if err != nil {
			break
		}
		defer qp.Close()
	}
	require.ErrorIs(t, err, syscall.EADDRNOTAVAIL)
	require.ErrorContains(t, err, "ip_local_port_range")
	require.NotErrorIs(t, err, verbs.ErrNoDevice)
}

// The kernel gives a prohibited route the number that it gives a process whose user has changed.
// Only IPv6 shows it: over IPv4 the kernel takes a peer without a route to be on the link.
func checkBadRoutes(t *testing.T) {
	path := listenOn(t, lab.RXE1).path(t)
	path.Local, path.Remote = lab.Guest(t, 1).Addr6(lab.RXE1), netip.AddrPortFrom(prohibited, 9)
	_, err := path.Provider.(*Provider).NewQP(t.Context(), path, conformance.Config())
	require.ErrorIs(t, err, verbs.ErrUnreachable)
	require.ErrorContains(t, err, "its route is prohibited")
}

func checkAddressRemoved(t *testing.T) {
	client, _ := listenAt(t, RoCE, vlanAddr).connect(t, verbs.Params{}, verbs.Options{})
	lab.Guest(t, 1).Run(t, "ip address delete %v/24 dev vlan77", vlanAddr)
	require.NoError(t, client.PostSend([]verbs.SendWR{{Op: verbs.OpWrite, Flags: verbs.Signaled}}))
	q := client.(*queuePair)
	require.Eventually(t, func() bool {
		q.drainCQ()
		return q.stopped()
	}, lab.Patience, 10*time.Millisecond)
	require.ErrorIs(t, q.err(), verbs.ErrPeerLost)
	require.ErrorContains(t, q.err(), "the local address 198.18.77.1 was removed")
}

// Adapters take a packet's VLAN priority from the service level.
func checkAcceptorsClass(t *testing.T) {
	const class = qos.Class(4)   // Linux gives this DSCP the priority 6, and the default one 0
	var levels [256]atomic.Int32 // by traffic class
	intercept(t, ffi.Symbol("ibv_modify_qp"), func(args [3]uintptr, call func() uintptr) uintptr {
		if attr := *(**ffi.QPAttr)(unsafe.Pointer(&args[1])); attr.State == ffi.StateRTR {
			levels[attr.AH.TrafficClass].Store(int32(attr.AH.SL))
		}
		return call()
	})
	_, server := listenAt(t, RoCE, vlanAddr).connect(t, verbs.Params{}, verbs.Options{Class: class})
	require.True(t, server.Info().ClassApplied)
	require.EqualValues(t, 1, levels[0].Load(), "the dialer's")
	require.EqualValues(t, 5, levels[class.TrafficClass()].Load(), "the acceptor's")
}
