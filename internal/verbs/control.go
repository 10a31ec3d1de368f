package verbs

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"
)

// A Control is the user's function that sees each socket before it connects or binds, as
// in net.Dialer. It may set options, and may refuse the address. A nil Control allows all.
type Control func(ctx context.Context, network, address string, raw syscall.RawConn) error

// Apply gives c a socket that has been made for the user. It has the form of net.Dialer's
// ControlContext, and its error is a *ControlError.
func (c Control) Apply(ctx context.Context, network, address string, raw syscall.RawConn) error {
	if c == nil {
		return nil
	}
	if err := c(ctx, network, address, raw); err != nil {
		return &ControlError{Err: err}
	}
	return nil
}

// errNeedsSocket rules out a provider, as if its device could not be used.
var errNeedsSocket = Unusable(fmt.Errorf("%w can take the socket options that Control sets; "+
	"if they are optional, have Control check conn.HasSocket", ErrNoDevice))

// Ask lets c refuse addr on behalf of a provider that has no socket for it. protocol is
// "tcp" or "udp". If c tries to use the socket, the provider is ruled out whatever c
// returns, because an option such as SO_BINDTODEVICE may be a restriction too.
func (c Control) Ask(ctx context.Context, protocol string, addr netip.AddrPort) error {
	if c == nil {
		return nil
	}
	family := IPv6
	if addr.Addr().Is4() {
		family = IPv4
	}
	var socket NoSocket
	err := c.Apply(ctx, protocol+string(family), addr.String(), &socket)
	if socket.used.Load() && (err == nil || errors.Is(err, errNoSocket)) {
		return errNeedsSocket
	}
	return err
}

// A ControlError is an error that a Control returned. Whatever it matches, it says nothing
// about the network or the peer.
type ControlError struct{ Err error }

func (e *ControlError) Error() string { return "Control: " + e.Err.Error() }
func (e *ControlError) Unwrap() error { return e.Err }

// IsControlError reports whether err is or wraps a *ControlError.
func IsControlError(err error) bool {
	_, ok := errors.AsType[*ControlError](err)
	return ok
}

var errNoSocket = fmt.Errorf("the connection has no socket: %w", errors.ErrUnsupported)

// A NoSocket is the syscall.RawConn that [Control.Ask] passes. All its methods fail.
type NoSocket struct{ used atomic.Bool }

// Control implements syscall.RawConn.
func (s *NoSocket) Control(func(fd uintptr)) error {
	s.used.Store(true)
	return errNoSocket
}

// Read implements syscall.RawConn.
func (s *NoSocket) Read(func(fd uintptr) bool) error { return s.Control(nil) }

// Write implements syscall.RawConn.
func (s *NoSocket) Write(func(fd uintptr) bool) error { return s.Control(nil) }
