package softiwarp

import (
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

// Input is read into a bounce buffer, parsed there, and copied to where it
// belongs. A large payload avoids that copy: once its header is known, the rest is
// read straight into its buffer. A Write that has to wait for its CRC is copied
// either way, so it counts as small, and one system call reads many of them.
const (
	// smallFPDU is the size up to which an FPDU is parsed only when all of it has
	// arrived. Every Read Request and Terminate is that small.
	smallFPDU = 128
	// largePayload is the size from which a payload is worth a system call that
	// reads it straight into its buffer.
	largePayload = 16 << 10
	// shortRead is how much is read into the bounce buffer when a large payload
	// may come next. Otherwise the whole buffer is used.
	shortRead        = 2 << 10
	bounceBufferSize = 256 << 10
	// longSmallRun is more small FPDUs than a stream sends between its large ones.
	longSmallRun = 8
	// readsPerTurn bounds the system calls of one Poll.
	readsPerTurn = 32
)

// A receiver is the inbound half of a queue pair.
type receiver struct {
	mu sync.Mutex

	input inputState
	fpdu  inboundFPDU
	// placement is guarded as verbs.DirectPlacer says, and not by mu.
	placement *verbs.Placement
	source    verbs.BufferSource // nil if receives are posted with their buffers

	// recv and sink are the buffers of the Send and the Read Response in progress.
	recv, sink       softmem.ActiveBuffer
	sendMSN, readMSN uint32 // the sequence numbers that were completed last

	first    firstFPDUState
	released bool // qp.release has run

	forSender senderUpdate
}

// An inputState is what one read of the socket leaves for the next.
type inputState struct {
	// leftover[:leftoverLen] is input that is too short to act on.
	leftover    [smallFPDU]byte
	leftoverLen int
	// smallRun counts the FPDUs since the last large one.
	smallRun int64
	// longReads means that many small FPDUs are arriving together, so each read
	// uses the whole bounce buffer.
	longReads bool
}

// A firstFPDUState says whether the peer's first FPDU has arrived.
type firstFPDUState uint8

const (
	firstAwaited firstFPDUState = iota
	// firstIsSendRTR is like firstAwaited, but if the FPDU is an empty Send, it is
	// the ready-to-receive message and uses no posted receive.
	firstIsSendRTR
	firstReceived
)

// A senderUpdate is what the receiver has yet to tell the sender. It is passed on
// once for each read, so that tx.mu is not taken for each FPDU.
type senderUpdate struct {
	due           bool
	readsAnswered int
}

// receive reads and handles input until there is a completion. It reports whether
// it stopped because the socket had no more.
func (q *qp) receive() (drained bool) {
	q.rx.mu.Lock()
	defer q.rx.mu.Unlock()
	bounce := bufpool.Get(bounceBufferSize)
	defer bounce.Release()
	for range readsPerTurn {
		if q.failed.Load() {
			break
		}
		n, err := q.readOnce(bounce.Bytes)
		q.finishRead(err)
		if n == 0 {
			return err == nil
		}
		if q.hasCompletions.Load() {
			break
		}
	}
	return false
}

// finishRead updates the sender after some input, and fails the queue pair if err
// is not nil. The caller holds rx.mu.
func (q *qp) finishRead(err error) {
	if update := &q.rx.forSender; update.due {
		q.resumeSending(update.readsAnswered)
		*update = senderUpdate{}
	}
	if err != nil {
		q.fail(err)
	}
}

// readOnce makes one system call, handles the input, and returns its size. The
// caller holds rx.mu.
func (q *qp) readOnce(bounce []byte) (int, error) {
	in := &q.rx.input
	f := &q.rx.fpdu
	if !in.longReads {
		bounce = bounce[:shortRead]
	}
	kept := copy(bounce, in.leftover[:in.leftoverLen])
	var n, placed int
	var err error
	if f.partial && f.fault == nil && f.left >= shortRead && !in.longReads {
		n, placed, err = q.readInPlace(bounce)
	} else {
		n, err = q.sock.readNow(nil, bounce[kept:])
	}
	if err != nil {
		if _, isFault := err.(*terminateError); isFault { //nolint:errorlint // it is never wrapped
			return 0, err
		}
		return 0, socketError(err)
	}
	if n == 0 {
		return 0, nil
	}
	q.received.Add(uint64(n))
	buffered := kept + n - placed
	if buffered == len(bounce) && in.smallRun > longSmallRun {
		in.longReads = true
	}
	return n, q.consume(bounce[:buffered])
}

// countFPDU notes whether the FPDU that has just begun is worth reading in place.
func (q *qp) countFPDU() {
	in := &q.rx.input
	f := &q.rx.fpdu
	alwaysCopied := f.op == rdmap.OpWrite && q.negotiated.useCRC && q.rx.placement == nil
	// Each answer that is read by itself may also let one more Read go out by itself.
	shortAnswer := f.op == rdmap.OpReadResponse && f.ulpduLen < 2*largePayload
	if f.ulpduLen < largePayload || alwaysCopied || shortAnswer {
		in.smallRun++
		return
	}
	in.smallRun = 0
	in.longReads = false
}

// readInPlace reads payload straight into its buffer, and what follows into bounce.
func (q *qp) readInPlace(bounce []byte) (n, placed int, err error) {
	buf := q.rx.currentBuffer()
	if buf == nil {
		return q.readWriteInPlace(bounce)
	}
	dst := buf.Next()
	dst = dst[:min(len(dst), q.rx.fpdu.left)]
	n, placed, err = q.readPayload(dst, bounce)
	buf.Advance(placed)
	return n, placed, err
}

// readPayload reads n bytes. The first placed of them are payload and go to dst,
// and the rest go to bounce.
func (q *qp) readPayload(dst, bounce []byte) (n, placed int, err error) {
	n, err = q.sock.readNow(dst, bounce)
	placed = min(n, len(dst))
	q.countPayload(dst[:placed])
	return n, placed, err
}

// consume handles b, which begins with the leftover input, and saves what is too
// short to act on. The caller holds rx.mu.
func (q *qp) consume(b []byte) error {
	for len(b) > 0 {
		n, fault := q.parse(b)
		if fault != nil {
			return fault
		}
		if n == 0 {
			break
		}
		b = b[n:]
	}
	in := &q.rx.input
	in.leftoverLen = copy(in.leftover[:], b)
	return nil
}
