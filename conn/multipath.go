package conn

import (
	"io"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/paced"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A PathState is the state of one path of a multipath connection, as this end sees it.
type PathState string

// The states of a path. A path in one of the first three is working.
const (
	// PathActive carries what this end writes.
	PathActive PathState = "active"
	// PathStandby is connected, checked and ready to take over.
	PathStandby PathState = "standby"
	// PathRecovering works again after a failure. Until it has worked for a while,
	// it is used only if no other path works.
	PathRecovering PathState = "recovering"
	// PathSuspect has stopped answering, and its data has been retransmitted.
	PathSuspect PathState = "suspect"
	// PathDown is not connected. The dialer keeps trying.
	PathDown PathState = "down"
)

// PathInfo describes one path of a multipath connection.
type PathInfo struct {
	// Path is the route. At the listener's end it is zero until the path has connected.
	Path  provider.Path
	State PathState
	// Err is why the path is suspect or down, if that is known.
	Err error

	// Latency and Rate are measured from the peer's acks, and are zero until then.
	// Latency is a round trip. Rate is how fast this end has sent while it had more
	// data waiting.
	Latency time.Duration
	Rate    qos.Rate

	// BytesSent and BytesReceived count the connection's data on this path,
	// including retransmissions. BytesResent is the retransmitted part of BytesSent.
	BytesSent, BytesResent, BytesReceived int64
	// Suspicions counts the times that the path became suspect, and Rejoins the
	// times that it was connected again.
	Suspicions, Rejoins int
	// FalseAlarms counts the Suspicions that ended because the path soon answered after
	// all: on a local network, within about 160 ms.
	FalseAlarms int
}

// A PathEvent is a change in the state of one path of a connection. Opening and
// closing the connection cause no events.
type PathEvent struct {
	// Local and Remote are the connection's addresses, which never change.
	Local, Remote net.Addr
	// Index is the position in Paths of the path that changed, and Was is its
	// previous state.
	Index int
	Was   PathState
	// Paths and Redundant are as in [Info], just after the change.
	Paths     []PathInfo
	Redundant bool
}

func pathInfos(status multipath.Status) []PathInfo {
	infos := make([]PathInfo, len(status.Paths))
	for i, p := range status.Paths {
		infos[i] = PathInfo{
			Path:          p.Path,
			State:         PathState(p.State),
			Err:           p.Err,
			Latency:       p.RoundTrip,
			Rate:          p.Rate,
			BytesSent:     p.BytesSent,
			BytesResent:   p.BytesResent,
			BytesReceived: p.BytesReceived,
			Suspicions:    p.Suspicions,
			Rejoins:       p.Rejoins,
			FalseAlarms:   p.FalseAlarms,
		}
	}
	return infos
}

func pathEvent(e multipath.Event) PathEvent {
	return PathEvent{
		Local:     tcpAddr(e.Local),
		Remote:    tcpAddr(e.Remote),
		Index:     e.Index,
		Was:       PathState(e.Was),
		Paths:     pathInfos(e.Status),
		Redundant: e.Redundant,
	}
}

// A multipathTransport adds the methods of a transport that multipath.Conn lacks.
type multipathTransport struct{ *multipath.Conn }

func (t multipathTransport) CopyFrom(r io.Reader) (n int64, readErr, writeErr error) {
	return paced.Copy(t, r)
}

func (t multipathTransport) CopyTo(w io.Writer) (n int64, readErr, writeErr error) {
	return paced.Copy(w, t)
}
