package conn

import (
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/protocol/datagram"
)

// A PacketMode says how a [PacketConn]'s messages travel to one peer.
type PacketMode uint8

// The modes.
const (
	// DatagramMode sends each message as one packet, which may be lost.
	DatagramMode PacketMode = iota
	// ConnectedMode sends messages of up to 64 KiB over a reliable connection.
	ConnectedMode
)

// String returns "datagram" or "connected".
func (m PacketMode) String() string { return nameOf(m, "datagram", "connected") }

// nameOf returns the name at index v, or a placeholder if there is none.
func nameOf[T ~uint8](v T, names ...string) string {
	if int(v) < len(names) && names[v] != "" {
		return names[v]
	}
	return fmt.Sprintf("unknown(%d)", uint8(v))
}

// PeerInfo is what a [PacketConn] knows of one peer.
type PeerInfo struct {
	// Addr is the peer's address, and Mode says how messages are sent to it.
	Addr *PacketAddr
	Mode PacketMode
	// MaxSize is the size of the longest message in that mode. It is zero until the
	// peer first answers, and while Err is set.
	MaxSize int
	// QueuePair is the number of the peer's datagram queue pair, or zero if that is
	// not known.
	QueuePair uint32
	// Err, if not nil, is why writes to the peer fail.
	Err error
}

func peerInfo(s datagram.State) PeerInfo {
	info := PeerInfo{Addr: (*PacketAddr)(s.Addr), MaxSize: s.MaxSize, QueuePair: s.QPN, Err: s.Err}
	if s.Connected {
		info.Mode = ConnectedMode
	}
	return info
}

// A PeerEventKind says what happened to a peer. Later versions may add kinds.
type PeerEventKind uint8

// The kinds of event.
const (
	// PeerChanged means that the peer has restarted or moved, and that messages
	// now go to its new queue pair. Earlier messages may have been lost.
	PeerChanged PeerEventKind = iota + 1
	// PeerLost means that a peer that had answered has gone, so that writes to it
	// fail. It can also mean that a connection to the peer has failed, so that
	// messages may have been lost.
	PeerLost
	// PeerReturned follows PeerLost when the peer answers again.
	PeerReturned
	// PeerEvicted means that the peer was removed from a full table, to make room
	// for another.
	PeerEvicted
	// PeerShortage means that a connection to or from the peer could not be made,
	// for lack of queue pairs or lockable memory at either end.
	PeerShortage
	// PeerModeChanged means that the peer's Mode has changed.
	PeerModeChanged
)

// String returns a word or two, such as "mode changed".
func (k PeerEventKind) String() string {
	return nameOf(k, "", "changed", "lost", "returned", "evicted", "shortage", "mode changed")
}

// A PeerEvent is something that happened to a [PacketConn]'s peer.
type PeerEvent struct {
	Kind PeerEventKind
	// Peer is the state of the peer just after the event.
	Peer PeerInfo
	// Cause is the reason for a loss, a shortage, or the end of connected mode.
	Cause error
}

// String describes the event in one line.
func (e PeerEvent) String() string {
	line := fmt.Sprintf("%v: %v", e.Peer.Addr, e.Kind)
	if e.Kind == PeerModeChanged {
		line += " to " + e.Peer.Mode.String()
	}
	if e.Cause != nil {
		line += ": " + e.Cause.Error()
	}
	return line
}

// PacketStats are a [PacketConn]'s counters.
type PacketStats struct {
	// Peers is the number of peers in the table now. Connections is the number of
	// connections that are open, opening or closing.
	Peers, Connections int

	// Sent and Received count the messages that were written and read.
	Sent, Received int64
	// Oversized counts the messages that were too long to write, and Truncated those
	// that were too long for the buffer of a read. Filtered counts those that were
	// dropped because they did not come from the peer that was dialed.
	Oversized, Truncated, Filtered int64
	// Resolutions counts the service ID resolution (SIDR) requests sent to new peers,
	// and Probes those sent to peers that were already known.
	Resolutions, Probes int64

	// These count the events of each kind, whether or not OnEvent is set.
	Changes, Losses, Returns, Evictions, Shortages, ModeChanges int64
	// DroppedEvents counts the events that were not passed to OnEvent, because
	// 4 × MaxPeers + 1024 others were already waiting for it.
	DroppedEvents int64
}
