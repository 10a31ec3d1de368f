package multipath

import (
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A State is what a path is good for.
type State string

// The states. Package conn describes them.
const (
	Active     State = "active"
	Standby    State = "standby"
	Recovering State = "recovering"
	Suspect    State = "suspect"
	Down       State = "down"
)

func (s State) works() bool { return s != Suspect && s != Down }

// Counters count what has happened to a path, over all its streams.
type Counters struct {
	BytesSent, BytesResent, BytesReceived int64
	Suspicions, Rejoins                   int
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
	// Redundant means that at least two work.
	Redundant bool
}

// An Event says that the path with the given index has left a state.
type Event struct {
	Local, Remote netip.AddrPort
	Index         int
	Was           State
	Status
}

// An eventQueue hands events to the hook in order, with nothing locked.
type eventQueue struct {
	waiting    []Event
	delivering bool
}

func (c *Conn) stateOf(s *slot) State {
	switch p := s.path; {
	case p == nil || c.err != nil:
		return Down
	case p.suspect.raised:
		return Suspect
	case c.carries(p):
		return Active
	case p.resting:
		return Recovering
	}
	return Standby
}

func (c *Conn) status() Status {
	all, working := make([]PathStatus, len(c.slots)), 0
	for i := range c.slots {
		s := &c.slots[i]
		all[i] = PathStatus{Path: s.info.Path, State: c.stateOf(s), Err: s.err, Counters: s.Counters}
		if all[i].State.works() {
			working++
		} else if s.err == nil {
			all[i].Err = c.err
		}
		if p := s.path; p != nil {
			all[i].RoundTrip, all[i].Rate = p.meter.rtt, qos.Rate(p.meter.rate()*8)
		}
	}
	return Status{Paths: all, Redundant: working > 1}
}

// report makes an event of each change of state, and says whether there was any.
// Opening and closing the connection are not events.
func (c *Conn) report() (changed bool) {
	for i := range c.slots {
		s := &c.slots[i]
		was := s.state
		if s.state = c.stateOf(s); s.state == was {
			continue
		}
		changed = true
		if !c.started || c.closed || c.peerClosed || c.config.Notify == nil {
			continue
		}
		q := &c.events
		e := Event{Local: c.opened.Local, Remote: c.opened.Remote, Index: i, Was: was, Status: c.status()}
		q.waiting = append(q.waiting[max(len(q.waiting)+1-maxEvents, 0):], e)
		if !q.delivering {
			q.delivering = true
			go c.deliverEvents()
		}
	}
	return changed
}

func (c *Conn) deliverEvents() {
	c.mu.Lock()
	defer c.mu.Unlock()
	q := &c.events
	for len(q.waiting) > 0 {
		e := q.waiting[0]
		q.waiting = q.waiting[1:]
		c.mu.Unlock()
		c.config.Notify(e)
		c.mu.Lock()
	}
	*q = eventQueue{}
}

// Status describes the paths as they are now.
func (c *Conn) Status() Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.status()
}

// Info describes the active path, or the first if none works, with the addresses
// and the detection time of the connection.
func (c *Conn) Info() verbs.Info {
	c.mu.Lock()
	defer c.mu.Unlock()
	info := c.opened
	if c.active != nil {
		info = c.active.slot.info
	}
	info.Local, info.Remote, info.DetectionTime = c.opened.Local, c.opened.Remote, c.config.Timeout
	return info
}

// Stats returns the counters of the connection as a whole.
func (c *Conn) Stats() stream.Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return stream.Stats{BytesReceived: c.in.received, BytesSent: c.out.end, WriteStalls: c.out.stalls, Window: int(c.in.window)}
}
