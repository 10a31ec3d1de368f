//go:build linux

package shm

import (
	"bytes"
	"math"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file has the hostile peers that a fuzzer is unlikely to think of.

func register(t *testing.T, q *qp, buf []byte, access verbs.Access) *verbs.Region {
	r, err := q.Domain().Register(buf, access)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, r.Close()) })
	return r
}

func poll(q *qp) error {
	_, err := q.Poll(make([]verbs.Completion, 8))
	return err
}

func TestALoopOfJumpsEnds(t *testing.T) {
	failIfHung(t)
	for blocks := 1; blocks <= 3; blocks++ {
		q, peer := openWithRawPeer(t)
		for i := range blocks {
			headerAt(peer.memory.block(dialer, i), 0).publish(&header{kind: kindJump, imm: uint32((i + 1) % blocks)})
		}
		peer.sock.close()
		require.ErrorIs(t, waitForFailure(q), verbs.ErrDisconnected)
	}
}

// askToRead has the peer post n Reads of all of r, and q take them.
func askToRead(q *qp, peer *rawPeer, r *verbs.Region, n int) (err error) {
	for n > 0 && err == nil {
		for i := 0; i < 100 && n > 0 && peer.post(header{kind: kindRead, addr: r.Addr, key: r.RemoteKey, left: len(r.Buf)}, 0); i++ {
			n--
		}
		for err == nil && !q.failed.Load() && q.rx.ring.hasRecord() {
			err = poll(q)
		}
	}
	return err
}

func TestAFalseCountCannotKeepOnePollGoing(t *testing.T) {
	q, peer := openWithRawPeer(t)
	require.NoError(t, askToRead(q, peer, register(t, q, make([]byte, ringSize), verbs.RemoteRead), 10))
	peer.memory.control(dialer).released.Store(math.MaxUint64)
	require.NoError(t, poll(q))
	require.GreaterOrEqual(t, q.tx.responses.Len(), 6)

	// What is left needs no further sign from the peer.
	for range 10 {
		require.NoError(t, poll(q))
	}
	require.Zero(t, q.tx.responses.Len())
}

func TestUnansweredReadsHaveALimit(t *testing.T) {
	q, peer := openWithRawPeer(t)
	r := register(t, q, make([]byte, 2*ringSize), verbs.RemoteRead)
	require.NoError(t, askToRead(q, peer, r, maxQueueDepth))
	require.ErrorIs(t, askToRead(q, peer, r, 1), verbs.ErrProtocol)
}

func TestRevokeIsFinalInTheMiddleOfAnOperation(t *testing.T) {
	t.Run("Read", func(t *testing.T) {
		q, peer := openWithRawPeer(t)
		r := register(t, q, make([]byte, ringSize), verbs.RemoteRead)
		require.NoError(t, askToRead(q, peer, r, 1))
		require.NoError(t, r.Close(), "a peer that reads nothing does not delay it")
		copy(r.Buf, privateBytes)
		require.Positive(t, peer.drain())
		require.ErrorIs(t, poll(q), verbs.ErrAccess)
		require.False(t, bytes.Contains(peer.memory, privateBytes[:6]))
	})
	t.Run("Write", func(t *testing.T) {
		q, peer := openWithRawPeer(t)
		r := register(t, q, make([]byte, 4), verbs.RemoteWrite)
		peer.post(header{kind: kindWrite, addr: r.Addr, key: r.RemoteKey, left: 4}, 2)
		require.NoError(t, poll(q))
		require.NoError(t, r.Close())
		peer.post(header{kind: kindWrite, addr: r.Addr + 2, key: r.RemoteKey, left: 2}, 2)
		require.ErrorIs(t, poll(q), verbs.ErrAccess)
		require.Equal(t, []byte{1, 1, 0, 0}, r.Buf)
	})
}

// keepDoing calls f again and again, until t ends.
func keepDoing(t *testing.T, f func()) {
	var stop atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		for !stop.Load() {
			f()
		}
	})
	t.Cleanup(func() {
		stop.Store(true)
		running.Wait()
	})
}

func TestAFloodOfBellsKeepsNoCallFromReturning(t *testing.T) {
	failIfHung(t)
	q, peer := openWithRawPeer(t)
	keepDoing(t, peer.sock.ring)
	var waiting errgroup.Group
	for range 3 {
		// The flood may end the connection, which is a return too.
		time.AfterFunc(time.Millisecond, q.Interrupt)
		n, _ := q.Wait(make([]verbs.Completion, 1))
		require.Zero(t, n)
	}
	waiting.Go(func() error { return waitForFailure(q) })
	require.NoError(t, q.Close())
	require.Error(t, waiting.Wait())
	require.ErrorIs(t, poll(q), net.ErrClosed)
}

func TestHolesDoNotFault(t *testing.T) {
	q, peer := openWithRawPeer(t)
	require.NoError(t, peer.punch(0, segmentSize))
	keepDoing(t, func() { _ = peer.punch(0, segmentSize) })
	for range 20 {
		wr := verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Inline, Segments: []verbs.Segment{{Buf: ones}}}
		require.NoError(t, q.PostSend([]verbs.SendWR{wr}))
		require.NoError(t, poll(q))
	}
}

func TestAnIdleRingGivesItsMemoryBack(t *testing.T) {
	t.Parallel()
	q, peer := openWithRawPeer(t)
	inUse := func() (size int) {
		for _, part := range peer.touched() {
			size += len(part)
		}
		return size
	}
	timerRuns := func() bool {
		q.tx.mu.Lock()
		defer q.tx.mu.Unlock()
		return q.tx.trimmer != nil
	}
	write := func(data []byte) {
		require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpWrite, Segments: []verbs.Segment{{Buf: data}}}}))
	}
	write(ones[:100])
	require.False(t, timerRuns(), "for a ring that has not grown")

	write(toSend)
	for range 3 {
		trimNow(q)
	}
	require.Greater(t, inUse(), len(toSend), "what is unread has to stay")
	require.Equal(t, 100+len(toSend), peer.drain())

	trimNow(q) // the timer takes the second turn
	require.Eventually(t, func() bool {
		peer.drain() // it has to follow the jump out of the last block
		return !timerRuns()
	}, waitLimit, 10*time.Millisecond)
	require.LessOrEqual(t, inUse(), 3*os.Getpagesize())
	write(toSend)
	require.Equal(t, len(toSend), peer.drain())
}

func TestAnIdleRingLeavesAReusedBlock(t *testing.T) {
	t.Parallel()
	q, peer := openWithRawPeer(t)
	for range 2 { // the second jump goes back to the first block
		require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpWrite, Segments: []verbs.Segment{{Buf: ones}}}}))
		require.Equal(t, len(ones), peer.drain())
	}
	for range 4 {
		trimNow(q)
		peer.drain()
	}
	require.LessOrEqual(t, len(slices.Concat(peer.touched()...)), 3*os.Getpagesize())
}
