package datagram

import "github.com/rdmaconn/rdmaconn/internal/base/eventqueue"

// An EventKind says what happened to a peer.
type EventKind uint8

// The kinds of event. Their values are those of conn.PeerEventKind, which explains them.
const (
	Changed EventKind = iota + 1
	Lost
	Returned
	Evicted
	Shortage
	ModeChanged
)

// An Event is something that happened to a peer, with the peer's state afterwards.
type Event struct {
	Kind  EventKind
	State State
	Cause error
}

// Counters count a table's peers, messages and events. conn.PacketStats explains
// the fields.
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
	c.Sent = t.sent.Load()
	c.Received = t.received.Load()
	return c
}

// increment adds one to a field of t.counters. It takes t.mu.
func (t *Table) increment(counter *int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	*counter++
}

func (c *Counters) countEvent(kind EventKind) {
	switch kind {
	case Changed:
		c.Changes++
	case Lost:
		c.Losses++
	case Returned:
		c.Returns++
	case Evicted:
		c.Evictions++
	case Shortage:
		c.Shortages++
	case ModeChanged:
		c.ModeChanges++
	}
}

// The queue of events has room for a few for each peer, and some more.
const (
	eventsPerPeer = 4
	spareEvents   = 1024
)

// newEventQueue returns the queue for cfg.Notify, or nil if that is nil. Table.Close
// does not wait for the queue, so Notify may call Close.
func newEventQueue(cfg Config) *eventqueue.Queue[Event] {
	if cfg.Notify == nil {
		return nil
	}
	return eventqueue.New(cfg.Notify, eventsPerPeer*cfg.MaxPeers+spareEvents, eventqueue.DropNewest)
}

// emitLocked counts an event, and queues it for Config.Notify.
func (t *Table) emitLocked(kind EventKind, p *peer, cause error) {
	if t.closed {
		return
	}
	t.counters.countEvent(kind)
	if t.events == nil {
		return
	}
	dropped := t.events.Push(Event{Kind: kind, State: p.state(), Cause: cause})
	if dropped {
		t.counters.DroppedEvents++
	}
}
