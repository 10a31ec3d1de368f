package softiwarp

import (
	"encoding/binary"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// siw reports a bad CRC if TCP splits a trailer between two segments.
func TestSegmentsNeverCutATrailer(t *testing.T) {
	data := conformance.Pattern(1, 200_000)
	for _, mss := range []int{536, 1448, 1398, 8949, 65483} {
		q, s := openModel(t, verbs.Options{}, negotiated{useCRC: true, ird: 1}, func(q *qp) {
			if mss%4 != 0 {
				q.sock.(*modelSocket).unalignedMSS = mss
			}
			q.layout.adaptToSIW(q.sock.enableRecords())
		})
		r, err := q.domain.Register(data, verbs.RemoteRead)
		require.NoError(t, err)
		random := rand.New(rand.NewPCG(1, uint64(mss)))
		want := 0
		for i := range uint32(40) {
			wrs := make([]verbs.SendWR, 1+random.IntN(100))
			for j := range wrs {
				n := random.IntN([]int{10, 10, 10, 10, 600, 3000, 3000, len(data) / 4}[random.IntN(8)])
				wrs[j] = verbs.SendWR{Op: []verbs.Op{verbs.OpSend, verbs.OpWrite}[j%2], Segments: segs(data[:n]), RemoteKey: 5}
				want += n
			}
			n := random.IntN(len(data))
			want += n
			s.feed(read(i+1, r.RemoteKey, r.Addr, uint32(n)))
			require.NoError(t, q.PostSend(wrs))
			_, err := q.Poll(nil)
			require.NoError(t, err)
			require.Eventually(t, func() bool {
				q.tx.mu.Lock()
				defer q.tx.mu.Unlock()
				return !q.tx.writerRunning
			}, testTimeout, 100*time.Microsecond)
		}

		at := 0
		for _, end := range s.records {
			for start := at; at < end; {
				n := int(binary.BigEndian.Uint16(s.output[at:]))
				want -= n - 18 + int(s.output[at+2]>>7)*4
				trailer := at + 2 + n
				at = (trailer+3)&^3 + 4
				for _, size := range []int{mss, mss - 12, mss - 28} { // with SACK blocks too
					require.Equal(t, (trailer-start)/size, (at-1-start)/size, "segments of %d bytes", size)
				}
			}
			require.Equal(t, end, at)
		}
		require.Zero(t, want, "payload missing")
	}
}
