package udplink

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// A failure is the latest error about packets to one peer.
type failure struct {
	errno unix.Errno
	// reporter sent the error by ICMP. If it is not valid, this host refused to send.
	reporter netip.Addr
}

// Diagnose implements softib.DiagnosingPort.
func (p *port) Diagnose(to softib.Route, within time.Duration) error {
	// Linux goes on sending from an IPv6 address that has been removed, so only a bind tells.
	if err := p.checkAddress(); err != nil {
		return err
	}
	f, failed := p.failures.Get(to.Addr, within)
	if !failed {
		_, err := p.routeMTU(to.Addr, to.Interface)
		failed = errors.As(err, &f.errno)
	}
	switch {
	case failed:
		return p.describeFailure(to, f)
	case p.adapter.Name != "" && !p.hasReceived.Load():
		return fmt.Errorf("nothing arrives at %v, where the adapter %s probably takes UDP port %d; %s",
			p.addr, p.adapter.Name, ib.UDPPort, adapterRemedy)
	}
	return nil
}

// checkAddress returns an error if the host is known to have lost the port's address.
func (p *port) checkAddress() error {
	s, err := p.bind(0)
	if err == nil {
		_ = unix.Close(s.fd)
	}
	if errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.ENODEV) {
		return addressRemovedError{p.addr}
	}
	return nil
}

// An addressRemovedError matches EADDRNOTAVAIL.
type addressRemovedError struct{ addr netip.Addr }

func (addressRemovedError) Unwrap() error { return unix.EADDRNOTAVAIL }

func (e addressRemovedError) Error() string {
	return fmt.Sprintf("the local address %v has been removed", e.addr)
}

// describeFailure names what makes Linux give an errno for a UDP packet.
func (p *port) describeFailure(to softib.Route, f failure) error {
	if f.reporter.IsValid() {
		return p.describeICMP(to.Addr, f)
	}
	var cause string
	switch f.errno {
	case unix.EPERM:
		cause = fmt.Sprintf("this host's firewall, or a cgroup's filter, drops UDP to port %d of", ib.UDPPort)
	case unix.EACCES:
		cause = "a prohibit route, a security policy or its being a broadcast address forbids sending to"
	case unix.ENETUNREACH, unix.ENETDOWN:
		cause = fmt.Sprintf("no interface that is up has a route from %v to", p.addr)
	case unix.EHOSTUNREACH:
		cause = "this host has an unreachable route to"
	case unix.ENODEV:
		cause = "the interface has been removed that led to"
	case unix.EINVAL:
		cause = "this host has a blackhole route to"
		if p.addr.IsLoopback() {
			cause = fmt.Sprintf("the loopback address %v cannot send to", p.addr)
		} else if p.addr.Is6() && to.FlowLabel != 0 {
			cause = fmt.Sprintf("flow label %#x cannot be leased, or there is a blackhole route, to", to.FlowLabel)
		}
	default:
		cause = "this host refuses to send to"
	}
	return fmt.Errorf("%s %v (%w)", cause, to.Addr, f.errno)
}

func (p *port) describeICMP(remote netip.Addr, f failure) error {
	if f.errno == unix.EHOSTUNREACH && f.reporter == p.addr.WithZone("") {
		return fmt.Errorf("%v or its router does not answer ARP or neighbour discovery, "+
			"or this host's firewall rejects the packets (%w)", remote, f.errno)
	}
	return fmt.Errorf("%v reports by ICMP that packets to %v are refused or cannot be delivered (%w)",
		f.reporter, remote, f.errno)
}
