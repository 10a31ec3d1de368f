package conn

import (
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A PathState says what one path of a connection is good for, as this end sees it.
type PathState string

// The states of a path. It works in the first three.
const (
	// PathActive carries what this end writes.
	PathActive PathState = "active"
	// PathStandby is connected, checked and ready to take over.
	PathStandby PathState = "standby"
	// PathRecovering has come back, and is used only for want of another until it
	// has worked for a while.
	PathRecovering PathState = "recovering"
	// PathSuspect has stopped answering, and its data has been sent again.
	PathSuspect PathState = "suspect"
	// PathDown is not connected. The dialer keeps trying.
	PathDown PathState = "down"
)

// PathInfo describes one path of a connection over several.
type PathInfo struct {
	// Path is the route. At the listener's end it is zero until it has connected.
	Path  provider.Path
	State PathState
	// Err is why the path is suspect or down, if that is known.
	Err error

	// Latency and Rate are measured from the peer's answers, or zero. Latency is a
	// round trip. Rate is that of what this end has sent, while it had more to send.
	Latency time.Duration
	Rate    qos.Rate

	// BytesSent and BytesReceived count the connection's data on this path,
	// repeats included. BytesResent is the part of BytesSent that was a repeat.
	BytesSent, BytesResent, BytesReceived int64
	// Suspicions counts the times that the path became suspect, and Rejoins the
	// times that it was connected again.
	Suspicions, Rejoins int
}

// A PathEvent is a change in the state of one path of a connection. The opening
// and closing of the connection make none.
type PathEvent struct {
	// Local and Remote are the connection's addresses, which never change.
	Local, Remote net.Addr
	// Paths[Index] has left the state Was.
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
			Path: p.Path, State: PathState(p.State), Err: p.Err, Latency: p.RoundTrip, Rate: p.Rate,
			BytesSent: p.BytesSent, BytesResent: p.BytesResent, BytesReceived: p.BytesReceived,
			Suspicions: p.Suspicions, Rejoins: p.Rejoins,
		}
	}
	return infos
}

// pathEvents returns the hook through which a connection reports its paths.
func (t *Trace) pathEvents() func(multipath.Event) {
	if t == nil || t.PathChanged == nil {
		return nil
	}
	return func(e multipath.Event) {
		t.PathChanged(PathEvent{
			Local: tcpAddr(e.Local), Remote: tcpAddr(e.Remote),
			Index: e.Index, Was: PathState(e.Was), Paths: pathInfos(e.Status), Redundant: e.Redundant,
		})
	}
}
