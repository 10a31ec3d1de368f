package rdmacore

import (
	"context"
	"fmt"
	"sync"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// An event is a copy of what the connection manager reported.
type event struct {
	kind ffi.EventType
	// status is a negated error number, or a reason given by the peer.
	status                         int32
	data                           []byte
	initiatorDepth, responderDepth int
	// flowControl is the dialer's end-to-end flow control flag, in a request.
	flowControl bool
	// ah, qpn and qkey come with the answer to a SIDR request.
	ah        ffi.AHAttr
	qpn, qkey uint32
}

func (e event) errno() syscall.Errno { return syscall.Errno(max(-e.status, 0)) }

// A phase is what an identifier is waiting for.
type phase uint8

const (
	idle phase = iota
	resolvingAddr
	resolvingRoute // on RoCE or iWARP
	queryingSubnet // for a route on InfiniBand
	connecting
	accepting
	querying // for the answer to a SIDR request
	established
)

// A handshake follows the events of one identifier. Whatever their order, each
// phase gets at most one answer, and the identifier ends at most once.
type handshake struct {
	iwarp   bool
	quirks  cmQuirks
	answers chan event
	ended   chan struct{}

	mu    sync.Mutex
	phase phase
	err   error // set before ended is closed
	onEnd func(error)
}

func newHandshake(iwarp bool, q cmQuirks) *handshake {
	return &handshake{iwarp: iwarp, quirks: q, answers: make(chan event, 1), ended: make(chan struct{})}
}

// expect begins a phase. It must come before the call that the event will answer.
func (h *handshake) expect(p phase) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.phase = p
}

// await returns the answer to the phase. It does so even if the identifier has
// ended since, so that a connection that opened can deliver what it received.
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

// hasAnswer reports whether await would return an answer at once.
func (h *handshake) hasAnswer() bool { return len(h.answers) > 0 }

// handle takes the next event. It does not block.
func (h *handshake) handle(e event) {
	h.mu.Lock()
	answered, err := h.classifyLocked(e)
	if answered && h.err == nil {
		if h.phase == connecting || h.phase == accepting {
			h.phase = established
		} else {
			h.phase = idle
		}
		select {
		case h.answers <- e:
		default: // the channel still holds an answer whose waiter gave up
		}
	}
	h.mu.Unlock()
	if err != nil {
		h.end(err)
	}
}

// end ends the identifier with err, unless it has already ended.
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

// notifyOnEnd has f called when the identifier ends, or at once if it has. h.mu is
// not held during the call.
func (h *handshake) notifyOnEnd(f func(error)) {
	h.mu.Lock()
	h.onEnd = f
	err := h.err
	h.mu.Unlock()
	if err != nil {
		f(err)
	}
}

var (
	errPeerClosed = fmt.Errorf("%w: it closed the connection", verbs.ErrDisconnected)
	errPeerGaveUp = fmt.Errorf("%w: it gave up before the connection was accepted", verbs.ErrDisconnected)
)

// classifyLocked says whether e answers the phase, or ends the identifier with an
// error. Any other event is late, repeated or irrelevant.
func (h *handshake) classifyLocked(e event) (answered bool, err error) {
	if e.kind == ffi.EventDeviceRemoval {
		return false, verbs.ErrDeviceRemoved
	}
	refused := e.kind == ffi.EventRejected || e.kind == ffi.EventDisconnected
	broken := e.kind == ffi.EventUnreachable || e.kind == ffi.EventConnectError
	switch h.phase {
	case resolvingAddr:
		if e.kind == ffi.EventAddrError {
			err = resolutionError(e.errno())
		}
		return e.kind == ffi.EventAddrResolved, err
	case resolvingRoute, queryingSubnet:
		if e.kind == ffi.EventRouteError {
			err = routeError(e.errno(), h.phase == queryingSubnet)
		}
		return e.kind == ffi.EventRouteResolved, err
	case connecting:
		if h.iwarp {
			if refused || broken {
				err = iwarpConnectError(h.quirks, e)
			}
			return e.kind == ffi.EventEstablished, err
		}
		if refused || broken {
			err = connectError(e)
		}
		return e.kind == ffi.EventConnectResponse, err
	case querying:
		if refused || broken || e.kind == ffi.EventAddrError {
			err = queryError(e)
		}
		return e.kind == ffi.EventEstablished, err
	case accepting:
		if e.kind == ffi.EventEstablished && e.status != 0 { // qedr_iw_passive_complete reports a failure so
			return false, fmt.Errorf("%w: the handshake failed: %s", verbs.ErrDisconnected, e.errno().Error())
		}
		if refused {
			err = errPeerGaveUp
		} else if broken {
			err = fmt.Errorf("%w: it did not confirm the connection", verbs.ErrUnreachable)
		}
		return e.kind == ffi.EventEstablished, err
	case established:
		if refused {
			err = errPeerClosed
		} else if broken {
			err = fmt.Errorf("%w: the connection manager gave it up", verbs.ErrPeerLost)
		}
	}
	return false, err
}
