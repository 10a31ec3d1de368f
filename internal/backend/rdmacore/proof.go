//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A proof is a request whose completion shows that the peer has all that came
// before it. Flushes and probes are proofs.
type proof struct {
	opcode  uint32
	remote  uint64
	key     uint32
	sge     [1]ibvSGE
	sgesLen int32
	// byTCP means that it shows so only once TCP has an acknowledgement.
	byTCP bool
}

func (p *proof) fill(out *ibvSendWR, signaled bool) {
	out.opcode, out.remote, out.key, out.sges, out.sgesLen = p.opcode, p.remote, p.key, addressOf(&p.sge), p.sgesLen
	if out.flags = 0; signaled {
		out.flags = sendSignaled
	}
}

// proofs are those that a connection chooses from, under sendMu.
type proofs struct {
	emptyWrite, throughTCP proof
	// read is empty until ProveWith.
	read proof
	// socket returns siw's TCP socket, or nil. It needs no lock.
	socket func() *kernelSocket
}

func (q *queuePair) initProofs() {
	empty := proof{opcode: wrWrite, key: q.emptyKey()}
	n, _ := q.gather(empty.sge[:], nil)
	empty.sgesLen = int32(n)
	q.proofs = proofs{emptyWrite: empty, throughTCP: empty, read: empty, socket: func() *kernelSocket { return nil }}
	q.proofs.throughTCP.byTCP, q.proofs.read.opcode = true, wrRead
	if local, remote := q.info.Local, q.info.Remote; q.dev.isSIW() {
		q.proofs.socket = sync.OnceValue(func() *kernelSocket { return findSocket(local, remote) })
	}
}

// ProveWith implements verbs.Prover.
func (q *queuePair) ProveWith(sink verbs.Segment, addr uint64, key uint32) {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	read := &q.proofs.read
	q.gather(read.sge[:], []verbs.Segment{sink})
	read.sgesLen, read.remote, read.key = 1, addr, key
}

// Proves implements verbs.Prover.
func (q *queuePair) Proves() bool {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	p := q.proof()
	return !q.dev.iwarp || p.byTCP || p.sge[0].length > 0
}

// proof returns the best that the connection has. On iWARP a Write completes as
// soon as TCP takes it, and closing loses what TCP has not sent. An empty Read
// would do, but it is fatal if the peer is siw and is sending, and an rsockets
// client serves no Reads at all.
func (q *queuePair) proof() *proof {
	switch p := &q.proofs; {
	case !q.dev.iwarp:
		return &p.emptyWrite
	case q.canRead && p.read.sge[0].length > 0:
		return &p.read
	case p.socket() != nil:
		return &p.throughTCP
	case q.canRead:
		return &p.read
	default:
		return &p.emptyWrite
	}
}

// deferProof reports whether a completion must wait for TCP. The caller holds pollMu.
func (q *queuePair) deferProof(id uint64) bool {
	tag := id &^ idMask
	if byTCP := tag == tagProbe && q.probeByTCP || tag == tagSend && q.sends.slot(id&idMask).byTCP; !byTCP {
		return false
	}
	if q.unproven = append(q.unproven, id); len(q.unproven) == 1 {
		go q.awaitProofs()
	}
	return true
}

// awaitProofs runs until nothing is unproven.
func (q *queuePair) awaitProofs() {
	for waiting := 1; waiting > 0 && q.awaitAcknowledgement(); {
		q.pollMu.Lock()
		if !q.frozen {
			q.prove(waiting)
			q.wake()
		}
		waiting = len(q.unproven)
		q.pollMu.Unlock()
	}
}

// awaitAcknowledgement looks at the socket, at growing intervals, until the peer
// has what was written before the call, or the queue pair fails.
func (q *queuePair) awaitAcknowledgement() bool {
	const firstLook, lastLook = 50 * time.Microsecond, 20 * time.Millisecond
	var goal uint64
	for wait := firstLook; !q.failing.Load(); wait = min(2*wait, lastLook) {
		if state, ok := q.proofs.socket().state(); ok {
			if goal == 0 {
				goal = state.written
			}
			if state.acknowledged >= goal {
				return true
			}
		}
		time.Sleep(wait)
	}
	return false
}

// prove completes the first n of the unproven. The caller holds pollMu.
func (q *queuePair) prove(n int) {
	for _, id := range q.unproven[:n] {
		q.finish(id)
	}
	q.unproven = slices.Delete(q.unproven, 0, n)
}
