package softiwarp

import (
	"bytes"
	"encoding/binary"
	"io"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

// A modelSocket is a simulation of TCP, for tests of input and of exact times.
// The peer acknowledges at once, except during an outage.
type modelSocket struct {
	socket // what a handshake needs is left out

	mu     sync.Mutex
	input  [][]byte // one read takes at most one of these
	ended  bool     // input ends in EOF
	output []byte
	writes []time.Time
	// records are the ends of the writes in output.
	records    []int
	oddSegment int

	// keepalive is the period of TCP's own probes, or zero.
	keepalive          time.Duration
	outage, outageOver time.Time
	heard              time.Time
	// unacked bytes were first sent at sent.
	unacked int
	sent    time.Time
}

func (s *modelSocket) down(at time.Time) bool { return !at.Before(s.outage) && at.Before(s.outageOver) }

// catchUp plays TCP's timers up to now: Linux's least retransmission timeout,
// doubling, and a probe every second once the keepalive time is up.
func (s *modelSocket) catchUp() {
	now := time.Now()
	if s.unacked > 0 {
		for at, wait := s.sent, 204*time.Millisecond; !at.After(now); at, wait = at.Add(wait), 2*wait {
			if !s.down(at) {
				s.heard, s.unacked = at, 0
				break
			}
		}
	}
	for at := s.heard.Add(s.keepalive); s.keepalive > 0 && s.unacked == 0 && !at.After(now); {
		if s.down(at) {
			at = at.Add(time.Second)
		} else {
			s.heard, at = at, at.Add(s.keepalive)
		}
	}
}

func (s *modelSocket) cut(d time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.catchUp()
	s.outage, s.outageOver = time.Now(), time.Now().Add(d)
}

func (s *modelSocket) feed(b []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.input = append(s.input, b)
}

func (s *modelSocket) readNow(first, rest []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case len(s.input) > 0:
	case s.ended:
		return 0, io.EOF
	default:
		return 0, nil
	}
	n := copy(first, s.input[0])
	n += copy(rest, s.input[0][n:])
	if s.input[0] = s.input[0][n:]; len(s.input[0]) == 0 {
		s.input = s.input[1:]
	}
	return n, nil
}

func (s *modelSocket) writeNow(bufs [][]byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.catchUp(); s.unacked == 0 {
		s.sent = time.Now()
	}
	b := bytes.Join(bufs, nil)
	s.output, s.writes, s.unacked = append(s.output, b...), append(s.writes, time.Now()), s.unacked+len(b)
	s.records = append(s.records, len(s.output))
	return len(b), nil
}

// writeTimes returns how long after start each write came.
func (s *modelSocket) writeTimes(start time.Time) (times []time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, at := range s.writes {
		times = append(times, at.Sub(start))
	}
	return times
}

func (s *modelSocket) inspect() (time.Duration, bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.catchUp()
	return time.Since(s.heard), s.unacked > 0, nil
}

func (s *modelSocket) unacknowledged() (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.catchUp()
	return s.unacked, nil
}

func (s *modelSocket) await(try func(uintptr) bool) {
	if !try(0) {
		time.Sleep(time.Millisecond)
	}
}

func (s *modelSocket) keepRecords() int  { return s.oddSegment }
func (s *modelSocket) wake()             {}
func (s *modelSocket) resetOnClose()     {}
func (s *modelSocket) CloseWrite() error { return nil }
func (s *modelSocket) Close() error      { return nil }

// openModel opens a queue pair on a modelSocket, with timers as on Linux.
func openModel(t *testing.T, o verbs.Options, agreed terms, start func(*qp)) (*qp, *modelSocket) {
	t.Helper()
	q, err := New(Config{}).newQP(verbs.QPConfig{Options: o, RecvDepth: 8})
	require.NoError(t, err)
	l := link{schedule: newSchedule(o, true)}
	s := &modelSocket{heard: time.Now()}
	if l.socket = s; l.schedule.interval > 0 {
		s.keepalive = l.schedule.keepalive
	}
	require.NoError(t, q.open(l, agreed, func() {
		if start != nil {
			start(q)
		}
	}))
	t.Cleanup(func() {
		s.mu.Lock()
		s.input, s.ended = nil, true
		s.mu.Unlock()
		q.fail(verbs.ErrDisconnected)
		q.Close()
	})
	return q, s
}

// An outcome is all that some input makes a queue pair do.
type outcome struct {
	memory      []byte
	completions []verbs.Completion
	err         string
	// clean means that the input was used up. cutsMatter means that the end came
	// of a Read that was still unanswered, which smaller reads would avoid.
	clean, cutsMatter bool
	aimed             bool // the input had stand-ins
}

// digest feeds input, in reads of the given size, to a queue pair that has
// receives, a Read and a region, with guard bytes between them.
func digest(t *testing.T, input []byte, size int, useCRC bool) outcome {
	const part, guard = 20_000, 64
	q, s := openModel(t, verbs.Options{}, terms{useCRC: useCRC, ord: 1, ird: maxReadDepth}, nil)
	o := outcome{memory: make([]byte, 4*(part+guard)+guard)}
	piece := func(i int) []byte { return o.memory[guard+i*(part+guard):][:part] }
	r, err := q.domain.Register(piece(0), verbs.RemoteRead|verbs.RemoteWrite)
	require.NoError(t, err)
	require.NoError(t, q.PostRecv([]verbs.RecvWR{{ID: 1, Segments: segs(piece(1))}, {ID: 2, Segments: segs(piece(2)[:5], piece(2)[5:])}}))
	require.NoError(t, q.PostSend([]verbs.SendWR{{ID: 3, Op: verbs.OpRead, Flags: verbs.Signaled, Segments: segs(piece(3))}}))

	aimed := aim(input, r)
	o.aimed = !bytes.Equal(aimed, input)
	s.input, s.ended = slices.Collect(slices.Chunk(aimed, size)), true
	for cs := make([]verbs.Completion, 4); o.err == ""; {
		n, err := q.Poll(cs)
		for _, c := range cs[:n] {
			c.Imm = 0
			o.completions = append(o.completions, c)
		}
		if e, ok := err.(*terminateError); ok { //nolint:errorlint // it is never wrapped
			o.err = e.cause.String()
			o.cutsMatter = !e.remote && (e.cause == rdmap.StreamFailure || e.cause == rdmap.InvalidSTag)
		} else if err != nil {
			require.ErrorIs(t, err, verbs.ErrDisconnected)
			o.err, o.clean = err.Error(), true
		}
	}
	for i := range 5 {
		require.Equal(t, make([]byte, guard), o.memory[i*(part+guard):][:guard], "a guard was overwritten")
	}
	slices.SortFunc(o.completions, func(a, b verbs.Completion) int { return int(a.ID) - int(b.ID) })
	return o
}

// Keys and addresses are random, so an input has stand-ins for them.
const fuzzKey, fuzzAddr = 0x4b45_5921, 0x4144_4452_4553_5321

// aim returns input with r's key for fuzzKey, and addresses near r for those near
// fuzzAddr. It leaves other fields alone, or chance would decide their meaning.
func aim(input []byte, r *verbs.Region) []byte {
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
		if replace(frame, keyInHeader, tagged); !tagged {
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
	f.Add(slices.Concat([]byte{0}, be32(fuzzKey), small), uint16(6), false) // a stand-in across a length
	standIn := &verbs.Region{RemoteKey: fuzzKey, Addr: fuzzAddr}
	for _, d := range misdeeds {
		if input := d.input(exposed{standIn, standIn, standIn, standIn}); len(input) < 1000 {
			f.Add(input, uint16(4), false)
		}
	}
	f.Fuzz(func(t *testing.T, input []byte, size uint16, useCRC bool) {
		whole, cut := digest(t, input, len(input)+1, useCRC), digest(t, input, int(size)+1, useCRC)
		if whole.cutsMatter || cut.cutsMatter {
			return
		}
		require.Equal(t, whole.err, cut.err)
		require.Equal(t, whole.completions, cut.completions)
		// A frame that fails may be partly in place, and stand-ins differ.
		if whole.clean && !whole.aimed {
			require.True(t, bytes.Equal(whole.memory, cut.memory))
		}
	})
}
