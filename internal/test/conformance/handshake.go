package conformance

import (
	"context"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var handshakeChecks = []check{
	{"PrivateData", testPrivateData},
	{"PrivateDataTooLong", testPrivateDataTooLong},
	{"Reject", testReject},
	{"NoListener", testNoListener},
	{"ConnectCancelled", testConnectCancelled},
	{"ConnectGivesUp", testConnectGivesUp},
	{"SlowAcceptor", testSlowAcceptor},
	{"ListenerClose", testListenerClose},
	{"ManyAtOnce", testManyAtOnce},
	{"ClientSpeaksFirst", func(t *testing.T, s Setup) { testSendFirst(t, s, true) }},
	{"ServerSpeaksFirst", func(t *testing.T, s Setup) { testSendFirst(t, s, false) }},
}

// requirePrivateData allows for zeros at the end where p's wire adds them.
func requirePrivateData(t *testing.T, p verbs.Provider, want, got []byte, what string) {
	t.Helper()
	if padsPrivateData(p) && len(got) > len(want) {
		want = append(want[:len(want):len(want)], make([]byte, len(got)-len(want))...)
	}
	requireBytes(t, want, got, what)
}

func testPrivateData(t *testing.T, s Setup) {
	l := s.listen(t)
	for _, n := range [][2]int{{0, 0}, {1, 7}, {s.Client.Traits().MaxConnectData, s.Server.Traits().MaxAcceptData}} {
		hello, welcome := Pattern(1, n[0]), Pattern(2, n[1])
		h := s.begin(t, l, Config(), params(hello))
		got := h.request.Params().PrivateData
		h.accept(t, Config(), params(welcome))
		require.NoError(t, h.request.Reject(nil), "Reject after Accept")
		exchange(h.drive(t))
		// Compared last, in case they point into a buffer that is used again.
		requirePrivateData(t, s.Server, hello, got, "the request's private data")
		requirePrivateData(t, s.Client, welcome, h.answer.PrivateData, "the answer's private data")
	}
}

func requireSizeError(t *testing.T, err error, limit int) {
	t.Helper()
	var size *verbs.SizeError
	require.ErrorAs(t, err, &size)
	require.ErrorIs(t, err, syscall.EMSGSIZE)
	require.Equal(t, []int{limit + 1, limit}, []int{size.Size, size.Limit})
}

func testPrivateDataTooLong(t *testing.T, s Setup) {
	l := s.listen(t)
	limit := s.Client.Traits().MaxConnectData
	requireSizeError(t, dial(t, s.newQP(t, l.Addr(), Config()), params(make([]byte, limit+1))).outcome(t), limit)

	limit = s.Server.Traits().MaxAcceptData
	h := s.begin(t, l, Config(), params(nil))
	h.newServer(t, Config())
	requireSizeError(t, h.request.Accept(bounded(t), params(make([]byte, limit+1))), limit)
	_ = h.request.Reject(nil)
	requireFailure(t, h.outcome(t))

	limit = s.Server.Traits().MaxRejectData
	h = s.begin(t, l, Config(), params(nil))
	requireSizeError(t, h.request.Reject(make([]byte, limit+1)), limit)
	_ = h.request.Reject(nil)
	require.ErrorIs(t, h.outcome(t), syscall.ECONNREFUSED)
}

func testReject(t *testing.T, s Setup) {
	l := s.listen(t)
	for i, n := range []int{0, 5, s.Server.Traits().MaxRejectData} {
		h := s.begin(t, l, Config(), params(nil))
		if i == 1 {
			h.newServer(t, Config())
		}
		why := Pattern(3, n)
		require.NoError(t, h.request.Reject(why))
		require.NoError(t, h.request.Reject([]byte("again")), "Reject after Reject")

		err := h.outcome(t)
		require.ErrorIs(t, err, verbs.ErrRejected)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		require.False(t, verbs.Retryable(err))
		var reject *verbs.RejectError
		require.ErrorAs(t, err, &reject)
		requirePrivateData(t, s.Client, why, reject.Data, "the rejection's private data")
	}
	s.requireServing(t, l)
}

// requireServing checks that l's next request is a new one, and that it works.
func (s Setup) requireServing(t *testing.T, l verbs.Listener) {
	t.Helper()
	h := s.begin(t, l, Config(), params([]byte("new")))
	requirePrivateData(t, s.Server, []byte("new"), h.request.Params().PrivateData, "the next request")
	h.accept(t, Config(), params(nil))
	exchange(h.drive(t))
}

func testNoListener(t *testing.T, s Setup) {
	s.listen(t) // keeps the host's connection manager running
	l := s.listen(t)
	addr := l.Addr()
	require.NoError(t, l.Close())

	err := dial(t, s.newQP(t, addr, Config()), params(nil)).outcome(t)
	require.ErrorIs(t, err, verbs.ErrNoListener)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.ErrorAs(t, err, new(*verbs.RejectError))
	require.False(t, verbs.Retryable(err))
}

func testConnectCancelled(t *testing.T, s Setup) {
	l := s.listen(t)
	cfg := Config()
	cfg.FailureTimeout = 2 * waitLimit
	h := s.begin(t, l, cfg, params(nil))
	h.newServer(t, Config())
	began := time.Now()
	h.cancel()
	require.ErrorIs(t, h.outcome(t), context.Canceled)
	require.NoError(t, h.client.Close())
	require.Less(t, time.Since(began), slack)

	// The acceptor may learn of it in Accept, or just after.
	if err := h.request.Accept(bounded(t), params(nil)); err != nil {
		requireFailure(t, err)
		require.NotErrorIs(t, err, context.DeadlineExceeded)
	} else {
		_ = Drive(t, h.server).Failure()
	}
	s.requireServing(t, l)

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := s.newQP(t, l.Addr(), Config()).Connect(ctx, params(nil))
	require.ErrorIs(t, err, context.Canceled)
}

func testConnectGivesUp(t *testing.T, s Setup) {
	cfg := Config()
	cfg.FailureTimeout = 500 * time.Millisecond
	qp := s.newQP(t, s.listen(t).Addr(), cfg)
	began := time.Now()
	err := dial(t, qp, params(nil)).outcome(t)
	requireFailure(t, err)
	require.ErrorIs(t, err, verbs.ErrUnreachable)
	require.WithinRange(t, time.Now(), began.Add(cfg.FailureTimeout/2), began.Add(cfg.FailureTimeout+slack))
}

func testSlowAcceptor(t *testing.T, s Setup) {
	l := s.listen(t)
	h := s.begin(t, l, Config(), params(nil))
	// This is long enough for a request to be sent again.
	ctx, cancel := context.WithTimeout(t.Context(), Config().Timeout()/14)
	defer cancel()
	_, err := l.Next(ctx)
	require.ErrorIs(t, err, context.DeadlineExceeded, "one request surfaced twice")
	h.accept(t, Config(), params(nil))
	exchange(h.drive(t))
}

func testListenerClose(t *testing.T, s Setup) {
	l := s.listen(t)
	open := s.begin(t, l, Config(), params(nil))
	open.accept(t, Config(), params(nil))
	client, server := open.drive(t)
	returned := s.begin(t, l, Config(), params(nil))
	queued := dial(t, s.newQP(t, l.Addr(), Config()), params(nil))
	for range 4 {
		requirePending(t, queued.connected, "Connect returned with no answer")
	}

	require.NoError(t, l.Close())
	require.ErrorIs(t, queued.outcome(t), syscall.ECONNREFUSED)
	returned.accept(t, Config(), params(nil))
	exchange(returned.drive(t))
	exchange(client, server)
}

func testManyAtOnce(t *testing.T, s Setup) {
	l := s.listen(t)
	dials := make([]*handshake, 8)
	for i := range dials {
		dials[i] = dial(t, s.newQP(t, l.Addr(), Config()), params([]byte{byte(i)}))
	}
	var ends [][2]*End
	for range dials {
		request, err := l.Next(bounded(t))
		require.NoError(t, err)
		id := request.Params().PrivateData[:1]
		h := dials[id[0]]
		require.Nil(t, h.request, "one request surfaced twice")
		h.request = request
		h.accept(t, Config(), params(id))
		require.Equal(t, id, h.answer.PrivateData[:1])
		client, server := h.drive(t)
		ends = append(ends, [2]*End{client, server})
	}
	for _, pair := range ends {
		exchange(pair[0], pair[1])
	}
}

// testSendFirst has one end send the moment that it may, into a receive that was
// posted before the connection opened, while the other sends nothing.
func testSendFirst(t *testing.T, s Setup, clientSpeaks bool) {
	l := s.listen(t)
	for round := range 4 {
		var in, out *verbs.Region
		prepare := func(qp verbs.QP, speaks bool) {
			if speaks {
				out = register(t, qp, Pattern(round, 100), 0)
				return
			}
			in = register(t, qp, make([]byte, 100), verbs.LocalWrite)
			postRecv(t, qp, 1, whole(in)...)
		}
		run := func(qp verbs.QP, speaks bool, err error) polled {
			if err == nil && speaks {
				err = qp.PostSend([]verbs.SendWR{{ID: 1, Op: verbs.OpSend, Segments: whole(out)}})
			}
			if err != nil {
				return polled{err: err}
			}
			return <-startPoll(qp.Wait)
		}

		qp := s.newQP(t, l.Addr(), Config())
		prepare(qp, clientSpeaks)
		h := dial(t, qp, params(nil)).arrive(t, l)
		h.newServer(t, Config())
		prepare(h.server, !clientSpeaks)
		ctx := bounded(t)
		speaker := start(func() polled { return run(h.client, clientSpeaks, <-h.connected) })
		hearer := start(func() polled { return run(h.server, !clientSpeaks, h.request.Accept(ctx, params(nil))) })
		if !clientSpeaks {
			speaker, hearer = hearer, speaker
		}
		select {
		case r := <-speaker:
			t.Fatalf("the speaker's Wait returned %+v", r)
		case r := <-hearer:
			require.NoError(t, r.err)
			require.Equal(t, verbs.OpRecv, r.c.Op)
		case <-ctx.Done():
			t.Fatal("the first message never arrived")
		}
		requireBytes(t, out.Buf, in.Buf, "the first message")
		require.NoError(t, h.client.Close())
		require.NoError(t, h.server.Close())
		requireFailure(t, await(t, speaker, "Close to end Wait").err)
	}
}
