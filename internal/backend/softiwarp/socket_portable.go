package softiwarp

import (
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
)

// A portableSocket uses only net.Conn, which cannot read or write without
// waiting. A goroutine therefore reads ahead, and writeNow takes nothing, which
// leaves all output to the background writer.
type portableSocket struct {
	tcpConn
	tcpState

	arrived   chan struct{} // signaled when readAhead has set data or err
	consumed  chan struct{} // signaled when readNow has emptied data
	woken     chan struct{}
	closed    chan struct{}
	closeOnce sync.Once

	// These fields are the state of segmenting. They are here so that it does not allocate.
	measure  func(fd uintptr)
	measured segmenting

	mu      sync.Mutex
	reading bool // readAhead has been started
	data    []byte
	err     error
}

func newPortableSocket(c tcpConn) *portableSocket {
	return &portableSocket{
		tcpConn:  c,
		tcpState: tcpState{c.raw()},
		arrived:  make(chan struct{}, 1),
		consumed: make(chan struct{}, 1),
		woken:    make(chan struct{}, 1),
		closed:   make(chan struct{}),
	}
}

// readAhead reads one buffer at a time for readNow, until the socket fails or closes.
func (s *portableSocket) readAhead() {
	size := shortRead
	for {
		buf := bufpool.Get(size)
		n, err := s.Read(buf.Bytes)
		s.mu.Lock()
		s.data, s.err = buf.Bytes[:n], err
		s.mu.Unlock()
		wakeup.Send(s.arrived)
		if err != nil {
			return
		}
		select {
		case <-s.consumed:
		case <-s.closed:
			return
		}
		buf.Release()
		// Use a large buffer only while more input is likely, so that an idle
		// connection stays small.
		if n == size {
			size = batchBytes
		} else {
			size = shortRead
		}
	}
}

func (s *portableSocket) readNow(first, rest []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.reading {
		s.reading = true
		go s.readAhead()
	}
	if len(s.data) == 0 {
		return 0, s.err
	}
	n := copy(first, s.data)
	n += copy(rest, s.data[n:])
	s.data = s.data[n:]
	if len(s.data) == 0 {
		s.data = nil
		wakeup.Send(s.consumed)
	}
	return n, nil
}

func (s *portableSocket) writeNow([][]byte) (int, error) { return 0, nil }

func (s *portableSocket) writeSome(b []byte) (int, error) { return s.Write(b) }

func (s *portableSocket) hasRecords() bool { return false }

func (s *portableSocket) stopRecords() {}

func (s *portableSocket) segmenting() segmenting {
	if s.measure == nil {
		s.measure = func(fd uintptr) { s.measured = segmentingOf(fd) }
	}
	_ = s.tcpState.raw.Control(s.measure) // this fails only if the socket is closed or hidden
	return s.measured
}

func (s *portableSocket) await(try func(uintptr) bool) {
	for !try(0) {
		select {
		case <-s.arrived:
		case <-s.woken:
			return
		case <-s.closed:
			return
		}
	}
}

func (s *portableSocket) mute() {}

func (s *portableSocket) wake() { wakeup.Send(s.woken) }

func (s *portableSocket) Close() error {
	s.closeOnce.Do(func() { close(s.closed) })
	return s.tcpConn.Close()
}
