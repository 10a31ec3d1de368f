//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The top byte of a work request's ID is a tag that says what kind of request it
// is. Below the tag, a receive has the owner's ID, and the other kinds have a
// position in the send queue.
const (
	idMask    = 1<<56 - 1
	tagRecv   = 0 << 56
	tagSend   = 1 << 56
	tagProbe  = 2 << 56
	tagWakeup = 3 << 56
)

// A sender is the state of the send queue. sendMu guards it.
type sender struct {
	sends    sendQueue
	sendCall ffi.HotCall
	sendWRs  []ffi.SendWR
	sendSGEs []ffi.SGE
	badSend  uintptr
	// joined has a cell of MaxInline bytes for each request of a batch. See joinInlineLocked.
	joined []byte
	// posting keeps the buffers alive, and off the stack, while only integers
	// point to them.
	posting []verbs.SendWR

	// opened is set when the connection opens. canRead is set just before, and
	// does not change afterwards.
	opened  atomic.Bool
	canRead bool
	proofs  proofs
	// readsMemory means that proofs.read has a length.
	readsMemory atomic.Bool
	// While holding is set, requests are kept in held. See maxSendHold.
	holding atomic.Bool
	held    []verbs.SendWR
}

// A receiver is the state of the receive queue. recvMu guards it.
type receiver struct {
	recvCall ffi.HotCall
	recvWRs  []ffi.RecvWR
	recvSGEs []ffi.SGE
	badRecv  uintptr
}

// failPost ends the queue pair because a post failed, and returns the cause.
func (q *queuePair) failPost(err error) error {
	q.fail(err)
	return q.err()
}

func (q *queuePair) PostSend(wrs []verbs.SendWR) error {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	switch {
	case q.failed():
		return q.err()
	case len(wrs) == 0:
		return nil
	case !q.opened.Load():
		return q.failPost(errors.New("send posted before the connection opened"))
	case q.holding.Load():
		q.holdLocked(wrs)
		return nil
	}
	return q.postLocked(wrs)
}

// postLocked gives wrs to the device, as one chain in one call if its driver allows.
// It needs q.sendMu.
func (q *queuePair) postLocked(wrs []verbs.SendWR) error {
	seq := q.sends.posted.Load()
	if int(seq-q.sends.retired.Load())+len(wrs) > q.caps.SendDepth {
		return q.failPost(fmt.Errorf("more than %d requests on the send queue", q.caps.SendDepth))
	}
	segments := 0
	for i := range wrs {
		segments += max(len(wrs[i].Segments), 1)
	}
	q.sendWRs = ensureLen(q.sendWRs, len(wrs))
	q.sendSGEs = ensureLen(q.sendSGEs, segments)
	q.posting = wrs
	sges := q.sendSGEs
	size := 0
	for i := range wrs {
		wr, out := &wrs[i], &q.sendWRs[i]
		n, length := q.fillSGEs(sges, wr.Segments, q.dev.quirks.sendsNeedSegment)
		out.ID = tagSend | seq&idMask
		out.SGEs, out.NumSGEs = ffi.AddressOf(&sges[0]), int32(n)
		if err := q.translateLocked(wr, length, out, q.sends.slot(seq)); err != nil {
			q.posting = nil
			return q.failPost(err)
		}
		if n > 1 && out.Flags&ffi.SendInline != 0 {
			sges[0], out.NumSGEs = q.joinInlineLocked(wrs, i), 1
		}
		out.Next = ffi.AddressOf(out) + unsafe.Sizeof(*out)
		if i > 0 && q.dev.quirks.mustBeginChain(&q.sendWRs[i-1], out, length) {
			q.sendWRs[i-1].Next = 0
		}
		sges = sges[max(n, 1):]
		size += length
		seq++
	}
	q.sendWRs[len(wrs)-1].Next = 0
	q.sends.posted.Store(seq)
	err := q.postChainLocked(&q.sendWRs[0], size)
	for i := 1; i < len(wrs) && err == nil; i++ {
		if q.sendWRs[i-1].Next == 0 {
			err = q.postChainLocked(&q.sendWRs[i], size)
		}
	}
	q.posting = nil
	return err
}

// joinInlineLocked returns one segment with a copy of the inline data of wrs[i]. Releases
// of irdma's and bnxt_re's libraries corrupt inline data of several segments. It needs q.sendMu.
func (q *queuePair) joinInlineLocked(wrs []verbs.SendWR, i int) ffi.SGE {
	q.joined = ensureLen(q.joined, len(wrs)*q.caps.MaxInline)
	cell := q.joined[i*q.caps.MaxInline:]
	n := 0
	for _, s := range wrs[i].Segments {
		n += copy(cell[n:], s.Buf)
	}
	return ffi.SGE{Addr: ffi.AddressOf(&cell[0]), Length: uint32(n)}
}

// postChainLocked posts the chain that begins at first and has at most size bytes.
// It needs q.sendMu.
func (q *queuePair) postChainLocked(first *ffi.SendWR, size int) error {
	q.sendCall.SetWR(ffi.AddressOf(first))
	var r int32
	if size < slowPostSize {
		r = q.sendCall.Call()
	} else {
		r = q.sendCall.CallViaScheduler()
	}
	if r != 0 {
		return q.failPost(q.postError("ibv_post_send", r))
	}
	return nil
}

// postError describes a post that the device refused. Most drivers refuse work once the
// queue pair has stopped, so this must not hide the cause that a completion or event gives.
func (q *queuePair) postError(call string, r int32) error {
	errno := ffi.Errno(r)
	switch {
	case errno == syscall.EACCES: // the kernel refused the process, and not the work
		return q.dev.callError(call, errno)
	case errno == syscall.EINVAL && q.dev.quirks.checksKeysInPost:
		return fmt.Errorf("%w: local memory was named with a wrong key, range or right", verbs.ErrAccess)
	case q.dev.iwarp && errno != syscall.ENOMEM: // ENOMEM is for a full queue
		return errStreamEnded
	}
	return &deviceError{callError(call, errno).Error()}
}

// ensureLen returns a slice of at least n elements, which is s if that is long
// enough. It does not keep the elements' values.
func ensureLen[T any](s []T, n int) []T {
	if n > len(s) {
		return make([]T, max(n, 2*len(s)))
	}
	return s
}

// fillSGEs converts segments into sges, which has room for at least one. It
// returns how many it used, and their total length. If that is none, it clears the
// first, which the caller must not use again: irdma and erdma read it whatever the count.
func (q *queuePair) fillSGEs(sges []ffi.SGE, segments []verbs.Segment, needsOne bool) (n, length int) {
	for i := range segments {
		// Empty segments are left out: to some adapters a length of zero means 2 GiB.
		if s := &segments[i]; len(s.Buf) > 0 {
			sges[n] = ffi.SGE{Addr: ffi.AddressOf(&s.Buf[0]), Length: uint32(len(s.Buf)), Key: s.Key}
			n++
			length += len(s.Buf)
		}
	}
	switch {
	case n > 0:
	case needsOne:
		sges[0] = q.dev.quirks.emptySegment
		n = 1
	default:
		sges[0] = ffi.SGE{}
	}
	return n, length
}

// translateLocked fills in slot, and the rest of out, for wr. The segments of out
// are already set. It needs q.sendMu.
func (q *queuePair) translateLocked(wr *verbs.SendWR, length int, out *ffi.SendWR, slot *sendSlot) error {
	maxSegments := q.caps.MaxSegments
	out.Remote, out.Key = wr.RemoteAddr, wr.RemoteKey
	out.Imm = ffi.NetworkOrder(wr.Imm)
	switch wr.Op {
	case verbs.OpSend:
		out.Opcode = ffi.WRSend
	case verbs.OpSendImm:
		out.Opcode = ffi.WRSendImm
	case verbs.OpWrite:
		out.Opcode = ffi.WRWrite
	case verbs.OpWriteImm:
		out.Opcode = ffi.WRWriteImm
	case verbs.OpRead:
		if !q.canRead {
			return errors.New("RDMA Read on a connection whose read depth is 0")
		}
		out.Opcode = ffi.WRRead
		maxSegments = q.caps.MaxReadSegments
	case verbs.OpFlush:
		p := q.bestProofLocked()
		*slot = sendSlot{id: wr.ID, op: wr.Op, ownerSignaled: wr.Flags&verbs.Signaled != 0, needsTCPAck: p.needsTCPAck}
		slot.awaitsPeer = p.needsTCPAck || p.opcode == ffi.WRRead
		slot.signaled = slot.ownerSignaled || slot.awaitsPeer
		p.fill(out, slot.signaled)
		return nil
	default:
		return fmt.Errorf("operation %d is not one for the send queue", wr.Op)
	}
	switch {
	case int(out.NumSGEs) > maxSegments:
		return fmt.Errorf("request of %d segments is over the limit of %d", out.NumSGEs, maxSegments)
	case length > q.caps.MaxMessage:
		return verbs.CheckSize("message", length, q.caps.MaxMessage)
	case q.dev.iwarp && (out.Opcode == ffi.WRSendImm || out.Opcode == ffi.WRWriteImm):
		return fmt.Errorf("iWARP has no immediate data: %w", errors.ErrUnsupported)
	case length == 0:
		out.Remote, out.Key = 0, q.dev.quirks.emptyKey
	}

	*slot = sendSlot{id: wr.ID, length: uint32(length), op: wr.Op, ownerSignaled: wr.Flags&verbs.Signaled != 0}
	slot.awaitsPeer = q.dev.iwarp && out.Opcode == ffi.WRRead
	slot.signaled = slot.ownerSignaled || slot.awaitsPeer || q.dev.quirks.mustSignal(length)
	out.Flags = 0
	if slot.signaled {
		out.Flags = ffi.SendSignaled
	}
	if wr.Flags&verbs.Inline != 0 && length > 0 && out.Opcode != ffi.WRRead {
		out.Flags |= ffi.SendInline
		return verbs.CheckSize("inline data", length, q.caps.MaxInline)
	}
	return nil
}

// postInternalLocked posts p in one of the reserved slots, and returns how many of
// the owner's requests are ahead of it. It needs q.sendMu.
func (q *queuePair) postInternalLocked(tag uint64, p *proof) (ahead uint64) {
	ahead = q.sends.posted.Load()
	q.sendWRs = ensureLen(q.sendWRs, 1)
	q.sendWRs[0] = ffi.SendWR{ID: tag | ahead&idMask}
	p.fill(&q.sendWRs[0], true)
	_ = q.postChainLocked(&q.sendWRs[0], 0) // a failure ends the queue pair
	return ahead
}

func (q *queuePair) PostRecv(wrs []verbs.RecvWR) error {
	q.recvMu.Lock()
	defer q.recvMu.Unlock()
	if q.failed() {
		return q.err()
	}
	for batch := range slices.Chunk(wrs, maxRecvBatch) {
		if err := q.postRecvLocked(batch); err != nil {
			return err
		}
	}
	return nil
}

// maxRecvBatch is the most receives in one call of the device. A connection fills its whole
// queue only when it opens, and would otherwise keep the scratch space for that.
const maxRecvBatch = 32

// postRecvLocked posts wrs, which is not empty. It needs q.recvMu.
func (q *queuePair) postRecvLocked(wrs []verbs.RecvWR) error {
	segments := 0
	for i := range wrs {
		segments += max(len(wrs[i].Segments), 1)
	}
	q.recvWRs = ensureLen(q.recvWRs, len(wrs))
	q.recvSGEs = ensureLen(q.recvSGEs, segments)
	sges := q.recvSGEs
	for i := range wrs {
		out := &q.recvWRs[i]
		n, _ := q.fillSGEs(sges, wrs[i].Segments, q.dev.quirks.receivesNeedSegment)
		if n > q.caps.MaxSegments {
			return q.failPost(fmt.Errorf("receive of %d segments is over the limit of %d", n, q.caps.MaxSegments))
		}
		*out = ffi.RecvWR{
			ID:      tagRecv | wrs[i].ID&idMask,
			Next:    ffi.AddressOf(out) + unsafe.Sizeof(*out),
			SGEs:    ffi.AddressOf(&sges[0]),
			NumSGEs: int32(n),
		}
		sges = sges[max(n, 1):]
	}
	q.recvWRs[len(wrs)-1].Next = 0
	q.recvCall.SetWR(ffi.AddressOf(&q.recvWRs[0]))
	if r := q.recvCall.Call(); r != 0 {
		return q.failPost(q.postError("ibv_post_recv", r))
	}
	return nil
}
