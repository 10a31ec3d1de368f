package datagram

// An EventKind says what happened to a peer.
type EventKind uint8

// The kinds of event. Package conn explains them.
const (
	Changed EventKind = iota + 1
	Lost
	Returned
	Evicted
	Shortage
	ModeChanged
)

// An Event is something that happened to a peer, and its state afterwards.
type Event struct {
	Kind  EventKind
	State State
	Cause error
}

// State is what is known of a peer.
type State struct {
	Addr      *Addr
	Connected bool
	MaxSize   int
	QPN       uint32
	Err       error
}

// Counters are conn.PacketStats.
type Counters struct {
	Peers, Connections int

	Sent, Received                 int64
	Oversized, Truncated, Filtered int64
	Resolutions, Probes            int64

	Changes, Losses, Returns, Evictions, Shortages, ModeChanges int64
	DroppedEvents                                               int64
}

// Counters returns the table's counters.
func (t *Table) Counters() Counters {
	t.mu.Lock()
	defer t.mu.Unlock()
	c := t.counters
	c.Sent, c.Received = t.sent.Load(), t.received.Load()
	return c
}

// count adds one to a field of t.counters, for a caller without the lock.
func (t *Table) count(counter *int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	*counter++
}

func (c *Counters) of(kind EventKind) *int64 {
	return [...]*int64{
		Changed: &c.Changes, Lost: &c.Losses, Returned: &c.Returns,
		Evicted: &c.Evictions, Shortage: &c.Shortages, ModeChanged: &c.ModeChanges,
	}[kind]
}

// The events that wait for Notify are bounded, with room for a few for each peer.
const (
	eventsPerPeer = 4
	spareEvents   = 1024
)

// emit reports an event, with the table locked.
func (t *Table) emit(kind EventKind, p *peer, cause error) {
	if t.closed {
		return
	}
	*t.counters.of(kind)++
	switch {
	case t.cfg.Notify == nil:
	case len(t.events) >= eventsPerPeer*t.cfg.MaxPeers+spareEvents:
		t.counters.DroppedEvents++
	default:
		t.events = append(t.events, Event{Kind: kind, State: p.state(), Cause: cause})
		if !t.notifying {
			t.notifying = true
			go t.notify() // Close does not wait for it, so Notify may call that too
		}
	}
}

func (t *Table) notify() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(t.events) > 0 {
		e := t.events[0]
		t.events = t.events[1:]
		t.mu.Unlock()
		t.cfg.Notify(e)
		t.mu.Lock()
	}
	t.events, t.notifying = nil, false
}
