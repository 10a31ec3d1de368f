package sa

import (
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

var errTooLong = fmt.Errorf("the answer is over the limit of %d bytes", maxAnswer)

const (
	// window is how many segments of an answer the SA may send unacknowledged.
	window = 32
	// ibsimValidLen is how much of a table is valid behind the simulator ibsim. That
	// has no RMPP, and fills the end of a MAD with whatever was in memory.
	ibsimValidLen = 224 - samad.HeaderLen
)

// A transaction is one attempt at a request, and as much of its answer as has
// arrived. Client.mu guards it.
type transaction struct {
	request
	done chan<- outcome

	// These fields are for an answer of several segments.
	first      samad.Message // the first segment
	data       []byte        // the payload of the segments that have come in order
	segments   uint32        // how many those are
	windowLast uint32        // the last segment that the SA may send without another ack
}

// ack opens a new window, and returns the packet that tells the SA.
func (t *transaction) ack() samad.Message {
	t.windowLast = t.segments + window
	return t.first.Ack(t.segments, t.windowLast)
}

// addPacket adds m to the answer. It returns the outcome once there is one, and
// the RMPP packet to send back, if any.
func (t *transaction) addPacket(m samad.Message) (o *outcome, reply samad.Message) {
	a := answer{data: m.Data, stride: m.Stride}
	h := m.RMPP
	switch {
	case h.Flags&samad.Active != 0 && (h.Type == samad.RMPPStop || h.Type == samad.RMPPAbort):
		// Forget the segments, so that the request is sent again.
		t.segments = 0
		t.data = nil
		return nil, reply
	case m.Status != 0:
		return &outcome{err: m.Status}, reply
	case len(m.Data) > maxAnswer:
		return &outcome{err: errTooLong}, reply
	case t.method != samad.GetTable, len(m.Data) > samad.DataLen:
		// This is one record, or a table that the transport has reassembled.
		return &outcome{answer: a}, reply
	case h.Flags&samad.Active == 0 || h.Segment == 0: // the transport has no RMPP
		if len(a.data) > ibsimValidLen {
			a.data = a.data[:ibsimValidLen]
			a.truncated = true
		}
		return &outcome{answer: a}, reply
	case h.Type != samad.RMPPData || h.Segment != t.segments+1: // not the next segment
		return nil, reply
	case h.Flags&samad.Last == 0 && len(m.Data) < samad.DataLen: // only the last may be short
		return nil, reply
	}

	t.segments++
	if t.segments == 1 {
		t.first = m
		t.windowLast = 1
	}
	t.data = append(t.data, m.Payload()...)
	switch {
	case len(t.data) > maxAnswer:
		return &outcome{err: errTooLong}, m.Stop()
	case h.Flags&samad.Last != 0:
		return &outcome{answer: answer{data: t.data, stride: t.first.Stride}}, t.ack()
	case t.segments == t.windowLast:
		reply = t.ack()
	}
	return nil, reply
}
