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
	size     int           // the payload of the probe in flight, or 0
	answered bool          // the last probe has drawn an ACK
	checkAt  time.Duration // when to follow it with a request if it has not, or Never

	timeouts  int // retransmission timeouts since the last progress
	staleAcks int // duplicate ACKs that earlier retransmissions may still draw
}

// onProgress ends the probe, if there is one.
func (m *mtuProbe) onProgress() {
	m.size = 0
	m.staleAcks = m.timeouts
	m.timeouts = 0
}

// onAnswer ends the probe, which has drawn an ACK.
func (m *mtuProbe) onAnswer() {
	m.answered = true
	m.checkAt = Never
}

// zeros is the payload of MTU probes.
var zeros [ib.MaxMTU]byte

// ProbeMTU makes an idle queue pair send two packets with size bytes of payload. They reuse
// an acknowledged PSN, so the peer takes them for duplicates and only sends an ACK.
//
// If none comes, a Probe follows, whose ACK shows that it is no use waiting longer. That is
// not sent at once, because a responder may answer requests that arrive together with one ACK.
func (q *QP) ProbeMTU(now time.Duration, size int) {
	q.mtuProbe.answered = false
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
	q.mtuProbe.checkAt = now + min(q.retransmitTimeout(), initialTimeout)
	q.host.Schedule(q.mtuProbe.checkAt)
}

// MTUProbeResult reports whether the last ProbeMTU has ended, and whether it was answered.
func (q *QP) MTUProbeResult() (ended, answered bool) {
	return q.mtuProbe.checkAt == Never && !q.Busy(), q.mtuProbe.answered
}

// LargestPayload returns the longest payload that is known to have crossed the path.
func (q *QP) LargestPayload() int { return q.largestPayload }
