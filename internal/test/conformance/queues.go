package conformance

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var queueChecks = []check{
	{"FullQueues", testFullQueues},
	{"Unsignalled", testUnsignalled},
	{"Order", testOrder},
	{"ReadsBeyondDepth", testReadsBeyondDepth},
	{"ReadWithNoDepth", testReadWithNoDepth},
	{"ConfigIsLoweredToLimits", testConfigIsLoweredToLimits},
	{"Interrupt", testInterrupt},
	{"PollAlone", testPollAlone},
	{"BusyPoll", testBusyPoll},
	{"NoAllocation", testNoAllocation},
}

const maxID = 1<<56 - 1

// testFullQueues fills both queues to their stated depth, several times over.
func testFullQueues(t *testing.T, s Setup) {
	client, server := Connect(t, s)
	depth := min(client.QP.Caps().SendDepth, server.QP.Caps().RecvDepth)
	for round := range 3 {
		out := client.Register(Pattern(round, 8*depth), 0)
		in := server.Register(make([]byte, 8*depth), verbs.LocalWrite)
		sends, recvs := make([]verbs.SendWR, depth), make([]verbs.RecvWR, depth)
		for i := range depth {
			sends[i] = verbs.SendWR{ID: maxID - uint64(i), Op: verbs.OpSend, Flags: verbs.Signaled, Segments: part(out, 8*i, 8)}
			recvs[i] = verbs.RecvWR{ID: maxID - uint64(i), Segments: part(in, 8*i, 8)}
		}
		require.NoError(t, server.QP.PostRecv(recvs))
		client.Post(sends...)
		for i := range depth {
			client.requireSent(maxID-uint64(i), verbs.OpSend)
			server.requireReceived(maxID-uint64(i), 8)
		}
		requireBytes(t, out.Buf, in.Buf, "messages")
	}
	require.NoError(t, client.QP.PostSend(nil))
	require.NoError(t, client.QP.PostRecv(nil))
}

func testUnsignalled(t *testing.T, s Setup) {
	client, server := Connect(t, s)
	depth := client.QP.Caps().SendDepth
	src := client.Register(Pattern(1, 3*depth), 0)
	dst := server.Register(make([]byte, 3*depth), verbs.RemoteWrite)
	for i := range 3 * depth {
		wr := rdma(verbs.OpWrite, part(src, i, 1), dst, i)
		wr.ID = uint64(i)
		if i%depth == depth-1 {
			client.Do(wr) // frees every slot
		} else {
			client.Post(wr)
		}
	}
	client.sendAndReceive(server)
	requireBytes(t, src.Buf, dst.Buf, "Writes")
	requirePending(t, client.sent, "unsignalled work completed")
	requirePending(t, server.received, "a Write completed at its target")
}

func testOrder(t *testing.T, s Setup) {
	const n = 200_000
	client, server := Connect(t, s)
	first, second := client.Register(Pattern(1, n), 0), client.Register(Pattern(2, 100), 0)
	back := client.registerSink(make([]byte, n))
	remote := server.Register(make([]byte, n), verbs.RemoteRead|verbs.RemoteWrite)
	server.PostRecv(1)
	wrs := []verbs.SendWR{
		rdma(verbs.OpWrite, whole(first), remote, 0),
		rdma(verbs.OpWrite, whole(second), remote, n-100),
		rdma(verbs.OpRead, whole(back), remote, 0),
		{Op: verbs.OpSend}, // done sooner than the Read, yet completes after it
		{Op: verbs.OpFlush},
		{Op: verbs.OpWrite},
	}
	for i := range wrs {
		wrs[i].ID, wrs[i].Flags = uint64(i), verbs.Signaled
	}
	client.Post(wrs...)

	want := slices.Concat(first.Buf[:n-100], second.Buf)
	server.requireReceived(1, 0)
	requireBytes(t, want, remote.Buf, "the Writes before a Send")
	for _, wr := range wrs {
		client.requireSent(wr.ID, wr.Op)
	}
	requireBytes(t, want, back.Buf, "a Read after Writes")
}

func testReadsBeyondDepth(t *testing.T, s Setup) {
	const n = 5000
	l := s.listen(t)
	for _, depth := range []int{1, 4} {
		p := verbs.Params{InitiatorDepth: depth, ResponderDepth: depth}
		h := s.begin(t, l, Config(), p)
		h.accept(t, Config(), p)
		client, server := h.drive(t)
		wrs := make([]verbs.SendWR, min(client.QP.Caps().SendDepth, 48))
		src := server.Register(Pattern(depth, n*len(wrs)), verbs.RemoteRead)
		dst := client.registerSink(make([]byte, len(src.Buf)))
		for i := range wrs {
			wrs[i] = rdma(verbs.OpRead, part(dst, i*n, n), src, i*n)
			wrs[i].ID, wrs[i].Flags = uint64(i), verbs.Signaled
		}
		client.Post(wrs...)
		for i := range wrs {
			client.requireSent(uint64(i), verbs.OpRead)
			requireBytes(t, src.Buf[i*n:][:n], dst.Buf[i*n:][:n], "a Read that has completed")
		}
	}
}

func testReadWithNoDepth(t *testing.T, s Setup) {
	h := s.begin(t, s.listen(t), Config(), verbs.Params{})
	h.accept(t, Config(), verbs.Params{})
	client, server := h.drive(t)
	exchange(client, server)
	client.Do(verbs.SendWR{Op: verbs.OpFlush})

	src := server.Register(Pattern(1, 8), verbs.RemoteRead)
	wr := rdma(verbs.OpRead, whole(client.registerSink(make([]byte, 8))), src, 0)
	if client.QP.Info().InitiatorDepth > 0 {
		client.Do(wr) // some devices cannot go below 1
		return
	}
	wr.Flags = verbs.Signaled
	_ = client.QP.PostSend([]verbs.SendWR{wr})
	_ = client.Failure()
}

func testConfigIsLoweredToLimits(t *testing.T, s Setup) {
	for _, cfg := range []verbs.QPConfig{
		{SendDepth: 128, RecvDepth: 128, MaxSegments: 1 << 10, MaxInline: 1 << 12},
		{SendDepth: 1, RecvDepth: 1, MaxSegments: 1},
	} {
		h := s.begin(t, s.listen(t), cfg, verbs.Params{InitiatorDepth: 1 << 20, ResponderDepth: 1 << 20})
		h.accept(t, cfg, verbs.Params{InitiatorDepth: 1 << 20, ResponderDepth: 1 << 20})
		client, server := h.drive(t)
		for range 3 {
			exchange(client, server)
		}
		require.Positive(t, client.QP.Info().InitiatorDepth)
		require.LessOrEqual(t, client.QP.Info().InitiatorDepth, server.QP.Info().ResponderDepth)
		require.LessOrEqual(t, server.QP.Info().InitiatorDepth, client.QP.Info().ResponderDepth)
	}
}

func testInterrupt(t *testing.T, s Setup) {
	qp, peer := Pair(t, s, Config())
	server := Drive(t, peer)
	require.Zero(t, await(t, startPoll(qp.Poll), "Poll with nothing to return"))

	waiting := startPoll(qp.Wait)
	requirePending(t, waiting, "Wait returned with nothing")
	qp.Interrupt()
	require.Zero(t, await(t, waiting, "Interrupt to end Wait"))

	qp.Interrupt()
	require.Zero(t, await(t, startPoll(qp.Poll), "Poll"))
	require.Zero(t, await(t, startPoll(qp.Wait), "an earlier Interrupt to end Wait"))

	// However the two race, each Interrupt ends one Wait.
	for range 200 {
		waiting = startPoll(qp.Wait)
		go qp.Interrupt()
		require.Zero(t, await(t, waiting, "a racing Interrupt to end Wait"))
	}

	waiting = startPoll(qp.Wait)
	requirePending(t, waiting, "a used Interrupt ended another Wait")
	postRecv(t, qp, 7)
	server.Post(verbs.SendWR{Op: verbs.OpSend})
	require.Equal(t, uint64(7), await(t, waiting, "a message to end Wait").c.ID)

	waiting = startPoll(qp.Wait)
	requirePending(t, waiting, "Wait returned with nothing")
	require.NoError(t, qp.PostSend([]verbs.SendWR{{ID: 8, Op: verbs.OpWrite, Flags: verbs.Signaled}}))
	require.Equal(t, uint64(8), await(t, waiting, "another goroutine's work to end Wait").c.ID)
}

// A pinger is one end of a ping-pong that allocates nothing of its own.
type pinger struct {
	qp    verbs.QP
	poll  func([]verbs.Completion) (int, error)
	sends []verbs.SendWR
	recvs []verbs.RecvWR
	cs    []verbs.Completion

	sending, unanswered int
}

func newPinger(t *testing.T, qp verbs.QP) *pinger {
	r := register(t, qp, make([]byte, 64), verbs.LocalWrite)
	p := &pinger{
		qp: qp, poll: qp.Wait, cs: make([]verbs.Completion, 4),
		sends: []verbs.SendWR{{Op: verbs.OpSend, Flags: verbs.Signaled, Segments: part(r, 0, 32)}},
		recvs: []verbs.RecvWR{{Segments: part(r, 32, 32)}},
	}
	require.NoError(t, qp.PostRecv(p.recvs))
	return p
}

// roundTrip sends a message, if send is set, and waits for the peer's.
func (p *pinger) roundTrip(send bool) error {
	if send {
		if err := p.qp.PostSend(p.sends); err != nil {
			return err
		}
		p.sending++
	}
	for p.unanswered == 0 || p.sending >= p.qp.Caps().SendDepth {
		n, err := p.poll(p.cs)
		if err != nil {
			return err
		}
		for _, c := range p.cs[:n] {
			if c.Op.IsRecv() {
				p.unanswered++
			} else {
				p.sending--
			}
		}
	}
	p.unanswered--
	return p.qp.PostRecv(p.recvs)
}

// startPingPong starts an echo on a new connection, and returns the other end and a
// function that plays round trips on it.
func startPingPong(t *testing.T, s Setup, cfg verbs.QPConfig) (*pinger, func(rounds int)) {
	c, sv := Pair(t, s, cfg)
	client, server := newPinger(t, c), newPinger(t, sv)
	echo := start(func() error {
		err := server.roundTrip(false)
		for err == nil {
			err = server.roundTrip(true)
		}
		return err
	})
	t.Cleanup(func() {
		require.NoError(t, errors.Join(c.Close(), sv.Close()))
		_ = await(t, echo, "Close to end the echo")
	})
	return client, func(rounds int) {
		t.Helper()
		require.NoError(t, await(t, start(func() (err error) {
			for i := 0; i < rounds && err == nil; i++ {
				err = client.roundTrip(true)
			}
			return err
		}), "round trips"))
	}
}

func testPollAlone(t *testing.T, s Setup) {
	client, play := startPingPong(t, s, Config())
	client.poll = func(cs []verbs.Completion) (int, error) {
		time.Sleep(100 * time.Microsecond)
		return client.qp.Poll(cs)
	}
	play(20)
}

func testBusyPoll(t *testing.T, s Setup) {
	cfg := Config()
	cfg.BusyPoll = 200 * time.Microsecond
	_, play := startPingPong(t, s, cfg)
	play(50)

	// Spinning is no reason to miss an Interrupt or a Close.
	cfg.BusyPoll = 2 * waitLimit
	qp, _ := Pair(t, s, cfg)
	waiting := startPoll(qp.Wait)
	qp.Interrupt()
	require.Zero(t, await(t, waiting, "Interrupt to end a spinning Wait"))
	waiting = startPoll(qp.Wait)
	requirePending(t, waiting, "Wait returned with nothing")
	require.NoError(t, qp.Close())
	require.Error(t, await(t, waiting, "Close to end a spinning Wait").err)
}
