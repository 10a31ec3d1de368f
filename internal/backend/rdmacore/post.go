//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The top byte of a work request's ID says whose it is. Below it a receive has
// the owner's ID, and the others have a position in the send queue.
const (
	idMask   = 1<<56 - 1
	tagRecv  = 0 << 56
	tagSend  = 1 << 56
	tagProbe = 2 << 56
	tagNudge = 3 << 56
)

// siwZeroCopy is the size from which siw hands TCP the pages of an unsignalled
// request, not a copy. TCP may still read them after a later completion has
// freed the buffer, so such requests are always signalled.
const siwZeroCopy = 4096

// longPost is the size from which a software device, which sends inside the call,
// takes long enough for the scheduler to be told of it.
const longPost = 128 << 10

// A sender is the state of the send queue, under sendMu.
type sender struct {
	sends    sendQueue
	sendCall hotCall
	sendWRs  []ibvSendWR
	sendSGEs []ibvSGE
	badSend  uintptr
	// sending keeps the buffers alive, and off the stack, while only integers
	// point to them.
	sending []verbs.SendWR

	// opened is set when the connection opens, and with it canRead.
	opened  atomic.Bool
	canRead bool
	proofs  proofs
	// While holding, requests are kept in held. See holdSends.
	holding atomic.Bool
	held    []verbs.SendWR
}

// A receiver is the state of the receive queue, under recvMu.
type receiver struct {
	recvCall hotCall
	recvWRs  []ibvRecvWR
	recvSGEs []ibvSGE
	badRecv  uintptr
}

func (q *queuePair) initQueues() {
	q.sends.init(q.caps.SendDepth)
	q.sendCall = hotCall{f: q.dev.ctx.postSend, args: [3]uintptr{addressOf(q.qp), 0, addressOf(&q.badSend)}}
	q.recvCall = hotCall{f: q.dev.ctx.postRecv, args: [3]uintptr{addressOf(q.qp), 0, addressOf(&q.badRecv)}}
	q.tryPark = q.parkOrPoll
}

// abort ends the queue pair for a failed post, and returns the cause.
func (q *queuePair) abort(err error) error {
	q.fail(err)
	return q.err()
}

func (q *queuePair) PostSend(wrs []verbs.SendWR) error {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	switch {
	case q.failing.Load():
		return q.err()
	case len(wrs) == 0:
		return nil
	case !q.opened.Load():
		return q.abort(errors.New("send posted before the connection opened"))
	case q.holding.Load():
		q.hold(wrs)
		return nil
	}
	return q.post(wrs)
}

// post gives wrs to the device as one chain, in one call.
func (q *queuePair) post(wrs []verbs.SendWR) error {
	seq := q.sends.posted.Load()
	if int(seq-q.sends.retired.Load())+len(wrs) > q.caps.SendDepth {
		return q.abort(fmt.Errorf("more than %d requests on the send queue", q.caps.SendDepth))
	}
	segments := 0
	for i := range wrs {
		segments += max(len(wrs[i].Segments), 1)
	}
	q.sendWRs, q.sendSGEs = room(q.sendWRs, len(wrs)), room(q.sendSGEs, segments)
	q.sending = wrs
	sges, size := q.sendSGEs, 0
	for i := range wrs {
		wr, out := &wrs[i], &q.sendWRs[i]
		n, length := q.gather(sges, wr.Segments)
		out.id, out.sges, out.sgesLen = tagSend|seq&idMask, addressOf(&sges[0]), int32(n)
		if err := q.translate(wr, length, out, q.sends.slot(seq)); err != nil {
			q.sending = nil
			return q.abort(err)
		}
		out.next = addressOf(out) + unsafe.Sizeof(*out)
		sges, size = sges[n:], size+length
		seq++
	}
	q.sendWRs[len(wrs)-1].next = 0
	q.sends.posted.Store(seq)
	err := q.ring(size)
	q.sending = nil
	return err
}

// ring posts the chain that begins at sendWRs[0], and has size bytes.
func (q *queuePair) ring(size int) error {
	q.sendCall.args[1] = addressOf(&q.sendWRs[0])
	var r int32
	if size < longPost {
		r = q.sendCall.call()
	} else {
		r = q.sendCall.callAtLeisure()
	}
	switch {
	case r == 0:
		return nil
	case q.dev.iwarp: // its queue pairs stop taking work as the stream ends
		return q.abort(errStreamEnded)
	}
	return q.abort(q.dev.failure("ibv_post_send", errnoOf(r)))
}

// room returns s with at least n elements, whose values do not matter.
func room[T any](s []T, n int) []T {
	if n > len(s) {
		return make([]T, max(n, 2*len(s)))
	}
	return s
}

// gather fills sges, which has room for one at least, and returns how many it
// used and their length.
func (q *queuePair) gather(sges []ibvSGE, segments []verbs.Segment) (n, length int) {
	for i := range segments {
		// To some adapters a length of zero means 2 GiB.
		if s := &segments[i]; len(s.Buf) > 0 {
			sges[n] = ibvSGE{addr: addressOf(&s.Buf[0]), length: uint32(len(s.Buf)), key: s.Key}
			n++
			length += len(s.Buf)
		}
	}
	if n == 0 && q.dev.isSIW() {
		// siw refuses a receive with no segment, and gives such a Read the
		// segment of an older request.
		sges[0], n = ibvSGE{key: 1}, 1
	}
	return n, length
}

// translate fills in out and slot for wr, whose segments are in place.
func (q *queuePair) translate(wr *verbs.SendWR, length int, out *ibvSendWR, slot *sendSlot) error {
	most := q.caps.MaxSegments
	out.remote, out.key, out.imm = wr.RemoteAddr, wr.RemoteKey, networkOrder(wr.Imm)
	switch wr.Op {
	case verbs.OpSend:
		out.opcode = wrSend
	case verbs.OpSendImm:
		out.opcode = wrSendImm
	case verbs.OpWrite:
		out.opcode = wrWrite
	case verbs.OpWriteImm:
		out.opcode = wrWriteImm
	case verbs.OpRead:
		if !q.canRead {
			return errors.New("RDMA Read on a connection whose read depth is 0")
		}
		out.opcode, most = wrRead, q.caps.MaxReadSegments
	case verbs.OpFlush:
		p := q.proof()
		*slot = sendSlot{id: wr.ID, op: wr.Op, wanted: wr.Flags&verbs.Signaled != 0, byTCP: p.byTCP}
		slot.overtaken = p.byTCP || p.opcode == wrRead
		slot.signaled = slot.wanted || slot.overtaken
		p.fill(out, slot.signaled)
		return nil
	default:
		return fmt.Errorf("operation %d is not one for the send queue", wr.Op)
	}
	switch {
	case int(out.sgesLen) > most:
		return fmt.Errorf("request of %d segments is over the limit of %d", out.sgesLen, most)
	case length > q.caps.MaxMessage:
		return verbs.CheckSize("message", length, q.caps.MaxMessage)
	case q.dev.iwarp && (out.opcode == wrSendImm || out.opcode == wrWriteImm):
		return fmt.Errorf("iWARP has no immediate data: %w", errors.ErrUnsupported)
	case length == 0:
		out.remote, out.key = 0, q.emptyKey()
	}

	*slot = sendSlot{id: wr.ID, length: uint32(length), op: wr.Op, wanted: wr.Flags&verbs.Signaled != 0}
	slot.overtaken = q.dev.iwarp && out.opcode == wrRead
	slot.signaled = slot.wanted || slot.overtaken || q.dev.iwarp && length >= siwZeroCopy
	out.flags = 0
	if slot.signaled {
		out.flags = sendSignaled
	}
	if wr.Flags&verbs.Inline != 0 && length > 0 && out.opcode != wrRead {
		out.flags |= sendInline
		return verbs.CheckSize("inline data", length, q.caps.MaxInline)
	}
	return nil
}

// emptyKey returns the key for a request of no length. Chelsio refuses 0.
func (q *queuePair) emptyKey() uint32 {
	if q.dev.iwarp {
		return 1
	}
	return 0
}

// postOwn posts p in a reserved slot, and returns how many of the owner's
// requests are ahead of it. The caller holds sendMu.
func (q *queuePair) postOwn(tag uint64, p *proof) (ahead uint64) {
	ahead = q.sends.posted.Load()
	q.sendWRs = room(q.sendWRs, 1)
	q.sendWRs[0] = ibvSendWR{id: tag | ahead&idMask}
	p.fill(&q.sendWRs[0], true)
	_ = q.ring(0)
	return ahead
}

// hold keeps a copy of wrs for later.
func (q *queuePair) hold(wrs []verbs.SendWR) {
	for _, wr := range wrs {
		wr.Segments = slices.Clone(wr.Segments)
		for i := range wr.Segments {
			if wr.Flags&verbs.Inline != 0 {
				wr.Segments[i].Buf = bytes.Clone(wr.Segments[i].Buf)
			}
		}
		q.held = append(q.held, wr)
	}
}

// releaseHeld posts what was held, and reports whether it was the one to.
func (q *queuePair) releaseHeld() bool {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	held := q.held
	q.held = nil
	if len(held) > 0 && !q.failing.Load() {
		_ = q.post(held)
	}
	return q.holding.Swap(false)
}

// dropHeld abandons what was held, and waits out a post that is under way.
func (q *queuePair) dropHeld() {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	q.held = nil
}

func (q *queuePair) PostRecv(wrs []verbs.RecvWR) error {
	q.recvMu.Lock()
	defer q.recvMu.Unlock()
	if q.failing.Load() {
		return q.err()
	}
	if len(wrs) == 0 {
		return nil
	}
	segments := 0
	for i := range wrs {
		segments += max(len(wrs[i].Segments), 1)
	}
	q.recvWRs, q.recvSGEs = room(q.recvWRs, len(wrs)), room(q.recvSGEs, segments)
	sges := q.recvSGEs
	for i := range wrs {
		out := &q.recvWRs[i]
		n, _ := q.gather(sges, wrs[i].Segments)
		if n > q.caps.MaxSegments {
			return q.abort(fmt.Errorf("receive of %d segments is over the limit of %d", n, q.caps.MaxSegments))
		}
		*out = ibvRecvWR{
			id: tagRecv | wrs[i].ID&idMask, next: addressOf(out) + unsafe.Sizeof(*out),
			sges: addressOf(&sges[0]), sgesLen: int32(n),
		}
		sges = sges[n:]
	}
	q.recvWRs[len(wrs)-1].next = 0
	q.recvCall.args[1] = addressOf(&q.recvWRs[0])
	if r := q.recvCall.call(); r != 0 {
		return q.abort(q.dev.failure("ibv_post_recv", errnoOf(r)))
	}
	return nil
}
