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

func awaitWriter(t *testing.T, q *qp) {
	require.Eventually(t, func() bool {
		q.tx.mu.Lock()
		defer q.tx.mu.Unlock()
		return !q.tx.writerRunning
	}, testTimeout, 100*time.Microsecond)
}

// sendMixture has q send Sends, Writes, Reads and Read Responses of many sizes. It checks
// that all their payload went out in whole FPDUs, and returns the records.
func sendMixture(t *testing.T, q *qp, s *modelSocket) (records [][]byte) {
	data := conformance.Pattern(1, 100_000)
	r, err := q.domain.Register(data, verbs.RemoteRead)
	require.NoError(t, err)
	random := rand.New(rand.NewPCG(1, uint64(s.segments.size)))
	want := 0
	for i := range uint32(20) {
		wrs := make([]verbs.SendWR, 1+random.IntN(100))
		for j := range wrs {
			n := random.IntN([]int{10, 10, 10, 10, 600, 3000, 3000, len(data) / 4}[random.IntN(8)])
			wrs[j] = verbs.SendWR{Op: []verbs.Op{verbs.OpSend, verbs.OpWrite}[j%2], Segments: segs(data[:n]), RemoteKey: 5}
			if j%20 == 19 {
				wrs[j].Op, n = verbs.OpRead, 28
			}
			want += n
		}
		n := random.IntN(len(data))
		want += n
		s.feed(read(i+1, r.RemoteKey, r.Addr, uint32(n)))
		require.NoError(t, q.PostSend(wrs))
		_, err := q.Poll(nil)
		require.NoError(t, err)
		awaitWriter(t, q)
	}
	at := 0
	for _, end := range s.records {
		records = append(records, s.output[at:end])
		for ; at < end; at += frameLen(s.output[at:]) {
			want -= int(binary.BigEndian.Uint16(s.output[at:])) - 18 + int(s.output[at+2]>>7)*4
		}
		require.Equal(t, end, at)
	}
	require.Zero(t, want, "payload missing")
	return records
}

// siw reports a bad CRC if TCP splits a trailer between two segments.
func TestSegmentsNeverCutATrailer(t *testing.T) {
	for _, mss := range []int{536, 1448, 1398, 8949, 65483} {
		for _, limit := range []int{0, maxFPDU} {
			q, s := openModel(t, verbs.Options{}, negotiated{useCRC: true, maybeSIW: true, ird: 1, ord: 128}, nil)
			q.layout.maxFPDU = limit
			s.segments = segmenting{size: mss, uneven: mss%4 != 0}
			for _, record := range sendMixture(t, q, s) {
				for at := 0; at < len(record); {
					trailer := at + 2 + int(binary.BigEndian.Uint16(record[at:]))
					at += frameLen(record[at:])
					for _, size := range []int{mss, mss - 12, mss - 28} { // with SACK blocks too
						if trailer/size != (at-1)/size {
							t.Fatalf("segments of %d bytes cut the trailer at %d", size, trailer)
						}
					}
				}
			}
		}
	}
}

func TestEachSegmentHoldsWholeFPDUs(t *testing.T) {
	for _, segments := range []segmenting{
		{size: 536}, {size: 1448}, {size: 8948}, {size: 1398, uneven: true}, {size: 65483, uneven: true},
		{size: 1448, windowKnown: true, window: 10_000}, {size: 1448, windowKnown: true, window: -5},
	} {
		for _, maybeSIW := range []bool{true, false} {
			q, s := openModel(t, verbs.Options{}, negotiated{useCRC: true, maybeSIW: maybeSIW, ird: 1, ord: 128}, nil)
			s.segments = segments
			mss := segments.size
			for _, record := range sendMixture(t, q, s) {
				if segments.windowKnown && len(record) > max(segments.window, mss) {
					t.Fatalf("%+v: the window would cut a record of %d bytes", segments, len(record))
				}
				for at := 0; at < len(record); at += frameLen(record[at:]) {
					if last := at + frameLen(record[at:]) - 1; at/mss != last/mss {
						t.Fatalf("%+v: an FPDU has the bytes from %d to %d of its record", segments, at, last)
					}
				}
			}
		}
	}
}

// writeLarge has q send a Write, and returns its longest FPDU and how many records it took.
func writeLarge(t *testing.T, q *qp, s *modelSocket) (longest, records int) {
	start, before := len(s.output), len(s.records)
	require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpWrite, Segments: segs(large), RemoteKey: 5}}))
	awaitWriter(t, q)
	for rest := s.outputFrom(start); len(rest) > 0; rest = rest[frameLen(rest):] {
		longest = max(longest, frameLen(rest))
	}
	return longest, len(s.records) - before
}

func TestFPDUsFollowTheSegmentSize(t *testing.T) {
	q, s := openModel(t, verbs.Options{}, negotiated{}, nil)
	for _, c := range [][2]int{{8948, 8948}, {1448, 1448}, {4148, 4148}, {0, 1208}} {
		s.segments.size = c[0]
		longest, records := writeLarge(t, q, s)
		require.Equal(t, c[1], longest)
		require.Equal(t, 1, records, "one system call serves many segments")
	}
}

func TestLongFPDUsNeedASignal(t *testing.T) {
	whole := len(large) + 20
	for name, c := range map[string]struct {
		hello         uint64
		maxFPDU, want int
	}{
		"NoHello":           {0, 0, 1448},
		"HelloWithoutFlag":  {helloOfVersion1, 0, 1448},
		"Flag":              {helloOfVersion1 | longFramesFlag, 0, whole},
		"FlagAndMaxFPDU":    {helloOfVersion1 | longFramesFlag, 5000, 4996},
		"MaxFPDUBelowMSS":   {0, 1000, 996},
		"MaxFPDUAboveMSS":   {0, 5000, 4996},
		"MaxFPDUAtTheLimit": {0, 1 << 16, whole},
	} {
		q, s := openModel(t, verbs.Options{}, negotiated{initiator: true}, nil)
		q.layout = newLayout(Config{MaxFPDU: c.maxFPDU})
		s.segments.size = 1448
		if c.hello != 0 {
			s.feed(noticeFPDU(kindHello, c.hello))
			_, err := q.Poll(nil)
			require.NoError(t, err)
		}
		longest, _ := writeLarge(t, q, s)
		require.Equal(t, c.want, longest, name)
	}
}
