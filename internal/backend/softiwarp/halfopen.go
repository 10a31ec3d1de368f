package softiwarp

import (
	"errors"
	"net"
	"os"
	"sync"
	"time"
)

const (
	// A connection that has sent no Request can be made to give up its place, after
	// evictAfter and evictRoundTrips. That lets TCP resend a lost Request twice.
	evictAfter      = 750 * time.Millisecond
	evictRoundTrips = 10
	// lastReadWait bounds a read of input that is known to be in the socket. Only a
	// wrapper can make that wait.
	lastReadWait = time.Second
)

// longAgo is a deadline that has passed.
var longAgo = time.Unix(1, 0)

// A stage is what a half-open connection waits for.
type stage int

const (
	awaitingAddresses stage = iota // a wrapper may be reading a PROXY header
	awaitingKey                    // the first bytes will show whether the client is a plain one
	awaitingRequest
	awaitingClose // the Request has been refused
	awaitingNothing
)

// A halfOpen is a connection that a listener has accepted from TCP, and has not yet
// queued as a request or passed on as plain. One goroutine reads from it, and others
// may end that goroutine's wait.
type halfOpen struct {
	conn tcpConn
	// opened is when TCP's handshake ended, if the system says, and otherwise accepted.
	// Counting from then, a backlog full of silent peers takes one wait and not many.
	opened, accepted time.Time
	roundTrip        time.Duration
	// received holds all that has been read.
	received []byte
	// classified is closed once the connection has been passed on as plain, or never will be.
	classified chan struct{}

	mu    sync.Mutex
	stage stage
	// evicted ends every wait, and keyWaitEnded only the wait for the key.
	evicted, keyWaitEnded bool
	closed                bool
}

func newHalfOpen(c net.Conn) *halfOpen {
	h := &halfOpen{conn: newTCPConn(c), accepted: time.Now(), classified: make(chan struct{})}
	h.opened = h.accepted
	if info, err := (tcpState{h.conn.raw()}).tcpInfo(); isCounted(info, err) {
		// This end has sent no data yet.
		h.opened = h.accepted.Add(-info.sinceSent)
		h.roundTrip = info.roundTrip
	}
	if !h.conn.isWrapped() {
		h.stage = awaitingKey
	}
	return h
}

// enter begins a stage, whose reads end at deadline unless that is zero.
func (h *halfOpen) enter(s stage, deadline time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stage = s
	if s == awaitingKey && h.keyWaitEnded {
		deadline = longAgo
	}
	h.setReadDeadline(deadline)
	if h.evicted {
		h.evictLocked()
	}
}

// finish ends the last stage, after which only the caller uses the connection. It
// returns false if the connection has been closed.
func (h *halfOpen) finish() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stage = awaitingNothing
	h.setReadDeadline(time.Time{})
	return !h.closed
}

// close closes the connection, unless finish has been called.
func (h *halfOpen) close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closeLocked()
}

func (h *halfOpen) closeLocked() {
	if h.stage != awaitingNothing && !h.closed {
		h.closed = true
		h.conn.Close()
	}
}

// setReadDeadline ignores the error of a closed connection, whose reads fail anyway.
func (h *halfOpen) setReadDeadline(t time.Time) { _ = h.conn.SetReadDeadline(t) }

// evictIfOverdue evicts the connection if the peer has had time to send its Request,
// and reports whether it did.
func (h *halfOpen) evictIfOverdue(now time.Time) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	overdue := now.Sub(h.opened) >= evictAfter+evictRoundTrips*h.roundTrip
	if !overdue || h.evicted || h.stage == awaitingNothing {
		return false
	}
	if h.stage == awaitingAddresses && hasInput(h.conn.raw()) {
		return false // the wrapper has yet to read its header
	}
	h.evictLocked()
	return true
}

// evict makes the connection do with the input that has arrived.
func (h *halfOpen) evict() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.evictLocked()
}

func (h *halfOpen) evictLocked() {
	h.evicted = true
	switch h.stage {
	case awaitingAddresses, awaitingClose:
		h.closeLocked() // these stages set deadlines of their own
	case awaitingKey, awaitingRequest:
		h.setReadDeadline(longAgo)
	case awaitingNothing:
	}
}

// endKeyWait makes the connection a plain one, unless its key has arrived.
func (h *halfOpen) endKeyWait() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.keyWaitEnded = true
	if h.stage == awaitingKey {
		h.setReadDeadline(longAgo)
	}
}

// Read reads from the connection, and adds the bytes to h.received.
func (h *halfOpen) Read(b []byte) (int, error) {
	n, err := h.readArrived(func() (int, error) { return h.conn.Read(b) })
	h.received = append(h.received, b[:n]...)
	return n, err
}

// peek is like Read, but leaves the input in the socket.
func (h *halfOpen) peek(b []byte) (int, error) {
	return h.readArrived(func() (int, error) { return peek(h.conn.raw(), b) })
}

// readArrived calls read, and lets it have input that has arrived even if the deadline
// has passed. Time during which this process did not run is not the peer's silence.
func (h *halfOpen) readArrived(read func() (int, error)) (int, error) {
	n, err := read()
	if n > 0 || !errors.Is(err, os.ErrDeadlineExceeded) || !hasInput(h.conn.raw()) {
		return n, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.setReadDeadline(time.Now().Add(lastReadWait))
	defer h.setReadDeadline(longAgo)
	return read()
}
