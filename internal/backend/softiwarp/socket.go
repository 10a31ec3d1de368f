package softiwarp

import (
	"io"
	"net"
	"sync"
	"syscall"
	"time"
)

// A socket is an open TCP connection, as a queue pair drives it. Its user keeps
// Close from overlapping readNow and writeNow.
type socket interface {
	// readNow reads what has arrived into first and then rest, which is not
	// empty. It returns (0, nil) if that is nothing.
	readNow(first, rest []byte) (int, error)
	// writeNow writes as much of bufs as it can without waiting.
	writeNow(bufs [][]byte) (int, error)
	// writeAll waits until it has written all of b.
	writeAll(b []byte) (int, error)
	// keepRecords has TCP begin a segment after each complete write, where it
	// can. It returns the size of segments if that is not a multiple of four.
	keepRecords() (oddSegment int)
	// await calls try, and again whenever more may have arrived, until it
	// returns true, wake is called or the socket is closed.
	await(try func(uintptr) bool)
	// wake ends the await in progress, or else the next.
	wake()
	// inspect returns how long ago the peer's TCP was last heard, and whether
	// it owes an acknowledgement.
	inspect() (silence time.Duration, inFlight bool, err error)
	// unacknowledged returns how many written bytes it has yet to acknowledge.
	unacknowledged() (int, error)
	// resetOnClose has Close drop undelivered output and send TCP's RST. Where it
	// fails, Close is merely more polite.
	resetOnClose()
	// CloseWrite sends TCP's FIN.
	CloseWrite() error
	// Read and SetDeadline are for the handshake, before the first readNow.
	SetDeadline(time.Time) error
	io.ReadWriteCloser
}

// A tcpState asks the system about a TCP connection, as far as that will tell.
type tcpState struct{ raw syscall.RawConn }

// A portableSocket needs nothing but net.TCPConn, which cannot read or write
// without waiting. A goroutine reads ahead, and all output goes through Write.
type portableSocket struct {
	*net.TCPConn
	tcpState

	arrived, woken, consumed, closed chan struct{}
	closeOnce                        sync.Once

	mu      sync.Mutex
	reading bool
	data    []byte
	err     error
}

func newPortableSocket(c *net.TCPConn, raw syscall.RawConn) *portableSocket {
	return &portableSocket{
		TCPConn: c, tcpState: tcpState{raw}, closed: make(chan struct{}),
		arrived: make(chan struct{}, 1), woken: make(chan struct{}, 1), consumed: make(chan struct{}, 1),
	}
}

// signal fills a channel with room for one.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (s *portableSocket) readAhead() {
	for size := lookahead; ; {
		k := borrow(size)
		n, err := s.Read(k.b)
		s.mu.Lock()
		s.data, s.err = k.b[:n], err
		s.mu.Unlock()
		signal(s.arrived)
		if err != nil {
			return
		}
		select {
		case <-s.consumed:
		case <-s.closed:
			return
		}
		k.release()
		// Wait with a large buffer only while more is likely to be there.
		if n == size {
			size = batchBytes
		} else {
			size = lookahead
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
	if s.data = s.data[n:]; len(s.data) == 0 {
		s.data = nil
		signal(s.consumed)
	}
	return n, nil
}

func (s *portableSocket) writeNow([][]byte) (int, error) { return 0, nil }

func (s *portableSocket) writeAll(b []byte) (int, error) { return s.Write(b) }

func (s *portableSocket) keepRecords() int { return s.oddSegment() }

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

func (s *portableSocket) wake() { signal(s.woken) }

func (s *portableSocket) resetOnClose() { _ = s.SetLinger(0) }

func (s *portableSocket) Close() error {
	s.closeOnce.Do(func() { close(s.closed) })
	return s.TCPConn.Close()
}
