package softiwarp

import (
	"bytes"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A modelSocket is a simulation of TCP, for tests of input and of exact times.
// The peer acknowledges at once, except during an outage.
type modelSocket struct {
	socket // nil: the model lacks the methods that only a handshake uses

	mu     sync.Mutex
	input  [][]byte // one read takes at most one of these
	ended  bool     // input ends in EOF
	output []byte
	writes []time.Time
	// records are the ends of the writes in output.
	records []int
	// segments is how the model says that it cuts them.
	segments segmenting

	// keepalive is the period of TCP's own probes, or zero.
	keepalive              time.Duration
	outageStart, outageEnd time.Time
	lastAck                time.Time
	// inFlight counts the unacknowledged bytes, and sent is when they were first sent.
	inFlight int
	sent     time.Time

	// limit is TCP's own limit, which the model only records. Its backoff has none, as
	// before Linux 6.15.
	limit time.Duration
	// pacing means that an outage is reported as a wait of TCP's own.
	pacing bool
	// strays counts segments from the peer that are neither data nor acks.
	strays  uint32
	queries int // calls of tcpInfo
	// writeErr and unackedErr, if not nil, are what those calls fail with.
	writeErr, unackedErr error
}

const minRTO = 204 * time.Millisecond

func (s *modelSocket) down(at time.Time) bool {
	return !at.Before(s.outageStart) && at.Before(s.outageEnd)
}

// catchUp runs TCP's timers up to now. Retransmissions start at Linux's minimum
// timeout and back off. Once the keepalive time is up, a probe goes out every second.
// The caller holds s.mu.
func (s *modelSocket) catchUp() {
	now := time.Now()
	if s.inFlight > 0 {
		for at, wait := s.sent, minRTO; !at.After(now); at, wait = at.Add(wait), 2*wait {
			if !s.down(at) {
				s.lastAck = at
				s.inFlight = 0
				break
			}
		}
	}
	for at := s.lastAck.Add(s.keepalive); s.keepalive > 0 && s.inFlight == 0 && !at.After(now); {
		if s.down(at) {
			at = at.Add(time.Second)
		} else {
			s.lastAck, at = at, at.Add(s.keepalive)
		}
	}
}

// cut starts an outage that lasts for d.
func (s *modelSocket) cut(d time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.catchUp()
	s.outageStart, s.outageEnd = time.Now(), time.Now().Add(d)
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
	s.input[0] = s.input[0][n:]
	if len(s.input[0]) == 0 {
		s.input = s.input[1:]
	}
	return n, nil
}

func (s *modelSocket) writeNow(bufs [][]byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.writeErr != nil {
		return 0, s.writeErr
	}
	s.catchUp()
	if s.inFlight == 0 {
		s.sent = time.Now()
	}
	b := bytes.Join(bufs, nil)
	s.output = append(s.output, b...)
	s.writes = append(s.writes, time.Now())
	s.inFlight += len(b)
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

func (s *modelSocket) tcpInfo() (tcpInfo, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.catchUp()
	s.queries++
	resending := s.inFlight > 0 && time.Since(s.sent) > minRTO && !s.pacing
	return tcpInfo{
		silence: time.Since(s.lastAck), inFlight: s.inFlight > 0, resending: resending, backingOff: resending,
		bytesAcked: uint64(len(s.output) - s.inFlight), segmentsIn: 1 + s.strays, pacing: s.pacing,
	}, nil
}

func (s *modelSocket) setLimit(d time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.limit = d
}

// receiveKeepalive counts a keepalive from the peer.
func (s *modelSocket) receiveKeepalive() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.strays++
}

func (s *modelSocket) tcpLimit() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.limit
}

func (s *modelSocket) limitBackoff(time.Duration) {}

func (s *modelSocket) unacked() (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unackedErr != nil {
		return 0, s.unackedErr
	}
	s.catchUp()
	return s.inFlight, nil
}

func (s *modelSocket) mute() {}

func (s *modelSocket) await(try func(uintptr) bool) {
	if !try(0) {
		time.Sleep(time.Millisecond)
	}
}

func (s *modelSocket) segmenting() segmenting {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.segments
}

func (s *modelSocket) hasRecords() bool  { return true }
func (s *modelSocket) stopRecords()      {}
func (s *modelSocket) wake()             {}
func (s *modelSocket) resetOnClose()     {}
func (s *modelSocket) CloseWrite() error { return nil }
func (s *modelSocket) Close() error      { return nil }

// newTimeouts returns the timeouts of a system whose TCP takes any keepalive.
func newTimeouts(o verbs.Options, useTCPInfo bool) timeouts {
	return chooseTimeouts(o, useTCPInfo, func(net.KeepAliveConfig) error { return nil })
}

// openModel opens a queue pair on a modelSocket, with timers as on Linux.
func openModel(t *testing.T, o verbs.Options, agreed negotiated, start func(*qp)) (*qp, *modelSocket) {
	t.Helper()
	s := &modelSocket{}
	return s.open(t, o, newTimeouts(o, true), agreed, start), s
}

// open opens a queue pair on s.
func (s *modelSocket) open(t *testing.T, o verbs.Options, times timeouts, agreed negotiated, start func(*qp)) *qp {
	t.Helper()
	q, err := New(Config{}).newQP(verbs.QPConfig{Options: o, RecvDepth: 8})
	require.NoError(t, err)
	l := preparedConn{socket: s, timeouts: times}
	s.lastAck, s.limit = time.Now(), times.openingLimit()
	if l.timeouts.tcpProbeInterval > 0 {
		s.keepalive = l.timeouts.keepalive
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
	return q
}

// outputFrom returns a copy of all but the first n bytes that were written.
func (s *modelSocket) outputFrom(n int) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	return bytes.Clone(s.output[n:])
}
