package conn

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/datagram"
)

// A PacketConn sends and receives unreliable datagrams. It implements
// [net.PacketConn], and [net.Conn] if it comes from [DialPacket].
//
// It keeps a table of its peers, as ARP does. When what it sends goes unanswered
// it asks the peer's connection manager again, so that within the failure timeout
// a peer that has restarted or moved is reached again, and one that has vanished
// makes WriteTo fail. It sends nothing of its own to the peer's queue pair.
//
// Its methods take a peer's address as a [*net.UDPAddr] or a [*PacketAddr].
type PacketConn struct {
	table   *datagram.Table
	network string
	local   net.Addr
	remote  net.Addr // nil unless it was dialed

	bindings func() []Attempt
	unbind   func()
}

// A PacketAddr is the address of a [PacketConn]'s peer. It can be written to.
//
// A datagram carries no source port. A PacketConn tells its own when it resolves
// a peer, but any other sender is known only by its queue pair. Replies to such
// an address go straight there, and nothing notices if they go astray.
type PacketAddr datagram.Addr

// Network returns the network that the PacketConn was opened on.
func (a *PacketAddr) Network() string { return (*datagram.Addr)(a).Network() }

// String returns the IP address and port. For a sender whose port is unknown it
// has the form "10.0.0.5/qp17", or "lid4/qp17" on InfiniBand.
func (a *PacketAddr) String() string {
	if a == nil {
		return "<nil>"
	}
	return (*datagram.Addr)(a).String()
}

// AddrPort returns the IP address and port. If the port is unknown it is 0, and
// on InfiniBand the IP address is then the zero Addr.
func (a *PacketAddr) AddrPort() netip.AddrPort { return (*datagram.Addr)(a).AddrPort() }

// udpAddr returns a as callers expect it, and nil for the zero AddrPort.
func udpAddr(a netip.AddrPort) net.Addr {
	if !a.IsValid() {
		return nil
	}
	return net.UDPAddrFromAddrPort(a)
}

// peerAddr converts an address of the caller's.
func (c *PacketConn) peerAddr(addr net.Addr) (to datagram.Addr, err error) {
	switch a := addr.(type) {
	case *PacketAddr:
		if a != nil {
			to = datagram.Addr(*a)
		}
	case *net.UDPAddr:
		to = datagram.At(a.AddrPort())
	default:
		return to, fmt.Errorf("%w: the address is a %T, not a *net.UDPAddr or a *conn.PacketAddr", syscall.EINVAL, addr)
	}
	if !c.table.Admits(to.AddrPort()) {
		return to, fmt.Errorf("%w: it was dialed to %v", net.ErrWriteToConnected, c.remote)
	}
	return to, nil
}

// ReadFrom waits for a message, and returns its sender as a [*PacketAddr]. If b
// is too short it is filled, the rest is dropped, and the error is a [SizeError].
func (c *PacketConn) ReadFrom(b []byte) (n int, addr net.Addr, err error) {
	n, from, err := c.table.Read(b)
	if from != nil {
		addr = (*PacketAddr)(from)
	}
	return n, addr, opError("read", c.network, c.local, c.remote, err)
}

// Read is ReadFrom without the address.
func (c *PacketConn) Read(b []byte) (int, error) {
	n, _, err := c.ReadFrom(b)
	return n, err
}

// WriteTo sends b as one message. It waits while a new peer is resolved, and in
// connected mode while a connection is made or the peer is not reading.
//
// A message over the peer's limit fails with a [SizeError]. A peer that has gone
// gives [ErrNoListener], [ErrUnreachable] or [ErrPeerLost] until it is back.
func (c *PacketConn) WriteTo(b []byte, addr net.Addr) (int, error) {
	to, err := c.peerAddr(addr)
	if err == nil {
		err = c.table.Write(b, &to)
	}
	if err != nil {
		return 0, opError("write", c.network, c.local, addr, err)
	}
	return len(b), nil
}

// Write is WriteTo for the peer that was dialed.
func (c *PacketConn) Write(b []byte) (int, error) {
	if c.remote == nil {
		return 0, opError("write", c.network, c.local, nil, syscall.EDESTADDRREQ)
	}
	return c.WriteTo(b, c.remote)
}

// Resolve does what a WriteTo would, short of sending, and returns the result.
// It tells the mode and the size limit before the first message.
func (c *PacketConn) Resolve(ctx context.Context, addr net.Addr) (PeerInfo, error) {
	var state datagram.State
	to, err := c.peerAddr(addr)
	if err == nil {
		state, err = c.table.Resolve(ctx, &to)
	}
	if err != nil {
		return PeerInfo{}, opError("resolve", c.network, c.local, addr, err)
	}
	return peerInfo(state), nil
}

// Peer returns what the table holds for a peer now, if it holds anything.
func (c *PacketConn) Peer(addr net.Addr) (info PeerInfo, ok bool) {
	if to, err := c.peerAddr(addr); err == nil {
		if state, ok := c.table.State(&to); ok {
			return peerInfo(state), true
		}
	}
	return PeerInfo{}, false
}

// Confirm says that the application knows, by other means, that its messages
// reach a peer. Like a message from the peer, it puts off the next probe.
func (c *PacketConn) Confirm(addr net.Addr) {
	if to, err := c.peerAddr(addr); err == nil {
		c.table.Confirm(&to)
	}
}

// Forget removes a peer from the table, and closes its connection if it has one.
// The next write starts afresh, also after a fall back.
func (c *PacketConn) Forget(addr net.Addr) {
	if to, err := c.peerAddr(addr); err == nil {
		c.table.Forget(&to)
	}
}

// SetProbing says whether a peer may be asked again once it has answered. Turn it
// off for a program that answers only once, such as udaddy. Such a peer stays in
// the table until it is forgotten, and its restart goes unnoticed.
func (c *PacketConn) SetProbing(addr net.Addr, on bool) error {
	to, err := c.peerAddr(addr)
	if err == nil {
		err = c.table.SetProbing(&to, on)
	}
	return opError("set", c.network, c.local, addr, err)
}

// Stats returns the counters.
func (c *PacketConn) Stats() PacketStats { return PacketStats(c.table.Counters()) }

// Bindings lists the providers and addresses that are served now, and, with their
// Err set, those that cannot be.
func (c *PacketConn) Bindings() []Attempt { return c.bindings() }

// LocalAddr returns the address and port that are bound, a [*net.UDPAddr].
func (c *PacketConn) LocalAddr() net.Addr { return c.local }

// RemoteAddr returns the [*net.UDPAddr] that was dialed, or nil.
func (c *PacketConn) RemoteAddr() net.Addr { return c.remote }

// SetDeadline sets both deadlines.
func (c *PacketConn) SetDeadline(t time.Time) error {
	c.table.SetReadDeadline(t)
	return c.SetWriteDeadline(t)
}

// SetReadDeadline makes reads fail with a timeout from t on, or never if t is zero.
func (c *PacketConn) SetReadDeadline(t time.Time) error {
	c.table.SetReadDeadline(t)
	return c.checkOpen()
}

// SetWriteDeadline makes writes fail with a timeout from t on, or never if t is
// zero. A message whose write times out is not sent, even in part.
func (c *PacketConn) SetWriteDeadline(t time.Time) error {
	c.table.SetWriteDeadline(t)
	return c.checkOpen()
}

func (c *PacketConn) checkOpen() error {
	if err := c.table.Err(); errors.Is(err, net.ErrClosed) {
		return opError("set", c.network, c.local, c.remote, err)
	}
	return nil
}

// Close frees the port. In connected mode it first waits, for at most the failure
// timeout, until what was written has reached the peers.
//
// A second Close fails, but it too returns only once the port is free.
func (c *PacketConn) Close() error {
	return opError("close", c.network, c.local, c.remote, c.table.Close(c.unbind))
}
