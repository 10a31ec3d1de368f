package conformance

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// An End is a queue pair with a goroutine that waits on it. Its methods fail the
// test if the queue pair does, so they belong on the test's goroutine.
type End struct {
	QP verbs.QP

	tb             testing.TB
	sent, received chan verbs.Completion // closed once err is set
	err            error
}

// Drive keeps qp going until tb ends, and then closes it.
func Drive(tb testing.TB, qp verbs.QP) *End { return drive(tb, qp, 16, 0) }

// drive takes batch completions at a time, with a pause between batches.
func drive(tb testing.TB, qp verbs.QP, batch int, pause time.Duration) *End {
	// With room for all that can be outstanding, the goroutine never blocks.
	e := &End{
		QP: qp, tb: tb,
		sent:     make(chan verbs.Completion, 2*qp.Caps().SendDepth),
		received: make(chan verbs.Completion, 2*qp.Caps().RecvDepth),
	}
	stopped := start(func() error {
		defer close(e.sent)
		defer close(e.received)
		for cs := make([]verbs.Completion, batch); e.err == nil; time.Sleep(pause) {
			var n int
			n, e.err = qp.Wait(cs)
			for _, c := range cs[:n] {
				queue := e.sent
				if c.Op.IsRecv() {
					queue = e.received
				}
				select {
				case queue <- c:
				default:
					tb.Errorf("more completions than the queue holds: %+v", c)
				}
			}
		}
		return e.err
	})
	tb.Cleanup(func() {
		_ = qp.Close()
		_ = await(tb, stopped, "Close to end Wait")
	})
	return e
}

// Register registers buf in the end's domain until the test ends.
func (e *End) Register(buf []byte, access verbs.Access) *verbs.Region {
	e.tb.Helper()
	return register(e.tb, e.QP, buf, access)
}

// registerSink is like Register, for memory that RDMA Reads and receives land in.
func (e *End) registerSink(buf []byte) *verbs.Region {
	e.tb.Helper()
	return e.Register(buf, e.QP.Caps().Quirks.ReadSinkAccess())
}

func register(tb testing.TB, qp verbs.QP, buf []byte, access verbs.Access) *verbs.Region {
	tb.Helper()
	r, err := qp.Domain().Register(buf, access)
	require.NoError(tb, err, "Register")
	tb.Cleanup(func() {
		_ = qp.Close() // ends any work on the region
		require.NoError(tb, r.Close(), "Region.Close")
	})
	return r
}

// Post posts to the send queue. It then wipes the slices that it passed, which a
// back end must not keep.
func (e *End) Post(wrs ...verbs.SendWR) {
	e.tb.Helper()
	wrs = slices.Clone(wrs)
	for i := range wrs {
		wrs[i].Segments = slices.Clone(wrs[i].Segments)
	}
	require.NoError(e.tb, e.QP.PostSend(wrs), "PostSend")
	for i := range wrs {
		clear(wrs[i].Segments)
	}
	clear(wrs)
}

// PostRecv posts one receive.
func (e *End) PostRecv(id uint64, segs ...verbs.Segment) {
	e.tb.Helper()
	postRecv(e.tb, e.QP, id, segs...)
}

func postRecv(tb testing.TB, qp verbs.QP, id uint64, segs ...verbs.Segment) {
	tb.Helper()
	wrs := []verbs.RecvWR{{ID: id, Segments: slices.Clone(segs)}}
	require.NoError(tb, qp.PostRecv(wrs), "PostRecv")
	clear(wrs[0].Segments)
	clear(wrs)
}

// Do posts wr, signalled, and waits for it to complete.
func (e *End) Do(wr verbs.SendWR) {
	e.tb.Helper()
	wr.Flags |= verbs.Signaled
	e.Post(wr)
	e.requireSent(wr.ID, wr.Op)
}

// Sent waits for the next completion of the send queue.
func (e *End) Sent() verbs.Completion {
	e.tb.Helper()
	return e.next(e.sent, "a send completion")
}

// Received waits for the next completion of the receive queue.
func (e *End) Received() verbs.Completion {
	e.tb.Helper()
	return e.next(e.received, "a receive completion")
}

func (e *End) next(queue <-chan verbs.Completion, what string) verbs.Completion {
	e.tb.Helper()
	c := await(e.tb, queue, what)
	if c.Op == 0 {
		e.tb.Fatalf("waiting for %s: %v", what, e.err)
	}
	return c
}

// Failure waits for the queue pair to fail with nothing more completed, and
// returns the cause, having checked that it lasts.
func (e *End) Failure() error {
	e.tb.Helper()
	require.Zero(e.tb, await(e.tb, e.sent, "the queue pair to fail"), "a completion in place of a failure")
	require.Zero(e.tb, await(e.tb, e.received, "the queue pair to fail"), "a completion in place of a failure")
	requireFailure(e.tb, e.err)
	for _, poll := range []func([]verbs.Completion) (int, error){e.QP.Poll, e.QP.Wait} {
		r := await(e.tb, startPoll(poll), "a failed queue pair to say so again")
		require.Zero(e.tb, r.n)
		require.EqualError(e.tb, r.err, e.err.Error(), "the cause changed")
	}
	return e.err
}

func (e *End) requireSent(id uint64, op verbs.Op) {
	e.tb.Helper()
	c := e.Sent()
	require.Equal(e.tb, verbs.Completion{ID: id, Op: op}, verbs.Completion{ID: c.ID, Op: c.Op})
}

func (e *End) requireReceived(id uint64, n int) {
	e.tb.Helper()
	c := e.Received()
	c.Imm = 0
	require.Equal(e.tb, verbs.Completion{ID: id, Op: verbs.OpRecv, Len: uint32(n)}, c)
}

// sendAndReceive sends peer a message and checks that it arrives. All that e posted
// earlier has then reached peer.
func (e *End) sendAndReceive(peer *End) {
	e.tb.Helper()
	const id, n = 0x7e11, 16
	in, out := peer.Register(make([]byte, n), verbs.LocalWrite), e.Register(Pattern(id, n), 0)
	peer.PostRecv(id, whole(in)...)
	e.Do(verbs.SendWR{ID: id, Op: verbs.OpSend, Segments: whole(out)})
	peer.requireReceived(id, n)
	requireBytes(e.tb, out.Buf, in.Buf, "message")
}

func exchange(client, server *End) {
	client.tb.Helper()
	client.sendAndReceive(server)
	server.sendAndReceive(client)
}

// part returns n bytes of r from off, as no segment at all if n is 0.
func part(r *verbs.Region, off, n int) []verbs.Segment {
	if n == 0 {
		return nil
	}
	return []verbs.Segment{r.Segment(off, n)}
}

func whole(r *verbs.Region) []verbs.Segment { return part(r, 0, len(r.Buf)) }

// rdma returns a request whose remote side is at offset off of r.
func rdma(op verbs.Op, local []verbs.Segment, r *verbs.Region, off int) verbs.SendWR {
	return verbs.SendWR{Op: op, Segments: local, RemoteAddr: r.Addr + uint64(off), RemoteKey: r.RemoteKey}
}

// polled is the outcome of one Poll or Wait with room for one completion.
type polled struct {
	n   int
	c   verbs.Completion
	err error
}

func startPoll(poll func([]verbs.Completion) (int, error)) <-chan polled {
	return start(func() polled {
		var cs [1]verbs.Completion
		n, err := poll(cs[:])
		return polled{n, cs[0], err}
	})
}
