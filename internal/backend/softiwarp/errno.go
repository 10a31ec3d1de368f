package softiwarp

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// The functions in this file translate the system's errors. Where one number has several
// causes, they find out which it is, or name them all.

// listenError translates a failure to listen on addr.
func listenError(addr netip.AddrPort, err error) error {
	switch {
	case verbs.IsControlError(err):
		return stripOp(err)
	case errors.Is(err, errAddrInUse) && addr.Port() == 0:
		return verbs.NoFreePort(syscall.EADDRINUSE)
	case errors.Is(err, errAddrInUse):
		return fmt.Errorf("%w: iWARP needs TCP port %d, which another listener or a connection holds",
			syscall.EADDRINUSE, addr.Port())
	case errors.Is(err, errAddrNotAvailable):
		return verbs.NoAddress("%s (%w)", describeMissing(addr.Addr()), syscall.EADDRNOTAVAIL)
	case errors.Is(err, errAccess) && isFromSyscall(err, "bind") && runtime.GOOS == "linux":
		return fmt.Errorf("%w: TCP port %d needs CAP_NET_BIND_SERVICE, or a security policy forbids it",
			errAccess, addr.Port())
	}
	return verbs.ExplainShortage(stripOp(err))
}

// describeMissing says why addr cannot be bound.
func describeMissing(addr netip.Addr) string {
	if addr.Is6() {
		return fmt.Sprintf("this host has no address %v, or is still checking it for duplicates", addr)
	}
	return fmt.Sprintf("this host has no address %v", addr)
}

// dialError translates a failure to open the TCP connection. err may be nil.
func dialError(path provider.Path, err error) error {
	local, remote := path.Local, path.Remote
	binding, connecting := isFromSyscall(err, "bind"), isFromSyscall(err, "connect")
	switch {
	case err == nil:
		return nil
	case verbs.IsControlError(err):
		return stripOp(err)
	case errors.Is(err, errRefused):
		return &verbs.RejectError{Reason: verbs.RejectNoListener}
	case isReset(err):
		return replyError(err)
	case binding && errors.Is(err, errAddrNotAvailable):
		return fmt.Errorf("%w: %s", verbs.ErrStalePath, describeMissing(local))
	case binding && errors.Is(err, errAddrInUse):
		return verbs.NoFreePort(syscall.EADDRINUSE)
	case errors.Is(err, errAddrNotAvailable) && runtime.GOOS == "linux":
		// Linux's connect gives this for a port, and for a source address that it has to choose.
		if remote.Addr().Is6() && !local.IsValid() {
			return fmt.Errorf("this host has no IPv6 address to send from, or %w", verbs.NoFreePort(errAddrNotAvailable))
		}
		return verbs.NoFreePort(errAddrNotAvailable)
	case errors.Is(err, errNetUnreachable):
		return unreachableError("no route to "+remote.Addr().String(), err)
	case connecting && errors.Is(err, os.ErrPermission):
		return unreachableError("a firewall, a prohibit route or a security policy forbids the connection", err)
	case connecting && errors.Is(err, syscall.EINVAL):
		return unreachableError("the route is a blackhole, or does not suit the source address or the zone", err)
	case errors.Is(err, errHostUnreachable):
		return unreachableError("the host is not on its link, or a route or a firewall rejects it", err)
	case errors.Is(err, errNetDown), errors.Is(err, errHostDown), errors.Is(err, errTimedOut):
		return fmt.Errorf("%w: %s", verbs.ErrUnreachable, stripOp(err).Error())
	case connecting && errors.Is(err, syscall.ENOPROTOOPT):
		return unreachableError("ICMP says that the host does not take TCP", err)
	}
	return verbs.ExplainShortage(stripOp(err))
}

// unreachableError keeps only the text of err, since its number means something else to callers.
func unreachableError(why string, err error) error {
	return fmt.Errorf("%w: %s (%s)", verbs.ErrUnreachable, why, stripOp(err).Error())
}

// socketError translates the failure of an open TCP connection. It keeps only the
// text of err, so that callers cannot mistake it for io.EOF or for a timeout.
func socketError(err error) error {
	switch {
	case errors.Is(err, io.EOF):
		return fmt.Errorf("%w: it closed the TCP connection", verbs.ErrDisconnected)
	case errors.Is(err, errAborted) && isReset(err):
		return fmt.Errorf("%w: it reset the TCP connection, or TCP gave up resending", verbs.ErrDisconnected)
	case errors.Is(err, errAborted):
		return fmt.Errorf("%w: this host aborted the TCP connection, as ss --kill does", verbs.ErrPeerLost)
	case isReset(err):
		return fmt.Errorf("%w: it reset the TCP connection", verbs.ErrDisconnected)
	}
	return fmt.Errorf("%w: TCP gave up: %s", verbs.ErrPeerLost, stripOp(err).Error())
}

// explainSilence replaces the loss of a peer with its cause, if that is the removal of the
// connection's local address. TCP itself only stops sending then.
func explainSilence(err error, local netip.Addr) error {
	if errors.Is(err, verbs.ErrPeerLost) && isMissingAddr(local) {
		return fmt.Errorf("%w: this host no longer has the connection's address %v", verbs.ErrPeerLost, local)
	}
	return err
}

// isMissingAddr reports whether the system refuses to bind addr because it is not this host's.
func isMissingAddr(addr netip.Addr) bool {
	if !addr.IsValid() {
		return false
	}
	c, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 0)))
	if err == nil {
		c.Close()
	}
	return errors.Is(err, errAddrNotAvailable)
}

func isFromSyscall(err error, name string) bool {
	e, ok := errors.AsType[*os.SyscallError](err)
	return ok && e.Syscall == name
}

// stripOp returns err without its operation and addresses, which callers add.
func stripOp(err error) error {
	if e, ok := errors.AsType[*verbs.ControlError](err); ok {
		return e
	}
	if e, ok := errors.AsType[*os.SyscallError](err); ok {
		return e.Err
	}
	if e, ok := errors.AsType[*net.OpError](err); ok {
		return e.Err
	}
	if e, ok := errors.AsType[*os.PathError](err); ok {
		return e.Err
	}
	return err
}
