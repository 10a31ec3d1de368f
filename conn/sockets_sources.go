package conn

import (
	"errors"
	"net"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/listen"
	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/protocol/datagram"
	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint"
	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
)

// This file has the source of each kind of socket.

type streamSource struct {
	transport transport
	multipath *multipath.Conn // nil unless the connection has several paths
}

func (streamSource) kind() SocketKind { return KindStream }

func (c streamSource) info(o *origin) Info {
	info := o.info(c.transport.Info())
	if c.multipath != nil {
		status := c.multipath.Status()
		info.Paths = pathInfos(status)
		info.Redundant = status.Redundant
	}
	return info
}

func (c streamSource) describe(s *Socket, o *origin) {
	s.setSnapshot(c.transport.Snapshot())
	s.Info = c.info(o)
	s.Fallback = s.Info.fallback()
	s.Stats = Stats(c.transport.Stats())
}

func (c streamSource) traffic() traffic {
	s := c.transport.Stats()
	t := traffic{sent: s.BytesSent, received: s.BytesReceived, writeStalls: s.WriteStalls}
	if c.multipath == nil {
		return t
	}
	status := c.multipath.Status()
	t.degraded = !status.Redundant
	for _, p := range status.Paths {
		t.suspicions += int64(p.Suspicions)
		t.falseAlarms += int64(p.FalseAlarms)
	}
	return t
}

// setSnapshot fills in the state and the queues of a stream or an endpoint.
func (s *Socket) setSnapshot(now closing.Snapshot) {
	s.Unread, s.Unacked = now.Unread, now.Unacked
	s.Latency = now.RoundTrip
	switch {
	case now.Closing:
		s.State = SocketClosing
	case now.Err != nil:
		s.State = SocketFailed
		s.Err = now.Err
	case now.PeerClosed:
		s.State = SocketPeerClosed
	case now.WriteClosed:
		s.State = SocketWriteClosed
	default:
		s.State = SocketOpen
	}
}

type endpointSource struct{ engine *endpoint.Endpoint }

func (endpointSource) kind() SocketKind { return KindEndpoint }

func (e endpointSource) describe(s *Socket, o *origin) {
	s.setSnapshot(e.engine.Snapshot())
	s.Info = o.info(e.engine.Info())
	s.Fallback = s.Info.fallback()
	s.EndpointStats = EndpointStats(e.engine.Stats())
}

func (e endpointSource) traffic() traffic {
	s := e.engine.Stats()
	return traffic{sent: s.BytesSent, received: s.BytesReceived, lost: isLoss(e.engine.Err())}
}

type packetSource struct {
	table    *datagram.Table
	bindings func() []Attempt
}

func (packetSource) kind() SocketKind { return KindPacket }
func (packetSource) traffic() traffic { return traffic{} }

func (p packetSource) describe(s *Socket, _ *origin) {
	err := p.table.Err()
	s.setSnapshot(closing.Snapshot{Closing: errors.Is(err, net.ErrClosed), Err: err})
	s.Bindings = p.bindings()
	s.PacketStats = PacketStats(p.table.Counters())
}

type listenerSource struct {
	socketKind SocketKind
	listener   interface {
		Bindings() []dial.Attempt
		Snapshot() listen.Snapshot
	}
}

func (l listenerSource) kind() SocketKind { return l.socketKind }
func (listenerSource) traffic() traffic   { return traffic{} }

func (l listenerSource) describe(s *Socket, _ *origin) {
	queue := l.listener.Snapshot()
	s.Waiting, s.Backlog = queue.Waiting, queue.Backlog
	s.Bindings = publicAttempts(l.listener.Bindings())
	s.State = SocketListening
	if queue.Closed {
		s.State = SocketDraining
	}
}
