package multipath

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A State is the state of a path.
type State string

// The states. Package conn describes them.
const (
	Active     State = "active"
	Standby    State = "standby"
	Recovering State = "recovering"
	Suspect    State = "suspect"
	Down       State = "down"
)

// Works reports whether a path in this state is answering.
func (s State) Works() bool { return s != Suspect && s != Down }

// Counters count what has happened to a path, over all its subflows.
type Counters struct {
	BytesSent, BytesResent, BytesReceived int64
	Suspicions, FalseAlarms, Rejoins      int
}

// A PathStatus describes one path.
type PathStatus struct {
	Path      provider.Path
	State     State
	Err       error
	RoundTrip time.Duration
	Rate      qos.Rate
	Counters
}

// Status describes a connection's paths.
type Status struct {
	Paths []PathStatus
	// Redundant means that at least two paths work.
	Redundant bool
}

// An Event says that the path with the given index has changed from the state
// Was. The Status is from just after the change.
type Event struct {
	Local, Remote netip.AddrPort
	Index         int
	Was           State
	Status
}

func (c *Conn) stateOf(s *slot) State {
	switch sf := s.subflow; {
	case sf == nil || c.err != nil:
		return Down
	case sf.suspect():
		return Suspect
	case c.carriesData(sf):
		return Active
	case sf.recovering():
		return Recovering
	}
	return Standby
}

func (c *Conn) statusLocked() Status {
	paths := make([]PathStatus, len(c.slots))
	working := 0
	for i := range c.slots {
		s := &c.slots[i]
		p := PathStatus{Path: s.info.Path, State: c.stateOf(s), Err: s.err, Counters: s.Counters}
		if p.State.Works() {
			working++
		} else if s.err == nil {
			p.Err = c.err
		}
		if sf := s.subflow; sf != nil {
			p.RoundTrip = sf.meter.rtt
			p.Rate = qos.Rate(sf.meter.rate() * 8)
		}
		paths[i] = p
	}
	return Status{Paths: paths, Redundant: working > 1}
}

// reportChanges queues an event for each path whose state has changed, and reports
// whether any has. Opening and closing the connection make no events.
func (c *Conn) reportChanges() (changed bool) {
	for i := range c.slots {
		s := &c.slots[i]
		was := s.reported
		s.reported = c.stateOf(s)
		if s.reported == was {
			continue
		}
		changed = true
		if c.events == nil || !c.started || c.closing.closed() || c.closing.peerClosed() {
			continue
		}
		c.events.Push(Event{
			Local:  cmp.Or(c.config.Local, c.firstInfo.Local),
			Remote: cmp.Or(c.config.Remote, c.firstInfo.Remote),
			Index:  i,
			Was:    was,
			Status: c.statusLocked(),
		})
	}
	return changed
}

// Status describes the paths as they are now.
func (c *Conn) Status() Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.statusLocked()
}

// Info describes the active path, or the first path if none works. The addresses
// and the detection time are those of the connection.
func (c *Conn) Info() verbs.Info {
	c.mu.Lock()
	defer c.mu.Unlock()
	info := c.firstInfo
	if c.active != nil {
		info = c.active.slot.info
	}
	info.Local = c.firstInfo.Local
	info.Remote = c.firstInfo.Remote
	info.DetectionTime = c.config.Timeout
	return info
}

// Stats returns the counters of the connection as a whole.
func (c *Conn) Stats() stream.Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return stream.Stats{
		BytesReceived: c.in.received,
		BytesSent:     c.out.end,
		WriteStalls:   c.out.stalls,
		Window:        int(c.in.window),
	}
}
