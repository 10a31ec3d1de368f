//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A proof is a request whose completion shows that the peer has received every
// earlier request. Flushes and keepalive probes are sent as proofs.
type proof struct {
	opcode  uint32
	remote  uint64
	key     uint32
	sge     [1]ffi.SGE
	numSGEs int32
	// needsTCPAck means that the completion shows this only once TCP has
	// acknowledged the request.
	needsTCPAck bool
}

// fill sets all of out but its ID and its link to the next request.
func (p *proof) fill(out *ffi.SendWR, signaled bool) {
	out.Opcode = p.opcode
	out.Remote, out.Key = p.remote, p.key
	out.SGEs, out.NumSGEs = ffi.AddressOf(&p.sge), p.numSGEs
	out.Flags = 0
	if signaled {
		out.Flags = ffi.SendSignaled
	}
}

// proofs are the requests that a connection chooses from. sendMu guards them.
type proofs struct {
	emptyWrite proof
	// ackedWrite is an empty Write that also waits for TCP's acknowledgement.
	ackedWrite proof
	// read has no length until ProveWith is called.
	read proof
	// socket returns the TCP socket beneath the connection, or nil if none can be
	// seen. It needs no lock.
	socket func() *kernelSocket
}

// initProofsLocked is called before the connection opens. It needs q.mu.
func (q *queuePair) initProofsLocked() {
	empty := proof{opcode: ffi.WRWrite, key: q.dev.quirks.emptyKey}
	n, _ := q.fillSGEs(empty.sge[:], nil, q.dev.quirks.sendsNeedSegment)
	empty.numSGEs = int32(n)
	q.proofs = proofs{
		emptyWrite: empty,
		ackedWrite: empty,
		read:       empty,
		socket:     q.dev.socketFinder(q.info.Local, q.info.Remote),
	}
	q.proofs.ackedWrite.needsTCPAck = true
	q.proofs.read.opcode = ffi.WRRead
}

// ProveWith implements verbs.Prover.
func (q *queuePair) ProveWith(sink verbs.Segment, addr uint64, key uint32) {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	read := &q.proofs.read
	q.fillSGEs(read.sge[:], []verbs.Segment{sink}, true)
	read.numSGEs = 1
	read.remote, read.key = addr, key
	q.readsMemory.Store(len(sink.Buf) > 0)
}

// Proves implements verbs.Prover.
func (q *queuePair) Proves() bool {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	p := q.bestProofLocked()
	return !q.dev.iwarp || p.needsTCPAck || p.sge[0].Length > 0
}

// peerAnswersProbes reports whether only the peer can answer a probe. TCP's
// acknowledgement could come from a proxy. It needs no lock.
func (q *queuePair) peerAnswersProbes() bool {
	// This does not ask bestProofLocked, which may have to look for the socket.
	return !q.dev.iwarp || (q.canRead && (q.readsMemory.Load() || !q.dev.quirks.usesKernelSocket))
}

// bestProofLocked returns the best proof that the connection has. It needs q.sendMu.
//
// On iWARP a Write completes as soon as TCP takes it, and closing loses what TCP
// has not sent. An empty Read would be a proof, but it can be fatal to some peers
// (see quirks.usesKernelSocket), and an rsockets client serves no Reads at all.
func (q *queuePair) bestProofLocked() *proof {
	p := &q.proofs
	switch {
	case !q.dev.iwarp:
		return &p.emptyWrite
	case q.canRead && p.read.sge[0].Length > 0:
		return &p.read
	case p.socket() != nil:
		return &p.ackedWrite
	case q.canRead:
		return &p.read
	default:
		return &p.emptyWrite
	}
}
