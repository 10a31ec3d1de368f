package conformance

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A bufferSource makes buffers of at most limit bytes, and keeps them by their receives' IDs.
type bufferSource struct {
	limit int

	mu      sync.Mutex
	buffers map[uint64][]byte
}

func (s *bufferSource) ReceiveBuffer(id uint64, size int) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.buffers[id] = make([]byte, min(size, s.limit))
	return s.buffers[id]
}

func (s *bufferSource) buffer(id uint64) (buf []byte, made bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	buf, made = s.buffers[id]
	return buf, made
}

func testLazyReceives(t *testing.T, s Setup) {
	client, server := Connect(t, s)
	lazy, ok := server.QP.(verbs.LazyReceiver)
	if !ok {
		return
	}
	source := &bufferSource{limit: sizes[len(sizes)-1], buffers: map[uint64][]byte{}}
	lazy.SetBufferSource(source)
	for id := range uint64(len(sizes) + 2) {
		server.PostRecv(id)
	}
	send := func(data []byte) verbs.SendWR {
		wr := verbs.SendWR{Op: verbs.OpSend}
		if len(data) > 0 {
			wr.Segments = whole(client.Register(data, 0))
		}
		return wr
	}
	for i, n := range sizes {
		_, made := source.buffer(uint64(i))
		require.False(t, made, "a buffer before its message")
		data := Pattern(i, n)
		client.Do(send(data))
		server.requireReceived(uint64(i), n)
		buf, _ := source.buffer(uint64(i))
		requireBytes(t, data, buf[:n], "Send")
		if n < 256 {
			require.Len(t, buf, n, "one packet says how long its message is")
		}
	}
	if client.QP.Caps().Immediate {
		client.Do(verbs.SendWR{Op: verbs.OpWriteImm})
		c := server.Received()
		require.Equal(t, verbs.OpRecvWriteImm, c.Op)
		_, made := source.buffer(c.ID)
		require.False(t, made, "a buffer for a Write")
	}
	s.requireRefused(t, client, server, send(make([]byte, source.limit+1)), verbs.ErrProtocol)
}
