package conn

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/datagram"
)

// A PacketConn sends and receives unreliable datagrams. It implements
// [net.PacketConn], and [net.Conn] if it comes from [DialPacket].
//
// A datagram is addressed to a queue pair, the RDMA counterpart of a socket. Before
// the first write to a peer, a PacketConn resolves it: it asks the connection manager
// on the peer's host which queue pair serves the port. It keeps the answers in a
// table, as ARP does.
//
// If messages to a peer go unanswered, it asks again, which is called a probe. So
// within the failure timeout, messages reach a peer that has restarted or moved, and
// WriteTo fails for a peer that has gone. Only the application's messages are sent
// to the peer's queue pair.
//
// Its methods take a peer's address as a [*net.UDPAddr] or a [*PacketAddr].
type PacketConn struct {
	table   *datagram.Table
	network string
	local   net.Addr
	remote  net.Addr // nil unless it was dialed

	bindings func() []Attempt
	unbind   func() // closes the table's sockets
	cleanup  runtime.Cleanup
	record   *record
}

// A PacketAddr is the address of a [PacketConn]'s peer. It can be passed to
// [PacketConn.WriteTo].
//
// A datagram carries no source port. A PacketConn tells a peer its port when it
// resolves that peer, but any other sender is known only by its queue pair. Replies
// to such a sender go directly to that queue pair. It is never probed, so no error
// is reported if it has gone.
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

// udpAddr returns a as a *net.UDPAddr, or nil for the zero AddrPort.
func udpAddr(a netip.AddrPort) net.Addr {
	if !a.IsValid() {
		return nil
	}
	return net.UDPAddrFromAddrPort(a)
}

// peerAddr checks an address that the caller has passed, and converts it for the table.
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
// is too short, it is filled, the rest of the message is dropped, and the error is
// a [SizeError].
func (c *PacketConn) ReadFrom(b []byte) (n int, addr net.Addr, err error) {
	n, from, err := c.table.Read(b)
	runtime.KeepAlive(c)
	if from != nil {
		addr = (*PacketAddr)(from)
	}
	return n, addr, opError("read", c.network, c.local, c.remote, err)
}

// Read is like [PacketConn.ReadFrom], but does not return the sender.
func (c *PacketConn) Read(b []byte) (int, error) {
	n, _, err := c.ReadFrom(b)
	return n, err
}

// WriteTo sends b as one message. It waits while a new peer is resolved. In
// connected mode it also waits while a connection is made, and while the peer is not
// reading.
//
// A message over the peer's size limit fails with a [SizeError]. Writes to a peer
// that has gone fail with [ErrNoListener], [ErrUnreachable] or [ErrPeerLost] until
// it is back.
func (c *PacketConn) WriteTo(b []byte, addr net.Addr) (int, error) {
	to, err := c.peerAddr(addr)
	if err == nil {
		err = c.table.Write(b, &to)
		runtime.KeepAlive(c)
	}
	if err != nil {
		return 0, opError("write", c.network, c.local, addr, err)
	}
	return len(b), nil
}

// Write is like [PacketConn.WriteTo], for the peer that was dialed.
func (c *PacketConn) Write(b []byte) (int, error) {
	if c.remote == nil {
		return 0, opError("write", c.network, c.local, nil, syscall.EDESTADDRREQ)
	}
	return c.WriteTo(b, c.remote)
}

// Resolve does everything that [PacketConn.WriteTo] does except send, and returns
// what is then known of the peer. Use it to learn the mode and the size limit before
// the first message.
func (c *PacketConn) Resolve(ctx context.Context, addr net.Addr) (PeerInfo, error) {
	var state datagram.State
	to, err := c.peerAddr(addr)
	if err == nil {
		state, err = c.table.Resolve(ctx, &to)
		runtime.KeepAlive(c)
	}
	if err != nil {
		return PeerInfo{}, opError("resolve", c.network, c.local, addr, err)
	}
	return peerInfo(state), nil
}

// Peer returns what is known of a peer, without sending it anything. ok is false if
// the peer is not in the table.
func (c *PacketConn) Peer(addr net.Addr) (info PeerInfo, ok bool) {
	to, err := c.peerAddr(addr)
	if err != nil {
		return PeerInfo{}, false
	}
	state, ok := c.table.State(&to)
	if !ok {
		return PeerInfo{}, false
	}
	return peerInfo(state), true
}

// Confirm says that the application knows, by other means, that its messages
// reach a peer. Like a message from the peer, it postpones the next probe.
func (c *PacketConn) Confirm(addr net.Addr) {
	if to, err := c.peerAddr(addr); err == nil {
		c.table.Confirm(&to)
	}
}

// Forget removes a peer from the table, and closes its connection if it has one.
// The next write treats it as a new peer, even if it had fallen back to datagrams.
func (c *PacketConn) Forget(addr net.Addr) {
	if to, err := c.peerAddr(addr); err == nil {
		c.table.Forget(&to)
	}
}

// SetProbing says whether a peer may be probed once it has been resolved. Turn it
// off for a program that answers only one request, such as rdma-core's udaddy. Such
// a peer stays in the table until it is forgotten, and its restart is not detected.
func (c *PacketConn) SetProbing(addr net.Addr, on bool) error {
	to, err := c.peerAddr(addr)
	if err == nil {
		err = c.table.SetProbing(&to, on)
	}
	return opError("set", c.network, c.local, addr, err)
}

// Stats returns the PacketConn's counters.
func (c *PacketConn) Stats() PacketStats { return PacketStats(c.table.Counters()) }

// Bindings lists the providers and addresses that are served now. It also lists
// those that could not be bound, with their Err set.
func (c *PacketConn) Bindings() []Attempt { return c.bindings() }

// LocalAddr returns the address and port that are bound, a [*net.UDPAddr].
func (c *PacketConn) LocalAddr() net.Addr { return c.local }

// RemoteAddr returns the [*net.UDPAddr] that was dialed, or nil.
func (c *PacketConn) RemoteAddr() net.Addr { return c.remote }

// SetDeadline sets both the read and the write deadline.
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

// checkOpen returns the error of setting a deadline after Close, or nil.
func (c *PacketConn) checkOpen() error {
	if err := c.table.Err(); errors.Is(err, net.ErrClosed) {
		return opError("set", c.network, c.local, c.remote, err)
	}
	return nil
}

// Close frees the port. In connected mode it first waits until the messages that were
// written have reached the peers. It waits as [Conn.Close] does, and can return
// [ErrUnproven] if it interrupts another call. It does not wait for a connection whose
// loss a [PeerEvent] has reported.
//
// A second Close fails, but it too returns only once the port is free.
func (c *PacketConn) Close() error {
	c.cleanup.Stop()
	defer process.remove(c.record)
	return opError("close", c.network, c.local, c.remote, c.table.Close(c.unbind))
}
