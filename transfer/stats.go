package transfer

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/transfer"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A RailState is the state of a [Rail].
type RailState string

// The states of a rail.
const (
	// RailUp is connected, and its path answers.
	RailUp RailState = "up"
	// RailSuspect is connected, but its path has stopped answering. It gets no new work while another is up.
	RailSuspect RailState = "suspect"
	// RailDown is not connected. It is dialed again once its path answers.
	RailDown RailState = "down"
)

// A Rail describes one path to an owner. Only the node that reads or writes has these figures, since
// an adapter tells the owner nothing about one-sided work.
type Rail struct {
	Path  provider.Path
	State RailState
	// Err is why the rail is suspect or down, or why it could not carry some pool.
	Err error
	// Latency is the shortest round trip, and Rate how fast the rail has lately been while it was
	// busy. Each is zero if it is not known.
	Latency time.Duration
	Rate    qos.Rate
	// BytesWritten and BytesRead count what has arrived over this path. BytesResent is the part of
	// them that had first been given to a rail which failed.
	BytesWritten, BytesRead, BytesResent int64
	// Dials counts the times that the rail has been connected.
	Dials int
}

func publicRail(s transfer.RailStatus) Rail {
	return Rail{
		Path:         s.Path,
		State:        RailState(s.State),
		Err:          s.Err,
		Latency:      s.Latency,
		Rate:         s.Rate,
		BytesWritten: s.BytesWritten,
		BytesRead:    s.BytesRead,
		BytesResent:  s.BytesResent,
		Dials:        s.Dials,
	}
}

// Stats describe a [Node].
type Stats struct {
	// Leases counts the leases that have not been revoked.
	Leases int
	// Peers counts the connected nodes that have used a ticket of this one.
	Peers int
	// Cutoffs counts the times that [Lease.Revoke] has closed the rails of a peer that did not stop in time.
	Cutoffs int64
	// QueuedBlocks counts the blocks of this node's unfinished transfers.
	QueuedBlocks int
	// Rails are those to each owner that has been used in the last minute.
	Rails []Rail
}

// Stats returns the node's counters and rails.
func (n *Node) Stats() Stats {
	s := n.engine.Stats()
	stats := Stats{Leases: s.Leases, Peers: s.Peers, Cutoffs: s.Cutoffs, QueuedBlocks: s.QueuedBlocks}
	for _, r := range s.Rails {
		stats.Rails = append(stats.Rails, publicRail(r))
	}
	return stats
}
