//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The kernel gives a listener only the requests that arrive on the device to which it
// was bound. When its address moves to another device, as in a bond's failover, it hears
// nothing more. This file ends such a listener, so that its owner makes a new one.

// bindingRetryDelay is the wait before a check that could not be made is tried again.
const bindingRetryDelay = time.Second

// A binding is a resource that waits for requests to an address.
type binding interface {
	Addr() netip.AddrPort
	end(error)
}

var (
	_ binding = (*listener)(nil)
	_ binding = (*datagramQP)(nil)
)

// An unboundError is why a binding ended while its device was still there. It matches
// ErrDeviceRemoved, which is what tells the owner to bind again.
type unboundError struct{ error }

func (e unboundError) Unwrap() []error { return []error{e.error, verbs.ErrDeviceRemoved} }

// A bindingCheck is the state of the goroutine that checks a device's bindings.
type bindingCheck struct{ wanted, running bool }

// handleAddressChange is for an event that shows that an address may have moved. It
// does not block.
func (d *device) handleAddressChange() {
	host.places.Clear()
	d.checkBindingsSoon()
}

// checkBindingsSoon has the bindings checked in the background.
func (d *device) checkBindingsSoon() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.bindings.wanted = true
	if !d.bindings.running {
		d.bindings.running = true
		go d.checkBindings()
	}
}

func (d *device) checkBindings() {
	for {
		bindings := d.nextBindingsToCheck()
		if len(bindings) == 0 {
			return
		}
		host.invalidate()
		checkedAll := true
		for _, b := range bindings {
			moved, err := d.hasLost(b.Addr().Addr())
			if moved {
				b.end(unboundError{fmt.Errorf("%v is no longer on %s", b.Addr().Addr(), d.currentName())})
			}
			checkedAll = checkedAll && err == nil
		}
		if !checkedAll {
			time.AfterFunc(bindingRetryDelay, d.checkBindingsSoon)
		}
	}
}

// nextBindingsToCheck returns the bindings if a check is wanted. If it returns none, the
// goroutine that checks them must end.
func (d *device) nextBindingsToCheck() []binding {
	d.mu.Lock()
	defer d.mu.Unlock()
	var bindings []binding
	if d.bindings.wanted {
		bindings = d.bindingsLocked()
	}
	d.bindings = bindingCheck{running: len(bindings) > 0}
	return bindings
}

func (d *device) bindingsLocked() []binding {
	var bindings []binding
	for r := range d.resources {
		if b, ok := r.(binding); ok {
			bindings = append(bindings, b)
		}
	}
	return bindings
}

// hasLost reports whether addr is still the host's, but no longer the device's. Like a
// TCP socket, a binding outlasts the removal of its address.
func (d *device) hasLost(addr netip.Addr) (bool, error) {
	local, err := localAddrOf(addr)
	if errors.Is(err, verbs.ErrNoDevice) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	at, err := host.find(context.Background(), local)
	if err != nil || d.removed() { // removal has its own error
		return false, err
	}
	return !at.found || !d.has(at.port), nil
}
