//go:build lab

package conn_test

import (
	"errors"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// dialUntilFailure dials the peer until a dial fails. It returns the connections and
// that error.
func dialUntilFailure(t *testing.T, b labBackend, peer echoPeer, port uint16) (conns []*conn.Conn, err error) {
	s := b.setup(netip.AddrPortFrom(peer.Addr(b.rail), port))
	s.Dialer.FailureTimeout = lab.Patience
	for range 1000 {
		c, err := s.Dialer.Dial(s.Network, s.Address)
		if err != nil {
			return conns, err
		}
		t.Cleanup(c.(*conn.Conn).Abort)
		conns = append(conns, c.(*conn.Conn))
	}
	return conns, nil
}

// requireRecovery checks that open connections keep working during a shortage, and
// that closing one of them ends the shortage.
func requireRecovery(t *testing.T, b labBackend, peer echoPeer, port uint16, conns []*conn.Conn) {
	requireEchoes(t, conns[0], 300_000)
	require.NoError(t, conns[0].Close())
	require.NoError(t, conn.WaitForCloses(t.Context()))
	requireEchoes(t, peer.dial(t, b, port, conn.Dialer{}), 1000)
}

func TestLabDeviceUnprivileged(t *testing.T) {
	const limit = 4 << 20
	withEchoPeer(t, func(_ lab.Machine, peer echoPeer) {
		require.NotZero(t, os.Geteuid())
		port := peer.listen(t, echoRequest{FailureTimeout: lab.Patience})
		eachLabDevice(t, func(t *testing.T, b labBackend) {
			conns, err := dialUntilFailure(t, b, peer, port)
			t.Logf("%d connections, then: %v", len(conns), err)
			require.GreaterOrEqual(t, len(conns), 128)
			require.ErrorIs(t, err, conn.ErrNoMemory)
			short, _ := errors.AsType[*conn.MemoryLimitError](err)
			require.EqualValues(t, limit, short.Limit)
			require.Greater(t, short.Used+short.Need, short.Limit)
			require.LessOrEqual(t, short.Used, short.Limit)

			for _, c := range conns[1:] {
				awaitEnd(c, false)
			}
			time.Sleep(100 * time.Millisecond)
			require.Less(t, processStatus(t, "Threads"), 24, "with a blocked Read on each connection")
			require.Equal(t, 1, openFiles(t, "/dev/infiniband/rdma_cm"), "event channels")
			requireRecovery(t, b, peer, port, conns)
		})
	}, lab.Unprivileged(limit))
}

// openFiles counts how often the process has opened a file. The device back end
// gives Go's poller a duplicate of each.
func openFiles(t *testing.T, name string) (n int) {
	descriptors, err := filepath.Glob("/proc/self/fd/*")
	require.NoError(t, err)
	for _, descriptor := range descriptors {
		if target, _ := os.Readlink(descriptor); target == name {
			n++
		}
	}
	return n / 2
}

func TestLabDeviceOutOfQueuePairs(t *testing.T) {
	eachLabDevice(t, func(t *testing.T, b labBackend) {
		withEchoPeer(t, func(here lab.Machine, peer echoPeer) {
			port := peer.listen(t, echoRequest{})
			conns, err := dialUntilFailure(t, b, peer, port)
			require.ErrorIs(t, err, conn.ErrNoQueuePairs)
			require.ErrorContains(t, err, "rdma.max")
			requireRecovery(t, b, peer, port, conns)

			// With room for one end only, the listener has to refuse.
			require.NoError(t, conns[1].Close())
			require.NoError(t, conn.WaitForCloses(t.Context()))
			s := b.setup(netip.AddrPortFrom(here.Addr(b.rail), 0))
			_, err = s.Dialer.Dial(s.Network, s.Listener(t).Addr().String())
			require.ErrorIs(t, err, conn.ErrRejected)
			require.ErrorContains(t, err, "the listener is out of queue pairs")
		}, lab.ObjectLimit(b.rail, 24))
	})
}

func TestLabDeviceAllocatesNothing(t *testing.T) {
	here := lab.Guest(t, 1)
	if !here.Enter(t) {
		return
	}
	eachLabDevice(t, func(t *testing.T, b labBackend) {
		s := b.setup(netip.AddrPortFrom(here.Addr(b.rail), 0))
		s.Dialer.MaxWindow, s.Listen.MaxWindow = 16<<10, 16<<10 // so that the windows do not grow
		client, server := s.Pair(t)
		go func() { _, _ = io.Copy(server, server) }() // the client checks the echo
		for _, size := range []int{64, 5000} {
			buf := conntest.Bytes(1, size)
			var failure error
			roundTrip := func() {
				_, writeErr := client.Write(buf)
				_, readErr := io.ReadFull(client, buf)
				if writeErr != nil || readErr != nil {
					failure = errors.Join(writeErr, readErr)
				}
			}
			require.Zero(t, testing.AllocsPerRun(200, roundTrip), "%d bytes", size)
			require.NoError(t, failure)
		}
	})
}
