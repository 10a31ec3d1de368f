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
	// shortKeyWait is the most that a listener which is shutting down waits for a key. A
	// dialer that has only just connected is then still not taken for a plain client.
	shortKeyWait = 100 * time.Millisecond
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
	// deadline ends the stage's reads, unless it is zero. expired means that it has done so.
	deadline time.Time
	expired  bool
	// keyDeadline, if not zero, is the latest end of the wait for the key.
	keyDeadline     time.Time
	evicted, closed bool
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
	h.stage, h.deadline, h.expired = s, deadline, false
	h.setReadDeadline(deadline)
	if s == awaitingKey && !h.keyDeadline.IsZero() {
		h.shortenLocked(h.keyDeadline)
	}
	if h.evicted {
		h.evictLocked()
	}
}

// shortenLocked makes the stage's reads end at t, unless they end sooner.
func (h *halfOpen) shortenLocked(t time.Time) {
	if !h.expired && (h.deadline.IsZero() || t.Before(h.deadline)) {
		h.deadline = t
		h.setReadDeadline(t)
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

// evictIfOverdue evicts the connection if the peer has had time to send its Request.
func (h *halfOpen) evictIfOverdue(now time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.evicted || now.Sub(h.opened) < evictAfter+evictRoundTrips*h.roundTrip {
		return
	}
	headerUnread := h.stage == awaitingAddresses && hasInput(h.conn.raw())
	if !headerUnread {
		h.evictLocked()
	}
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
		h.shortenLocked(longAgo)
	case awaitingNothing:
	}
}

// shortenKeyWait limits the wait for the key to shortKeyWait.
func (h *halfOpen) shortenKeyWait() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.keyDeadline = h.opened.Add(shortKeyWait)
	if h.stage == awaitingKey {
		h.shortenLocked(h.keyDeadline)
	}
}

// silentSince returns when the wait for the key begins. A wrapper's header comes first.
func (h *halfOpen) silentSince() time.Time {
	if !h.conn.isWrapped() {
		return h.opened
	}
	info, _ := tcpState{h.conn.raw()}.tcpInfo() // on an error, its figures are zero
	return time.Now().Add(-info.sinceData)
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
	h.expired = true // no other goroutine sets a deadline now
	h.mu.Unlock()
	h.setReadDeadline(time.Now().Add(lastReadWait))
	defer h.setReadDeadline(longAgo)
	return read()
}
