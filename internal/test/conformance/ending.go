package conformance

import (
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var endingChecks = []check{
	{"ClientCloses", func(t *testing.T, s Setup) { client, server := Connect(t, s); testClose(t, client, server) }},
	{"ServerCloses", func(t *testing.T, s Setup) { client, server := Connect(t, s); testClose(t, server, client) }},
	{"BothClose", testBothClose},
	{"CloseUnconnected", testCloseUnconnected},
	{"CloseAbandonsWork", testCloseAbandonsWork},
	{"CompletionsBeforeFailure", testCompletionsBeforeFailure},
	{"IdleThenCut", testIdleThenCut},
}

func testClose(t *testing.T, closer, peer *End) {
	exchange(closer, peer)
	closer.PostRecv(1)
	peer.PostRecv(1)
	requirePending(t, closer.received, "a receive completed with no message")
	require.NoError(t, closer.QP.Close())
	require.ErrorIs(t, closer.Failure(), net.ErrClosed)
	require.ErrorIs(t, peer.Failure(), verbs.ErrDisconnected)

	for _, e := range []*End{closer, peer} {
		require.Error(t, e.QP.PostSend([]verbs.SendWR{{Op: verbs.OpWrite, Flags: verbs.Signaled}}))
		e.QP.Interrupt()
		require.NotZero(t, e.QP.Caps().SendDepth)
	}
	require.NoError(t, peer.QP.Close())
	require.ErrorIs(t, await(t, startPoll(peer.QP.Poll), "Poll").err, net.ErrClosed)
	require.Error(t, peer.QP.PostRecv([]verbs.RecvWR{{}}))
}

func testBothClose(t *testing.T, s Setup) {
	for range 4 {
		client, server := Connect(t, s)
		closed := start(server.QP.Close)
		require.NoError(t, client.QP.Close())
		require.NoError(t, await(t, closed, "Close"))
	}
}

func testCloseUnconnected(t *testing.T, s Setup) {
	l := s.listen(t)
	qp := s.newQP(t, l.Addr(), Config())
	postRecv(t, qp, 1)
	require.NoError(t, qp.Close())
	require.ErrorIs(t, await(t, startPoll(qp.Wait), "Wait after Close").err, net.ErrClosed)
	requireFailure(t, dial(t, qp, params(nil)).outcome(t))

	cfg := Config()
	cfg.FailureTimeout = 2 * waitLimit
	h := s.begin(t, l, cfg, params(nil))
	require.NoError(t, h.client.Close())
	require.ErrorIs(t, h.outcome(t), net.ErrClosed, "Close during Connect")
}

func testCloseAbandonsWork(t *testing.T, s Setup) {
	const n, count = 1 << 18, 16
	client, server := Connect(t, s)
	mine := client.registerSink(make([]byte, 2*n))
	theirs := server.Register(Pattern(1, n), verbs.RemoteRead)
	client.PostRecv(0)
	for range count {
		client.PostRecv(1, mine.Segment(0, n))
	}
	client.Post(slices.Repeat([]verbs.SendWR{rdma(verbs.OpRead, part(mine, n, n), theirs, 0)}, count)...)
	server.Post(verbs.SendWR{Op: verbs.OpSend})
	server.Post(slices.Repeat([]verbs.SendWR{{Op: verbs.OpSend, Segments: whole(theirs)}}, count)...)
	client.requireReceived(0, 0)

	require.NoError(t, client.QP.Close())
	clear(mine.Buf)
	_ = server.Failure()
	time.Sleep(quietPeriod)
	requireBytes(t, make([]byte, 2*n), mine.Buf, "buffers that were posted before Close")
}

// testCompletionsBeforeFailure has a disconnection overtake a slow reader.
func testCompletionsBeforeFailure(t *testing.T, s Setup) {
	c, sv := Pair(t, s, Config())
	client, server := Drive(t, c), drive(t, sv, 1, time.Millisecond)
	count := min(c.Caps().SendDepth-1, sv.Caps().RecvDepth-1, 64)
	out := client.Register(Pattern(1, 8*count), 0)
	in := server.Register(make([]byte, 8*count), verbs.LocalWrite)
	var wrs []verbs.SendWR
	for i := range count {
		server.PostRecv(uint64(i), in.Segment(8*i, 8))
		wrs = append(wrs, verbs.SendWR{Op: verbs.OpSend, Segments: part(out, 8*i, 8)})
	}
	server.PostRecv(maxID) // never used, so it never completes
	client.Post(wrs...)
	client.Do(verbs.SendWR{Op: verbs.OpFlush})
	require.NoError(t, c.Close())

	for i := range count {
		server.requireReceived(uint64(i), 8)
	}
	require.ErrorIs(t, server.Failure(), verbs.ErrDisconnected)
	requireBytes(t, out.Buf, in.Buf, "messages")
}

// testIdleThenCut checks that being idle is not a failure, and that a cut fails
// both an idle connection and a busy one.
func testIdleThenCut(t *testing.T, s Setup) {
	cfg := Config()
	cfg.FailureTimeout = 2 * time.Second
	var ends []*End
	for range 2 {
		client, server := Pair(t, s, cfg)
		ends = append(ends, Drive(t, client), Drive(t, server))
	}
	time.Sleep(cfg.FailureTimeout * 9 / 8)
	exchange(ends[0], ends[1])
	exchange(ends[2], ends[3])
	if s.Cut == nil {
		return
	}

	src := ends[0].Register(make([]byte, 1<<20), 0)
	dst := ends[1].Register(make([]byte, 1<<20), verbs.RemoteWrite)
	s.Cut(t)
	cut := time.Now()
	ends[0].Post(rdma(verbs.OpWrite, whole(src), dst, 0))
	for _, e := range ends {
		if e.waitsForPeer() {
			require.LessOrEqual(t, e.QP.Info().DetectionTime, cfg.FailureTimeout)
			require.ErrorIs(t, e.Failure(), verbs.ErrPeerLost)
		}
	}
	for _, e := range ends {
		require.NoError(t, e.QP.Close())
	}
	require.Less(t, time.Since(cut), cfg.FailureTimeout+slack, "failing and closing")
}
