package softiwarp

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The second Write's address is damaged so that it equals the first's. The first
// Write's data must survive, whether or not the owner has seen its completion.
func TestDamagedAddressDoesNotOverwriteDeliveredData(t *testing.T) {
	for _, direct := range []bool{false, true} {
		for _, size := range []int{100, 3000, 1 << 20} {
			q, s := openModel(t, verbs.Options{}, negotiated{useCRC: true}, nil)
			r, err := q.domain.Alloc(2*len(large), verbs.RemoteWrite)
			require.NoError(t, err)
			require.NoError(t, q.PostRecv([]verbs.RecvWR{{}}))
			second := write(r.RemoteKey, r.Addr+uint64(len(large)), make([]byte, len(large)))
			copy(second[8:], be64(r.Addr))
			s.input = slices.Collect(slices.Chunk(slices.Concat(write(r.RemoteKey, r.Addr, large), send(1, nil), second), size))

			for delivered := 0; err == nil; {
				if direct {
					q.SetPlacement(&verbs.Placement{Key: r.RemoteKey, Addr: r.Addr + uint64(delivered), Free: len(r.Buf) - delivered})
				}
				var n int
				n, err = q.Poll(make([]verbs.Completion, 1))
				delivered += n * len(large)
			}
			require.ErrorContains(t, err, "bad CRC")
			require.True(t, bytes.Equal(large, r.Buf[:len(large)]), "direct placement %t, in reads of %d", direct, size)
		}
	}
}

// If the directly placed bytes are copied to the region after each Poll, it ends
// up as it would have without placements, whatever the Writes and the reads.
func TestDirectPlacementLosesNothing(t *testing.T) {
	want := conformance.Pattern(1, 300_000)
	placedDirectly := 0
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		upTo := func() int { return 1 + random.IntN([]int{50, 5000, 65_000}[random.IntN(3)]) }
		q, s := openModel(t, verbs.Options{}, negotiated{useCRC: seed%2 == 0}, nil)
		r, err := q.domain.Alloc(len(want), verbs.RemoteWrite)
		require.NoError(t, err)
		var frames [][]byte
		for at := 0; at < len(want); {
			n := min(upTo(), len(want)-at)
			frames = append(frames, write(r.RemoteKey, r.Addr+uint64(at), want[at:][:n]))
			at += n
		}
		if seed%5 == 0 {
			random.Shuffle(len(frames), func(i, j int) { frames[i], frames[j] = frames[j], frames[i] })
		}

		for input, fed := slices.Concat(frames...), 0; len(input) > 0 || len(s.input) > 0; {
			if n := min(upTo(), len(input)); n > 0 {
				s.feed(input[:n])
				input = input[n:]
				fed += n
			}
			at := min(max(fed-upTo()-upTo(), 0), len(want))
			d := verbs.Placement{Key: r.RemoteKey, Addr: r.Addr + uint64(at), Free: min(3*upTo(), len(want)-at)}
			d.Buf = make([]byte, random.IntN(d.Free+1))
			q.SetPlacement([]*verbs.Placement{nil, &d, &d}[random.IntN(3)])
			_, err := q.Poll(nil)
			require.NoError(t, err)
			placedDirectly += copy(r.Buf[at+d.Start:], d.Buf[d.Start:d.End])
		}
		require.True(t, bytes.Equal(want, r.Buf), "seed %d", seed)
	}
	require.Greater(t, placedDirectly, len(want))
}

// A Write that waits for its CRC gains nothing from a system call of its own.
func TestWritesThatAwaitTheirCRCAreReadTogether(t *testing.T) {
	const pages, pageSize = 256, 16 << 10
	want := conformance.Pattern(1, pages*pageSize)
	q, s := openModel(t, verbs.Options{}, negotiated{useCRC: true}, nil)
	r, err := q.domain.Alloc(len(want), verbs.RemoteWrite)
	require.NoError(t, err)
	var input []byte
	for at := 0; at < len(want); at += pageSize {
		input = append(input, write(r.RemoteKey, r.Addr+uint64(at), want[at:][:pageSize])...)
	}
	s.input = [][]byte{input}

	bounce, reads := make([]byte, bounceBufferSize), 0
	for left := len(input); left > 0; reads++ {
		q.rx.mu.Lock()
		n, err := q.readOnce(bounce)
		q.rx.mu.Unlock()
		require.NoError(t, err)
		require.Positive(t, n)
		left -= n
	}
	require.True(t, bytes.Equal(want, r.Buf))
	require.Less(t, reads, pages/4)
}
