package rc

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// Probe makes an idle queue pair check that its peer is alive, by sending a Write of
// no bytes. ProgressTimeout counts from since.
func (q *QP) Probe(now, since time.Duration) {
	if q.err != nil || q.Busy() {
		return
	}
	_ = q.post(now, nil, &verbs.SendWR{Op: verbs.OpFlush}) // This request is always valid.
	q.Flush(now)
	q.BackdateTimeout(since)
}

// An mtuProbe is the state of ProbeMTU. Its packets draw duplicate ACKs, but so do
// retransmissions, whose ACKs must not be mistaken for the probe's.
type mtuProbe struct {
	size      int // the payload of the probe in flight, or 0
	timeouts  int // retransmission timeouts since the last progress
	staleAcks int // duplicate ACKs that earlier retransmissions may still draw
}

// onProgress ends the probe, if there is one.
func (m *mtuProbe) onProgress() { *m = mtuProbe{staleAcks: m.timeouts} }

// zeros is the payload of MTU probes.
var zeros [ib.MaxMTU]byte

// ProbeMTU is like Probe, but first sends two packets with size bytes of payload. They
// reuse an acknowledged PSN, so the peer takes them for duplicates and only sends an
// ACK. Once the queue pair is idle again, LargestPayload shows whether one arrived.
func (q *QP) ProbeMTU(now time.Duration, size int) {
	if q.err != nil || q.Busy() {
		return
	}
	q.mtuProbe.size = size
	for range 2 {
		p := q.newPacket(ib.WriteOnlyImm, q.acked-1)
		p.AckRequest = true
		p.Length = uint32(size)
		p.Payload = zeros[:size]
		q.host.Emit(p)
	}
	q.Probe(now, now)
}

// LargestPayload returns the longest payload that is known to have crossed the path.
func (q *QP) LargestPayload() int { return q.largestPayload }
