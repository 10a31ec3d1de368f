package dial_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// nameServer gives every name n addresses, from 127.0.0.2 up.
func nameServer(n int) *conntest.NameServer {
	s := new(conntest.NameServer)
	for i := range n {
		s.Addrs = append(s.Addrs, netip.AddrFrom4([4]byte{127, 0, 0, byte(2 + i)}))
	}
	return s
}

func TestLookupOfLiterals(t *testing.T) {
	for _, tc := range []struct{ address, local, remote, peer string }{
		{"10.0.0.1:9", "10.0.0.1:9", "[10.0.0.1:9]", "[10.0.0.1:9]"},
		{"10.0.0.1:http", "10.0.0.1:80", "[10.0.0.1:80]", "[10.0.0.1:80]"},
		{"[::ffff:10.0.0.1]:9", "10.0.0.1:9", "[10.0.0.1:9]", "[10.0.0.1:9]"},
		{"[fe80::1%eth0]:9", "[fe80::1%eth0]:9", "[[fe80::1%eth0]:9]", "[[fe80::1%eth0]:9]"},
		{"0.0.0.0:9", "0.0.0.0:9", "[127.0.0.1:9]", "[127.0.0.1:9]"},
		{"[::]:9", "[::]:9", "[127.0.0.1:9 [::1]:9]", "[127.0.0.1:9 [::1]:9]"},
		{":9", "[::]:9", "[127.0.0.1:9 [::1]:9]", "[127.0.0.1:9 [::1]:9]"},
	} {
		names := nameServer(1)
		local, err := dial.LookupLocal(t.Context(), verbs.AnyFamily, tc.address)
		require.NoError(t, err)
		assert.Equal(t, tc.local, local.String(), "listening on %q", tc.address)

		remotes, err := dial.LookupRemote(t.Context(), names.Resolver(), nil, verbs.AnyFamily, tc.address)
		require.NoError(t, err)
		assert.Equal(t, tc.remote, fmt.Sprint(remotes), "dialing %q", tc.address)

		peers, err := dial.LookupPeer(t.Context(), names.Resolver(), verbs.AnyFamily, tc.address, 8, nil)
		require.NoError(t, err)
		assert.Equal(t, tc.peer, fmt.Sprint(peers), "listing the paths to %q", tc.address)
		assert.Zero(t, names.Queries.Load())
	}
}

func TestOnlyAListenerTakesAnEmptyAddress(t *testing.T) {
	local, err := dial.LookupLocal(t.Context(), verbs.AnyFamily, "")
	require.NoError(t, err)
	assert.Equal(t, "[::]:0", local.String())

	_, err = dial.LookupRemote(t.Context(), nil, nil, verbs.AnyFamily, "")
	assert.EqualError(t, err, "missing address")
	_, err = dial.LookupPeer(t.Context(), nil, verbs.AnyFamily, "", 8, nil)
	assert.EqualError(t, err, "missing port in address")
}

func TestLookupOfMalformedAddresses(t *testing.T) {
	for address, want := range map[string]string{
		"127.0.0.1":       "missing port",
		"127.0.0.1:65536": "invalid port",
		"::1:9":           "too many colons",
	} {
		_, err := dial.LookupLocal(t.Context(), verbs.AnyFamily, address)
		assert.ErrorContains(t, err, want)
		_, err = dial.LookupRemote(t.Context(), nil, nil, verbs.AnyFamily, address)
		assert.ErrorContains(t, err, want)
		_, err = dial.LookupPeer(t.Context(), nil, verbs.AnyFamily, address, 8, nil)
		assert.ErrorContains(t, err, want)
	}
}

func TestLookupKeepsSixteenDistinctAddresses(t *testing.T) {
	names := nameServer(30)
	want := names.Addrs[:16]
	names.Addrs = append([]netip.Addr{want[0]}, names.Addrs...)
	var trace recorder
	remotes, err := dial.LookupRemote(t.Context(), names.Resolver(), trace.Stages(nil, peer), verbs.AnyFamily, "storage.test.:9")
	require.NoError(t, err)
	require.Len(t, remotes, len(want))
	for i, remote := range remotes {
		assert.Equal(t, netip.AddrPortFrom(want[i], 9), remote)
	}
	assert.Equal(t, []verbs.Stage{verbs.StageLookup}, trace.stages)
}

func TestLookupPeerAddsExtraAddressesAfterTheLimit(t *testing.T) {
	extra := []netip.Addr{
		netip.MustParseAddr("::ffff:10.0.0.1"), netip.MustParseAddr("127.0.0.2"), netip.IPv4Unspecified(),
	}
	peers, err := dial.LookupPeer(t.Context(), nameServer(5).Resolver(), verbs.AnyFamily, "storage.test.:9", 2, extra)
	require.NoError(t, err)
	assert.Equal(t, "[127.0.0.2:9 127.0.0.3:9 10.0.0.1:9 127.0.0.1:9]", fmt.Sprint(peers))
	assert.Equal(t, netip.IPv4Unspecified(), extra[2], "the caller's slice was changed")
}

// A net.OpError finds Timeout only on the error directly inside it.
func TestResolverErrorIsNotWrapped(t *testing.T) {
	trace := new(recorder).Stages(nil, peer)
	_, err := dial.LookupRemote(t.Context(), nameServer(0).Resolver(), trace, verbs.AnyFamily, "storage.test.:9")
	require.IsType(t, &net.DNSError{}, err)
	dns, _ := errors.AsType[*net.DNSError](err)
	assert.True(t, dns.IsNotFound)
}

func TestAlternateFamilies(t *testing.T) {
	for given, want := range map[string]string{
		"10.0.0.1:9 10.0.0.2:9":                     "[10.0.0.1:9 10.0.0.2:9]",
		"10.0.0.1:9 10.0.0.2:9 10.0.0.3:9 [fd::]:9": "[10.0.0.1:9 [fd::]:9 10.0.0.2:9 10.0.0.3:9]",
		"[fd::]:9 [fe::]:9 10.0.0.1:9 10.0.0.2:9":   "[[fd::]:9 10.0.0.1:9 [fe::]:9 10.0.0.2:9]",
		"[fd::]:9 10.0.0.1:9 10.0.0.2:9":            "[[fd::]:9 10.0.0.1:9 10.0.0.2:9]",
	} {
		var addrs []netip.AddrPort
		for text := range strings.FieldsSeq(given) {
			addrs = append(addrs, netip.MustParseAddrPort(text))
		}
		assert.Equal(t, want, fmt.Sprint(dial.AlternateFamilies(addrs)))
	}
}

func TestSourceAddresses(t *testing.T) {
	v4, v6 := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1")
	for _, tc := range []struct {
		given, normalized  netip.Addr
		reaches4, reaches6 bool
	}{
		{netip.Addr{}, netip.Addr{}, true, true},
		{netip.IPv4Unspecified(), netip.Addr{}, true, true},
		{netip.IPv6Unspecified(), netip.Addr{}, true, true},
		{netip.AddrFrom16(v4.As16()), v4, true, false},
		{v6, v6, false, true},
	} {
		source := dial.NormalizeSource(tc.given)
		assert.Equal(t, tc.normalized, source)
		assert.Equal(t, tc.reaches4, dial.CanReach(source, v4), tc.given)
		assert.Equal(t, tc.reaches6, dial.CanReach(source, v6), tc.given)
	}
}

// goroutinesSelectingIn counts the goroutines that are parked in a select of function.
func goroutinesSelectingIn(function string) int {
	stacks := make([]byte, 16<<20)
	n := runtime.Stack(stacks, true)
	return strings.Count(string(stacks[:n]), "[select]:\n"+function+"(")
}

func TestConcurrentDialsShareOneLookup(t *testing.T) {
	const dials = 1000
	names := nameServer(1)
	names.Ready = make(chan struct{})
	d := newFakeDial(fails(errNoListener))
	d.Address = "storage.test.:9"
	d.Resolver = names.Resolver()
	var dialing sync.WaitGroup
	for range dials {
		dialing.Go(func() { assert.ErrorIs(t, d.race(t.Context()).err, verbs.ErrNoListener) })
	}
	allWaiting := func() bool { return goroutinesSelectingIn("net.(*Resolver).lookupIPAddr") >= dials }
	require.Eventually(t, allWaiting, time.Minute, 20*time.Millisecond)
	close(names.Ready)
	dialing.Wait()
	require.EqualValues(t, 1, names.Queries.Load())
}
