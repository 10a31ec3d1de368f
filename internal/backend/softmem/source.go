package softmem

import "github.com/rdmaconn/rdmaconn/internal/verbs"

// Borrow gives a receive that was posted without memory its buffer, for a Send of
// size bytes. It does nothing if source is nil.
func (b *ActiveBuffer) Borrow(source verbs.BufferSource, size int) {
	if source == nil {
		return
	}
	buf := source.ReceiveBuffer(b.ID, size)
	b.Size = PushPieces(&b.pieces, []verbs.Segment{{Buf: buf}})
}
