//go:build lab

package main

import (
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

// The longest messages: RoCE's largest MTU, and connected mode's limit.
const (
	maxDatagram  = 4096
	maxConnected = 64 * kib
)

// A socket is a PacketConn that talks to the other end of the scenario.
type socket struct {
	*conn.PacketConn
	remote *net.UDPAddr
	// changed gets a value when the socket notices that its peer has restarted.
	changed chan struct{}
}

// openSocket binds the listener's address, or the dialer's with the given port.
func (e *end) openSocket(config conn.PacketConfig, dialerPort uint16) *socket {
	local, remote := e.address, netip.AddrPortFrom(e.source, dialerPort)
	if e.dials {
		local, remote = remote, local
	}
	s := &socket{remote: net.UDPAddrFromAddrPort(remote), changed: make(chan struct{}, 1)}
	_, lc := e.settings()
	lc.Timers.Keepalive = 200 * time.Millisecond
	lc.Packet = config
	lc.Packet.OnEvent = func(event conn.PeerEvent) {
		if event.Kind == conn.PeerChanged {
			offer(s.changed, struct{}{})
		}
	}
	s.PacketConn = must(lc.ListenPacket(ctx, "roce", local.String())).(*conn.PacketConn)
	return s
}

func (s *socket) send(message []byte) { must(s.WriteTo(message, s.remote)) }

// expect also checks the sender's port, which only its advertisement can tell.
func (s *socket) expect(message []byte) {
	buf := make([]byte, maxConnected)
	n, from, err := s.ReadFrom(buf)
	check(err)
	sameBytes("the message", buf[:n], message)
	equal("the sender", from.String(), s.remote.String())
}

// pingPong has one message in flight at a time, so that none is dropped for lack of room.
func (s *socket) pingPong(first bool, mode conn.PacketMode, maxSize int) {
	for _, size := range []int{1, 0, 255, 1021, maxSize} {
		ping := pattern(fmt.Sprint("ping", size), size)
		pong := pattern(fmt.Sprint("pong", size), size)
		if first {
			s.send(ping)
			s.expect(pong)
		} else {
			s.expect(ping)
			s.send(pong)
		}
	}
	peer, known := s.Peer(s.remote)
	require(known, "the peer is not in the table")
	equal("the peer's mode", peer.Mode, mode)
	equal("the peer's longest message", peer.MaxSize, maxSize)
}

// restartListener returns only at the dialer, once the new listener has a socket.
func (e *end) restartListener() {
	e.other.meet("restarting")
	if !e.dials {
		restart()
	}
	e.other.expect("restarted")
}

// datagramPlain has the dialer find a restarted listener by probing. Only the
// dialer offers connected mode, so both must use datagrams.
func datagramPlain(e *end) {
	var config conn.PacketConfig
	if e.dials {
		config.Connect = conn.ConnectOrFail
	}
	s := e.openSocket(config, 7471)
	hello := []byte("hello again")
	if e.restarted {
		e.other.send("restarted")
		s.expect(hello)
		s.send(hello)
		return
	}
	e.other.meet("bound")
	s.pingPong(e.dials, conn.DatagramMode, maxDatagram)
	e.restartListener()

	// What is sent before the probe has found the new queue pair is lost.
	answered := background(func() { s.expect(hello) })
	waitUntil(func() bool {
		s.send(hello)
		return isClosed(answered)
	})
	<-s.changed
}

// datagramConnected sends messages on a connection, and has the dialer end it.
func datagramConnected(e *end) {
	s := e.openSocket(conn.PacketConfig{Connect: conn.ConnectOrFail}, 7471)
	e.other.meet("bound")
	s.pingPong(e.dials, conn.ConnectedMode, maxConnected)
	e.other.meet("closing")
	if !e.dials {
		waitUntil(func() bool { return s.Stats().Connections == 0 })
	}
	check(s.Close())
}

// datagramReconnect has a restarted listener replace its old connection. The dialer
// does not close its socket, because Close would wait for the old one to time out.
func datagramReconnect(e *end) {
	s := e.openSocket(conn.PacketConfig{Connect: conn.ConnectOrFail}, 7471)
	if e.restarted {
		e.other.send("restarted")
	} else {
		e.other.meet("bound")
		s.pingPong(e.dials, conn.ConnectedMode, maxConnected)
		e.restartListener()
	}
	s.pingPong(!e.dials, conn.ConnectedMode, maxConnected)
	if e.dials {
		<-s.changed
	}
}

// datagramShortage uses up the listener's one connection. Further dialers must
// understand its rejection as a shortage, and apply their policies.
func datagramShortage(e *end) {
	s := e.openSocket(conn.PacketConfig{Connect: conn.FallBackAndStay, MaxConnections: 1}, 7471)
	e.other.meet("bound")
	s.pingPong(e.dials, conn.ConnectedMode, maxConnected)

	if e.dials {
		strict := e.openSocket(conn.PacketConfig{Connect: conn.ConnectOrFail}, 7472)
		_, err := strict.WriteTo([]byte("refused"), strict.remote)
		failsWith("a write in a shortage", err, conn.ErrNoQueuePairs)
		s = e.openSocket(conn.PacketConfig{Connect: conn.FallBackAndStay}, 7473)
	} else {
		s.remote = net.UDPAddrFromAddrPort(netip.AddrPortFrom(e.source, 7473))
	}
	s.pingPong(e.dials, conn.DatagramMode, maxDatagram)
}
