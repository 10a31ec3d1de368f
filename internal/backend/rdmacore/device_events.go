//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"bytes"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A device has three sources of events, each with a goroutine that reads it: the
// connection manager, the verbs context, and the kernel's hotplug messages.

func (d *device) startReaders() (err error) {
	d.cmReader, err = startReaderOnDup(d.channel.FD, d.drainCMEvents, d.handleRemoval)
	if err != nil {
		return err
	}
	d.asyncReader, err = startReaderOnDup(d.ctx.AsyncFD, d.drainAsyncEvents, d.handleRemoval)
	if err != nil {
		return err
	}
	// Depending on the order in which modules were loaded, the kernel waits for
	// this process before it tells the connection manager of a removal.
	node := unix.ByteSliceToString(d.ctx.Device.Node[:])
	d.stopHotplug, err = watchHotplug(func(h hotplug) {
		if h.removed && h.name == node {
			d.handleRemoval()
		}
	})
	return err
}

// drainCMEvents passes each event of the connection manager to its identifier.
func (d *device) drainCMEvents() {
	d.cmEventsMu.Lock()
	defer d.cmEventsMu.Unlock()
	for d.readCMEvent() {
	}
}

// pollCMEvents is drainCMEvents for a goroutine that wants the answer of id. It stops at
// that answer, and does nothing if another goroutine is reading. The events that it leaves
// are not lost, because each one's arrival wakes the device's reader.
func (d *device) pollCMEvents(id *cmID) {
	if !d.cmEventsMu.TryLock() {
		return
	}
	defer d.cmEventsMu.Unlock()
	for range maxPolledEvents {
		if id.hasAnswer() || !d.readCMEvent() {
			return
		}
	}
}

// maxPolledEvents bounds the work that one dial does for other connections.
const maxPolledEvents = 4

// readCMEvent handles the next event, and reports whether there was one. It needs d.cmEventsMu.
func (d *device) readCMEvent() bool {
	var next *ffi.CMEvent
	contextsMu.RLock()
	errno := ffi.GetCMEvent(d.channel, &next)
	contextsMu.RUnlock()
	if errno == unix.EACCES {
		d.handleChangedCredentials()
	}
	if errno != 0 {
		return false
	}
	d.dispatchCMEvent(next)
	return true
}

// dispatchCMEvent needs d.cmEventsMu.
func (d *device) dispatchCMEvent(raw *ffi.CMEvent) {
	e := event{
		kind:           raw.Type,
		status:         raw.Status,
		data:           bytes.Clone(raw.PrivateData()),
		initiatorDepth: int(raw.InitiatorDepth),
		responderDepth: int(raw.ResponderDepth),
		flowControl:    raw.FlowControl != 0,
		ah:             raw.AH,
		qpn:            raw.QPN,
		qkey:           raw.QKey,
	}
	// A request comes with a new identifier, and is for its listener.
	subject, recipient := raw.ID, raw.ID
	if e.kind == ffi.EventConnectRequest {
		recipient = raw.Listener
	}

	// The look-up comes before the acknowledgement, because after that the
	// identifier could be destroyed and its address used again.
	var onRequest func(*cmID, event)
	held := false
	d.mu.Lock()
	id := d.ids[recipient]
	if id != nil {
		onRequest = id.onRequest
		if id.holdRouteEvent && e.kind == ffi.EventRouteResolved {
			held = id.heldEvent.CompareAndSwap(nil, raw)
		}
	}
	d.mu.Unlock()
	if !held {
		ffi.AckCMEvent(raw)
	}

	switch {
	case e.kind == ffi.EventDeviceRemoval:
		d.handleRemoval()
	case e.kind == ffi.EventAddrChange:
		// A bond has failed over. Connections stay on their port for as long as it works.
		if onRequest != nil {
			d.handleAddressChange()
			broadcast(verbs.Change{Kind: verbs.AddressChanged})
		}
	case e.kind != ffi.EventConnectRequest:
		if id != nil {
			id.handle(e)
		}
	case onRequest != nil:
		onRequest(d.registerID(subject), e)
	default: // the listener has just closed
		d.answerSoon(d.registerID(subject).destroy)
	}
}

// maxAnswers bounds the answers to a device's requests that are on goroutines of their own.
const maxAnswers = 1024

// answerSoon runs answer, which ends a request, on another goroutine. It can be slow,
// and the device's connections need the events meanwhile, also in order to close. If too
// many answers are waiting it runs here, and the kernel then turns new requests away.
// It needs d.cmEventsMu.
func (d *device) answerSoon(answer func()) {
	if d.answering.Load() >= maxAnswers || !d.retain() {
		answer()
		return
	}
	d.answering.Add(1)
	go func() {
		defer d.release()
		defer d.answering.Add(-1)
		answer()
	}()
}

// An asyncHandler takes the asynchronous events of its queues.
type asyncHandler interface{ handleAsyncEvent(kind uint32) }

// setAsyncHandler sends the asynchronous events of queues to h, or nowhere if h is nil.
func (d *device) setAsyncHandler(h asyncHandler, queues ...uintptr) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, queue := range queues {
		if h == nil {
			delete(d.handlers, queue)
		} else {
			d.handlers[queue] = h
		}
	}
}

func (d *device) drainAsyncEvents() {
	d.asyncEventsMu.Lock()
	defer d.asyncEventsMu.Unlock()
	var e ffi.AsyncEvent
	for ffi.GetAsyncEvent(d.ctx, &e) {
		// The look-up comes before the acknowledgement, because after that the
		// queue could be destroyed and its address used again.
		d.mu.Lock()
		h := d.handlers[e.Element]
		d.mu.Unlock()
		ffi.AckAsyncEvent(&e)
		d.dispatchAsyncEvent(e.Type, h)
	}
}

// dispatchAsyncEvent handles an event of the device or a port, and passes any
// other to h, which may be nil.
func (d *device) dispatchAsyncEvent(kind uint32, h asyncHandler) {
	var change verbs.Change
	switch kind {
	case ffi.AsyncDeviceFatal:
		d.handleRemoval()
		change = verbs.Change{Kind: verbs.DeviceChanged, Down: true}
	case ffi.AsyncPortActive, ffi.AsyncPortError:
		// Down is not set. The change names no interface, so it would apply to the
		// other ports too.
		change.Kind = verbs.LinkChanged
	case ffi.AsyncGIDChange:
		d.handleAddressChange()
		change.Kind = verbs.AddressChanged
	case ffi.AsyncLIDChange, ffi.AsyncPKeyChange, ffi.AsyncSMChange, ffi.AsyncReregister:
		change.Kind = verbs.PathChanged
	default:
		if h != nil {
			h.handleAsyncEvent(kind)
		}
		return
	}
	d.mu.Lock()
	clear(d.ports)
	d.addressGeneration.Add(1)
	d.mu.Unlock()
	broadcast(change)
}
