package softiwarp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
)

// The functions in this file tell plain TCP clients from iWARP's. An MPA Request begins
// with a fixed key of 16 bytes. A client whose first bytes are that key is iWARP's, and
// any other is plain.

// plainRoundTrips lengthens the wait for the key, so that TCP can resend it once.
const plainRoundTrips = 3

// The reasons why a connection is plain.
var (
	errOtherBytes = errors.New("the client began with something other than an MPA Request")
	errNoKeyYet   = errors.New("the client sent no MPA Request within PlainTCPWait")
	errEndedEarly = errors.New("the client ended its stream without an MPA Request")
)

// classify reads from r up to the end of the key, or up to the first read that shows
// there to be none. It returns why the client is plain, or nil if it has sent the key.
// It fails if the connection is of no use to anyone.
func classify(r io.Reader) (whyPlain, err error) {
	b := make([]byte, mpa.KeyLen)
	for have := 0; have < len(b); {
		n, err := r.Read(b[have:])
		have += n
		switch {
		case !mpa.MayBeRequest(b[:have]):
			return errOtherBytes, nil
		case err == nil || have == len(b):
		case errors.Is(err, os.ErrDeadlineExceeded):
			return errNoKeyYet, nil
		case errors.Is(err, io.EOF):
			// The client may be waiting for an answer. Nothing shows whether it has gone.
			return errEndedEarly, nil
		default:
			return nil, err
		}
	}
	return nil, nil
}

// classify is like the function, but consumes nothing if the first bytes to arrive
// settle that the client is plain. The application then gets an untouched socket.
func (h *halfOpen) classify() (whyPlain, err error) {
	if canPeek && !h.conn.isWrapped() {
		b := make([]byte, mpa.KeyLen)
		n, err := h.peek(b)
		switch {
		case !mpa.MayBeRequest(b[:n]):
			return errOtherBytes, nil
		case isReset(err): // the system reports that only once
			return nil, err
		}
	}
	return classify(h)
}

// awaitKey waits until h shows whether it is plain. The results are those of classify.
func (l *listener) awaitKey(h *halfOpen) (whyPlain, err error) {
	if l.config.TCP.Plain == nil {
		return nil, nil
	}
	h.enter(awaitingKey, h.silentSince().Add(l.config.TCP.PlainWait+plainRoundTrips*h.roundTrip))
	return h.classify()
}

// passOn gives a plain connection to the listener's user.
func (l *listener) passOn(h *halfOpen, why error) {
	if !h.finish() {
		return
	}
	c := verbs.PlainConn{Conn: h.conn.Conn, Unread: h.received, Reason: why}
	if len(h.received) == 0 && errors.Is(why, errNoKeyYet) {
		c.Screen = func(first []byte) error { return l.refuseIfRequest(h, first) }
	}
	l.config.TCP.Plain(l.ctx, c)
}

// refuseIfRequest keeps a Request that comes late from an application which has accepted
// its connection as plain. It answers that the listener is busy, so that the dialer tries
// again. If the application has spoken first, the dialer has failed at that instead.
func (l *listener) refuseIfRequest(h *halfOpen, first []byte) error {
	if len(first) < mpa.KeyLen || !mpa.MayBeRequest(first) {
		return nil
	}
	r := &request{provider: l.provider, conn: h.conn}
	r.handshake, _ = readHandshake(bytes.NewReader(first), false) // revision 1 will do for a part of one
	_, _ = h.conn.Write(r.encodeReject([]byte(verbs.BusyData)))   // the peer may have gone
	err := fmt.Errorf("it is an RDMA dialer whose MPA Request came after PlainTCPWait (%v), and has to dial again",
		l.config.TCP.PlainWait)
	if !isPortCheck(r.handshake) {
		l.reportDropped(addrOf(h.conn.RemoteAddr()), fmt.Errorf("%w: %w", verbs.ErrPeerLost, err))
	}
	return err
}

// EndPlainWaits implements verbs.TCPListener.
func (l *listener) EndPlainWaits() {
	l.awaitBacklog()
	for _, h := range l.shortenKeyWaits() {
		<-h.classified
	}
}

// shortenKeyWaits calls shortenKeyWait on the half-open connections, and returns them.
func (l *listener) shortenKeyWaits() (all []*halfOpen) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for e := l.halfOpen.Front(); e != nil; e = e.Next() {
		h := e.Value.(*halfOpen)
		h.shortenKeyWait()
		all = append(all, h)
	}
	return all
}
