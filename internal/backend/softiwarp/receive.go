package softiwarp

import (
	"slices"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

const (
	// smallFrame is the size up to which an FPDU is looked at only when whole.
	// Every Read Request and Terminate is that small.
	smallFrame = 128
	// largePayload is the size from which a payload is worth a system call that
	// puts it straight in its place.
	largePayload = 16 << 10
	// lookahead is how much is read where a large payload may come next, and
	// stageSize how much otherwise.
	lookahead = 2 << 10
	stageSize = 64 << 10
	// manySmall is more small frames than come between the large ones of a stream.
	manySmall = 8
	// readsPerTurn bounds one Poll's system calls.
	readsPerTurn = 32
)

// A receiver is the inbound half of a queue pair.
type receiver struct {
	mu sync.Mutex

	// carry[:carried] is input that is too short to act on.
	carry   [smallFrame]byte
	carried int
	// smallRun counts the frames since the last large one, and wide means that
	// they have been coming thick and fast.
	smallRun int64
	wide     bool

	// The FPDU in progress, if inFrame.
	inFrame  bool
	hdr      ddp.Header
	op       rdmap.Opcode
	ulpduLen int
	left     int // of its payload
	crc      uint32
	// fault is what is wrong with its header, should its CRC prove right.
	fault *terminateError
	// held is the latest of a Write's payload, if that awaits the CRC.
	held      *block
	diversion *verbs.Placement // guarded as verbs.Diverter says, and not by mu

	recv, sink       landing // the Send and the Read Response in progress
	sendMSN, readMSN uint32  // the last ones completed
	// sendRTR means that an empty first Send only says that the peer is ready.
	sendRTR  bool
	heard    bool // an FPDU has arrived
	released bool // the socket has been given up

	// What the sender has yet to be told.
	answered int
	news     bool
}

// receive reads and acts on input until there is a completion, and reports
// whether the socket ran dry first.
func (q *qp) receive() (dry bool) {
	r := &q.rx
	r.mu.Lock()
	defer r.mu.Unlock()
	stage := borrow(stageSize)
	defer stage.release()
	for range readsPerTurn {
		if q.failed.Load() {
			break
		}
		n, err := q.readOnce(stage.b)
		q.settle(err)
		if n == 0 {
			return err == nil
		}
		if q.ready.Load() {
			break
		}
	}
	return false
}

// settle passes on to the sender what some input has brought.
func (q *qp) settle(err error) {
	if r := &q.rx; r.news {
		q.resume(r.answered)
		r.answered, r.news = 0, false
	}
	if err != nil {
		q.fail(err)
	}
}

// readOnce makes one system call, and acts on what it brings.
func (q *qp) readOnce(stage []byte) (int, error) {
	r := &q.rx
	if !r.wide {
		stage = stage[:lookahead]
	}
	kept := copy(stage, r.carry[:r.carried])
	var n, placed int
	var err error
	if r.inFrame && r.fault == nil && r.left >= lookahead && !r.wide {
		n, placed, err = q.readInPlace(stage)
	} else {
		n, err = q.sock.readNow(nil, stage[kept:])
	}
	if _, isFault := err.(*terminateError); isFault { //nolint:errorlint // it is never wrapped
		return 0, err
	} else if err != nil {
		return 0, socketError(err)
	}
	if n == 0 {
		return 0, nil
	}
	staged := kept + n - placed
	r.wide = r.wide || staged == len(stage) && r.smallRun > manySmall
	return n, q.consume(stage[:staged])
}

// readInPlace reads payload straight into its place, and what follows to stage.
func (q *qp) readInPlace(stage []byte) (n, placed int, err error) {
	l := q.rx.landing()
	if l == nil {
		return q.readWrite(stage)
	}
	dst := *l.pieces.at(0)
	n, placed, err = q.readPayload(dst[:min(len(dst), q.rx.left)], stage)
	l.fill(placed)
	return n, placed, err
}

// readPayload reads n bytes, of which placed are in dst and the rest in stage.
func (q *qp) readPayload(dst, stage []byte) (n, placed int, err error) {
	n, err = q.sock.readNow(dst, stage)
	placed = min(n, len(dst))
	q.advance(dst[:placed])
	return n, placed, err
}

// consume acts on b, which begins with what was carried over.
func (q *qp) consume(b []byte) error {
	r := &q.rx
	for len(b) > 0 {
		n, fault := q.step(b)
		if fault != nil {
			return fault
		}
		if n == 0 {
			break
		}
		b = b[n:]
	}
	r.carried = copy(r.carry[:], b)
	return nil
}

// step acts on the start of b and returns how much it used: zero if it needs more.
func (q *qp) step(b []byte) (int, *terminateError) {
	r := &q.rx
	switch {
	case !r.inFrame:
		return q.startFrame(b)
	case r.left > 0:
		b = b[:min(len(b), r.left)]
		if r.fault == nil {
			if fault := q.place(b); fault != nil {
				return 0, r.blame(fault, nil)
			}
		}
		q.advance(b)
		return len(b), nil
	}
	n := mpa.TrailerLen(r.ulpduLen)
	switch {
	case len(b) < n:
		return 0, nil
	case q.terms.useCRC && !mpa.Verify(r.crc, b[:n]):
		return 0, damaged(r.ulpduLen)
	case r.fault != nil:
		return 0, r.fault
	}
	r.inFrame = false
	fault := q.storeHeld()
	if fault == nil {
		fault = q.endSegment()
	}
	return n, r.blame(fault, nil)
}

// advance accounts for payload of the FPDU in progress.
func (q *qp) advance(p []byte) {
	r := &q.rx
	if q.terms.useCRC {
		r.crc = mpa.Sum(r.crc, p)
	}
	r.left -= len(p)
	if r.hdr.Tagged {
		r.hdr.Offset += uint64(len(p))
	}
}

func damaged(ulpduLen int) *terminateError {
	return violation(rdmap.BadCRC, "a frame of %d bytes that arrived damaged", mpa.FPDULen(ulpduLen))
}

// startFrame acts on a whole FPDU, or else on the header of a large one.
func (q *qp) startFrame(b []byte) (int, *terminateError) {
	r := &q.rx
	if len(b) < mpa.LengthLen {
		return 0, nil
	}
	r.ulpduLen = mpa.ULPDULen(b)
	size := mpa.FPDULen(r.ulpduLen)
	if r.smallRun++; r.ulpduLen >= largePayload {
		r.smallRun, r.wide = 0, false
	}
	if r.ulpduLen < ddp.TaggedLen {
		return 0, r.runt()
	}
	if len(b) < min(size, smallFrame) {
		return 0, nil
	}
	whole := len(b) >= size
	if whole && q.terms.useCRC && !mpa.Verify(0, b[:size]) {
		return 0, damaged(r.ulpduLen)
	}
	segment := b[mpa.LengthLen:min(len(b), mpa.LengthLen+r.ulpduLen)]
	if !r.hdr.Parse(segment) {
		return 0, r.runt()
	}
	payload := segment[r.hdr.Len():]
	r.left = r.ulpduLen - r.hdr.Len()
	fault := q.beginSegment(payload)
	if whole {
		if fault == nil && r.left > 0 {
			fault = q.place(payload)
		}
		if fault == nil {
			fault = q.endSegment()
		}
		return size, r.blame(fault, segment)
	}
	n := mpa.LengthLen + r.hdr.Len()
	r.inFrame, r.fault = true, r.blame(fault, segment)
	if !q.terms.useCRC {
		return n, r.fault
	}
	r.crc = mpa.Sum(0, b[:n])
	return n, nil
}

func (r *receiver) runt() *terminateError {
	return violation(rdmap.BadLength, "a segment of %d bytes, shorter than its header", r.ulpduLen)
}

// blame notes in fault, if there is one, the segment in progress. segment is its
// start, if that is still at hand.
func (r *receiver) blame(fault *terminateError, segment []byte) *terminateError {
	if fault == nil {
		return nil
	}
	if segment == nil {
		h := r.hdr
		if h.Tagged {
			h.Offset -= uint64(r.ulpduLen - h.Len() - r.left)
		}
		segment = h.Append(nil)
	}
	fault.culprit, fault.segmentLen = slices.Clone(segment[:min(len(segment), smallFrame)]), r.ulpduLen
	return fault
}
