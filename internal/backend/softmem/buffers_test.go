package softmem

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestEachBufferComesBackAsItWasPosted(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var q BufferQueue
		var posted []verbs.RecvWR
		var id uint64
		free := make([]byte, 1<<16)
		small := rapid.IntRange(0, 2)
		t.Repeat(map[string]func(*rapid.T){
			"push": func(t *rapid.T) {
				id += uint64(small.Draw(t, "step"))
				wr := verbs.RecvWR{ID: id}
				for range small.Draw(t, "segments") {
					free = free[small.Draw(t, "gap")/2:]
					n := small.Draw(t, "length")
					wr.Segments = append(wr.Segments, verbs.Segment{Buf: free[:n]})
					free = free[n:]
				}
				q.Push(wr.ID, wr.Segments)
				posted = append(posted, wr)
			},
			"pop": func(t *rapid.T) {
				var active ActiveBuffer
				require.Equal(t, len(posted), q.Len())
				require.Equal(t, len(posted) > 0, q.PopInto(&active))
				if len(posted) == 0 {
					return
				}
				wr := posted[0]
				posted = posted[1:]
				require.Equal(t, postedBuffer{wr.ID, verbs.Len(wr.Segments)}, active.postedBuffer)
				message := []byte("abcd")[:active.Size]
				active.Fill(message)
				var got bytes.Buffer
				for _, segment := range wr.Segments {
					got.Write(segment.Buf)
				}
				require.Equal(t, string(message), got.String())
			},
		})
	})
}

func TestBuffersThatAreAlikeTakeOneEntry(t *testing.T) {
	var q BufferQueue
	memory := make([]byte, 400)
	for i := range 100 {
		q.Push(uint64(i), []verbs.Segment{{Buf: memory[4*i:][:4]}})
	}
	require.Equal(t, []int{100, 1, 1}, []int{q.Len(), q.runs.Len(), q.pieces.Len()})
}
