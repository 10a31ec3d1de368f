package rdmacore

import (
	"context"
	"fmt"
	"sync"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// An event is a copy of what the connection manager reported.
type event struct {
	kind eventKind
	// status is a negated error number, or a reason given by the peer.
	status                         int32
	data                           []byte
	initiatorDepth, responderDepth int
	// ah, qpn and qkey come with the answer to a SIDR request.
	ah        ibvAHAttr
	qpn, qkey uint32
}

func (e event) errno() syscall.Errno { return syscall.Errno(max(-e.status, 0)) }

// A phase is what an identifier is waiting for.
type phase uint8

const (
	idle phase = iota
	resolvingAddr
	resolvingRoute
	connecting
	accepting
	querying // for the answer to a SIDR request
	open
)

// A handshake follows the events of one identifier. Whatever their order, each
// phase gets at most one answer and the identifier at most one end.
type handshake struct {
	iwarp   bool
	answers chan event
	ended   chan struct{}

	mu    sync.Mutex
	phase phase
	err   error
	onEnd func(error)
}

func newHandshake(iwarp bool) *handshake {
	return &handshake{iwarp: iwarp, answers: make(chan event, 1), ended: make(chan struct{})}
}

// expect begins a phase. It comes before the call that will be answered.
func (h *handshake) expect(p phase) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.phase = p
}

// await returns the answer to the phase. An answer stands even if the end has
// followed it, so that a connection that opened delivers what it received.
func (h *handshake) await(ctx context.Context) (event, error) {
	var err error
	select {
	case e := <-h.answers:
		return e, nil
	case <-h.ended:
		err = h.err
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	select {
	case e := <-h.answers:
		return e, nil
	default:
		return event{}, err
	}
}

// handle takes the next event. It does not block.
func (h *handshake) handle(e event) {
	h.mu.Lock()
	answered, err := judge(h.phase, h.iwarp, e)
	if answered && h.err == nil {
		if h.phase == connecting || h.phase == accepting {
			h.phase = open
		} else {
			h.phase = idle
		}
		select {
		case h.answers <- e:
		default: // an answer that was given up on is still there
		}
	}
	h.mu.Unlock()
	if err != nil {
		h.end(err)
	}
}

// end makes err the outcome, unless there is one.
func (h *handshake) end(err error) {
	h.mu.Lock()
	if h.err != nil {
		h.mu.Unlock()
		return
	}
	h.err = err
	close(h.ended)
	onEnd := h.onEnd
	h.mu.Unlock()
	if onEnd != nil {
		onEnd(err)
	}
}

// notify has f called with the outcome, at once if there is one.
func (h *handshake) notify(f func(error)) {
	h.mu.Lock()
	h.onEnd = f
	err := h.err
	h.mu.Unlock()
	if err != nil {
		f(err)
	}
}

var (
	errHungUp = fmt.Errorf("%w: it closed the connection", verbs.ErrDisconnected)
	errGaveUp = fmt.Errorf("%w: it gave up before the connection was accepted", verbs.ErrDisconnected)
)

// judge says whether e answers the phase or ends the identifier. Any other event
// is late, repeated or of no concern.
func judge(p phase, iwarp bool, e event) (answered bool, err error) {
	if e.kind == eventDeviceRemoval {
		return false, verbs.ErrDeviceRemoved
	}
	refused := e.kind == eventRejected || e.kind == eventDisconnected
	broken := e.kind == eventUnreachable || e.kind == eventConnectError
	switch p {
	case resolvingAddr:
		if e.kind == eventAddrError {
			err = resolutionError(e.errno())
		}
		return e.kind == eventAddrResolved, err
	case resolvingRoute:
		if e.kind == eventRouteError {
			err = resolutionError(e.errno())
		}
		return e.kind == eventRouteResolved, err
	case connecting:
		if refused || broken {
			err = connectError(iwarp, e)
		}
		return iwarp && e.kind == eventEstablished || !iwarp && e.kind == eventConnectResponse, err
	case querying:
		if refused || broken || e.kind == eventAddrError {
			err = queryError(e)
		}
		return e.kind == eventEstablished, err
	case accepting:
		if refused {
			err = errGaveUp
		} else if broken {
			err = fmt.Errorf("%w: it did not confirm the connection", verbs.ErrUnreachable)
		}
		return e.kind == eventEstablished, err
	case open:
		if refused {
			err = errHungUp
		} else if broken {
			err = fmt.Errorf("%w: the connection manager gave it up", verbs.ErrPeerLost)
		}
	}
	return false, err
}

// unreachable gives the text of errno, but does not wrap it: a socket's
// ETIMEDOUT would pass for temporary.
func unreachable(errno syscall.Errno) error {
	if errno == 0 {
		return verbs.ErrUnreachable
	}
	return fmt.Errorf("%w: %s", verbs.ErrUnreachable, errno.Error())
}

func resolutionError(errno syscall.Errno) error {
	switch errno {
	case syscall.ETIMEDOUT:
		return verbs.Transient(fmt.Errorf("%w: no answer in time", verbs.ErrUnreachable))
	case syscall.EAGAIN, syscall.EBUSY, syscall.ENOMEM, syscall.EINTR:
		return verbs.Transient(unreachable(errno))
	case syscall.ENODEV, syscall.EADDRNOTAVAIL:
		// A new address reaches the GID table a moment after its interface.
		return verbs.Transient(fmt.Errorf("%w: the port has no GID for the source address", verbs.ErrNoDevice))
	}
	return unreachable(errno)
}

func connectError(iwarp bool, e event) error {
	switch {
	case e.kind == eventDisconnected:
		return errHungUp
	case e.kind == eventRejected && !iwarp:
		return &verbs.RejectError{Reason: int(e.status), Data: e.data}
	case e.kind == eventRejected && e.errno() == syscall.ECONNREFUSED && len(e.data) == 0:
		return &verbs.RejectError{Reason: verbs.RejectNoListener}
	case e.kind == eventRejected:
		return &verbs.RejectError{Reason: verbs.RejectApplication, Data: e.data}
	case e.kind == eventConnectError && iwarp:
		// siw also fails a good reply if data follows it too closely.
		return verbs.Transient(fmt.Errorf("%w: the device did not accept the peer's MPA reply", verbs.ErrProtocol))
	}
	return unreachable(e.errno())
}

func queryError(e event) error {
	switch {
	case e.kind == eventAddrError:
		return fmt.Errorf("%w: the peer's Q_Key is not the one for UDP ports", verbs.ErrProtocol)
	case e.status == mad.SIDRNoListener:
		return &verbs.RejectError{Reason: verbs.RejectNoListener}
	case e.status > 0:
		return &verbs.RejectError{Reason: verbs.RejectApplication, Data: e.data}
	}
	return unreachable(e.errno())
}
