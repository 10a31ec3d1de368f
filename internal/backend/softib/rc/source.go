package rc

import (
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// SetBufferSource is as in verbs.LazyReceiver.
func (q *QP) SetBufferSource(s verbs.BufferSource) { q.source = s }

// borrowBuffer gives the message's receive its buffer, if that comes from a source
// and p begins a Send.
func (q *QP) borrowBuffer(p *ib.Packet) {
	if q.source == nil || !p.Opcode.Is(ib.First) {
		return
	}
	size := verbs.UnknownSize
	if p.Opcode.Is(ib.Last) {
		size = len(p.Payload)
	}
	q.recv.Borrow(q.source, size)
}
