package datagram

import (
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestEvictionOrder(t *testing.T) {
	table := New(Config{MaxPeers: 3})
	socket := &Socket{table: table}
	at := func(port uint16) netip.AddrPort { return netip.AddrPortFrom(netip.MustParseAddr("10.0.0.1"), port) }
	write := func(port uint16) (*peer, error) {
		a := At(at(port))
		return table.outboundEntryLocked(&a, time.Now())
	}
	mustWrite := func(port uint16) *peer {
		t.Helper()
		p, err := write(port)
		require.NoError(t, err)
		return p
	}
	requirePorts := func(want ...uint16) {
		t.Helper()
		var got []uint16
		for remote := range table.peers {
			got = append(got, remote.Port())
		}
		require.ElementsMatch(t, want, got)
	}
	table.mu.Lock()
	defer table.mu.Unlock()

	// A peer that has only sent a request goes first, though it is the newest.
	mustWrite(1)
	mustWrite(2)
	require.NotNil(t, table.inboundEntryLocked(socket, at(3)))
	mustWrite(4)
	requirePorts(1, 2, 4)

	// A request evicts no peer that is in use.
	require.Nil(t, table.inboundEntryLocked(socket, at(5)))

	// A write evicts the least recently used peer.
	mustWrite(1)
	mustWrite(6)
	requirePorts(1, 4, 6)

	// A peer that a writer is waiting for stays.
	for _, port := range []uint16{1, 4, 6} {
		mustWrite(port).waiters++
	}
	_, err := write(7)
	require.ErrorIs(t, err, syscall.ENOBUFS)
	require.EqualValues(t, 2, table.counters.Evictions)
}
