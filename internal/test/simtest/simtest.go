// Package simtest helps tests that run connections on a simulated fabric. It is
// shared by the tests of the simulator, in provider/simfabric, and the tests of
// package conn that use the simulator, in internal/test/simulated.
package simtest

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Kinds lists every kind of fabric.
var Kinds = []simfabric.Kind{simfabric.Ethernet, simfabric.InfiniBand}

// Run runs a subtest in virtual time.
func Run(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// RunOnEachKind runs test in virtual time, once for each kind of fabric.
func RunOnEachKind(t *testing.T, test func(*testing.T, simfabric.Config)) {
	for _, kind := range Kinds {
		Run(t, kind.String(), func(t *testing.T) { test(t, simfabric.Config{Kind: kind}) })
	}
}

// A Rig is a fabric with two hosts, of which A dials B.
type Rig struct {
	*simfabric.Fabric
	A, B *simfabric.Host
}

// Pair returns a rig made by [simfabric.Pair], which is closed when the test ends.
func Pair(tb testing.TB, cfg simfabric.Config, rails int) Rig {
	f, a, b := simfabric.Pair(cfg, rails)
	tb.Cleanup(f.Close)
	return Rig{f, a, b}
}

// SlowPair returns a rig and a setup with the given failure timeout. The round
// trip is a fiftieth of the timeout. The links carry only 128 KiB in one timeout,
// so that keeping them busy takes little processor time.
func SlowPair(t *testing.T, kind simfabric.Kind, timeout time.Duration) (Rig, conntest.Setup) {
	faults := simfabric.Faults{
		Rate:  qos.Rate(8 * (128 << 10) / timeout.Seconds()),
		Delay: timeout / 200,
		Queue: timeout / 10,
	}
	r := Pair(t, simfabric.Config{Kind: kind, MTU: 1024, Faults: faults}, 1)
	return r, r.SetupWithTimeout(timeout)
}

// Tree returns a rig whose hosts are on two leaf switches, joined by spine switches.
func Tree(tb testing.TB, cfg simfabric.Config, spines int) Rig {
	f := simfabric.FatTree(cfg, 2, spines)
	tb.Cleanup(f.Close)
	r := Rig{f, f.Host("a"), f.Host("b")}
	r.A.AddDevice().AddPort(f.Switch("leaf1"))
	r.B.AddDevice().AddPort(f.Switch("leaf2"))
	return r
}

// Provider returns the host's provider, with its internal methods.
func Provider(h *simfabric.Host) verbs.DatagramProvider {
	return h.Providers()[0].(verbs.DatagramProvider)
}

// Addr returns the address of h.Port(i), with the given port number.
func Addr(h *simfabric.Host, i int, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(h.Port(i).Addr(), port)
}

// Uplink returns the link of A's first port.
func (r Rig) Uplink() *simfabric.Link { return r.A.Port(0).Link() }

// Setup returns the settings with which A dials B.
func (r Rig) Setup() conntest.Setup {
	return conntest.Setup{
		Network: Provider(r.A).Network(),
		Address: Addr(r.B, 0, 0).String(),
		Dialer:  conn.Dialer{Providers: r.A.Providers()},
		Listen:  conn.ListenConfig{Providers: r.B.Providers()},
	}
}

// SetupWithTimeout is Setup with a failure timeout at both ends.
func (r Rig) SetupWithTimeout(timeout time.Duration) conntest.Setup {
	s := r.Setup()
	s.Dialer.FailureTimeout = timeout
	s.Listen.FailureTimeout = timeout
	return s
}

// RequireNothingLeft checks that the hosts stop sending and free their queue pairs.
func RequireNothingLeft(t *testing.T, r Rig) {
	t.Helper()
	time.Sleep(30 * time.Second)
	sent := r.A.Stats().Sent + r.B.Stats().Sent
	time.Sleep(30 * time.Second)
	require.Equal(t, sent, r.A.Stats().Sent+r.B.Stats().Sent, "packets are still being sent")
	require.Zero(t, r.A.Port(0).Device().QueuePairs(), "the dialer's queue pairs")
	require.Zero(t, r.B.Port(0).Device().QueuePairs(), "the listener's queue pairs")
}

// RecordRetries makes d record each error after which it tries again.
func RecordRetries(d *conn.Dialer) *[]error {
	var errs []error
	d.Trace = &conn.Trace{Retry: func(failed conn.Attempt, _ time.Duration) { errs = append(errs, failed.Err) }}
	return &errs
}
