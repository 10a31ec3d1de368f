package softiwarp

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

// An outcome is all that some input makes a queue pair do.
type outcome struct {
	memory      []byte
	completions []verbs.Completion
	err         string
	// clean means that the input was used up.
	clean bool
	// dependsOnReadSize means that the connection ended because a Read was still
	// unanswered, which smaller reads would avoid.
	dependsOnReadSize bool
	substituted       bool // the input had placeholders
}

// runInput feeds input, in reads of the given size, to a queue pair that has
// receives, a Read and a region, with guard bytes between them.
func runInput(t *testing.T, input []byte, size int, useCRC bool) outcome {
	const part, guard = 20_000, 64
	q, s := openModel(t, verbs.Options{}, negotiated{useCRC: useCRC, ord: 1, ird: maxReadDepth}, nil)
	o := outcome{memory: make([]byte, 4*(part+guard)+guard)}
	piece := func(i int) []byte { return o.memory[guard+i*(part+guard):][:part] }
	r, err := q.domain.Register(piece(0), verbs.RemoteRead|verbs.RemoteWrite)
	require.NoError(t, err)
	require.NoError(t, q.PostRecv([]verbs.RecvWR{{ID: 1, Segments: segs(piece(1))}, {ID: 2, Segments: segs(piece(2)[:5], piece(2)[5:])}}))
	require.NoError(t, q.PostSend([]verbs.SendWR{{ID: 3, Op: verbs.OpRead, Flags: verbs.Signaled, Segments: segs(piece(3))}}))

	substituted := substitute(input, r)
	o.substituted = !bytes.Equal(substituted, input)
	s.input, s.ended = slices.Collect(slices.Chunk(substituted, size)), true
	for cs := make([]verbs.Completion, 4); o.err == ""; {
		n, err := q.Poll(cs)
		for _, c := range cs[:n] {
			c.Imm = 0
			o.completions = append(o.completions, c)
		}
		if e, ok := err.(*terminateError); ok { //nolint:errorlint // it is never wrapped
			o.err = e.cause.String()
			o.dependsOnReadSize = !e.remote && (e.cause == rdmap.StreamFailure || e.cause == rdmap.InvalidSTag)
		} else if err != nil {
			require.ErrorIs(t, err, verbs.ErrDisconnected)
			o.err = err.Error()
			o.clean = true
		}
	}
	for i := range 5 {
		require.Equal(t, make([]byte, guard), o.memory[i*(part+guard):][:guard], "a guard was overwritten")
	}
	slices.SortFunc(o.completions, func(a, b verbs.Completion) int { return int(a.ID) - int(b.ID) })
	return o
}

// Keys and addresses are random, so an input has placeholders for them.
const fuzzKey, fuzzAddr = 0x4b45_5921, 0x4144_4452_4553_5321

// substitute returns input with r's key for fuzzKey, and addresses near r for those near
// fuzzAddr. It leaves other fields alone, or chance would decide their meaning.
func substitute(input []byte, r *verbs.Region) []byte {
	const keyInHeader, keyInReadRequest, isTagged, near = 4, 36, 0x80, 1 << 16
	replace := func(b []byte, at int, withAddr bool) {
		if len(b) >= at+4 && binary.BigEndian.Uint32(b[at:]) == fuzzKey {
			copy(b[at:], be32(r.RemoteKey))
		}
		if withAddr && len(b) >= at+12 {
			if offset := binary.BigEndian.Uint64(b[at+4:]) - fuzzAddr; offset+near < 2*near {
				copy(b[at+4:], be64(r.Addr+offset))
			}
		}
	}
	input = slices.Clone(input)
	for rest := input; len(rest) > mpa.LengthLen; {
		frame := rest[:min(len(rest), mpa.FPDULen(mpa.ULPDULen(rest)))]
		tagged := frame[mpa.LengthLen]&isTagged != 0
		replace(frame, keyInHeader, tagged)
		if !tagged {
			replace(frame, keyInReadRequest, true)
		}
		rest = rest[len(frame):]
	}
	return input
}

// FuzzInput checks that no input harms a queue pair, and that how TCP cuts it
// up makes no difference.
func FuzzInput(f *testing.F) {
	big := large[:20_000]
	f.Add(slices.Concat(write(fuzzKey, fuzzAddr, small), send(1, small), read(1, fuzzKey, fuzzAddr, 9), send(2, small)), uint16(0), false)
	f.Add(slices.Concat(write(fuzzKey, fuzzAddr, big), send(1, big), send(2, big)), uint16(2999), false)
	f.Add(slices.Concat(tagged(taggedMore, opResponse, 1, 0, big[:9]), tagged(taggedLast, opResponse, 1, 9, big[9:]), send(1, big)), uint16(6), true)
	f.Add(slices.Concat(untagged(untaggedLast, opSendBoth, fuzzKey, 0, 1, 0, small), write(fuzzKey, fuzzAddr, small)), uint16(2), false)
	f.Add(slices.Concat(send(1, large[:200]), terminate(0x1100)), uint16(0), true)
	f.Add(slices.Concat([]byte{0}, be32(fuzzKey), small), uint16(6), false) // a placeholder across a length
	placeholder := &verbs.Region{RemoteKey: fuzzKey, Addr: fuzzAddr}
	for _, d := range badInputs {
		if input := d.input(exposed{placeholder, placeholder, placeholder, placeholder}); len(input) < 1000 {
			f.Add(input, uint16(4), false)
		}
	}
	f.Fuzz(func(t *testing.T, input []byte, size uint16, useCRC bool) {
		whole, cut := runInput(t, input, len(input)+1, useCRC), runInput(t, input, int(size)+1, useCRC)
		if whole.dependsOnReadSize || cut.dependsOnReadSize {
			return
		}
		require.Equal(t, whole.err, cut.err)
		require.Equal(t, whole.completions, cut.completions)
		// A frame that fails may be partly in place, and placeholders differ.
		if whole.clean && !whole.substituted {
			require.True(t, bytes.Equal(whole.memory, cut.memory))
		}
	})
}
