package multipath

import (
	"io"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A link is a stream, as package stream defines these methods.
type link interface {
	io.Reader
	Received() (int64, error)
	WriteSpace() int
	TryWrite(head, body []byte) int
	SetObserver(func())
	PlacesDirectly() bool
	WaitEvent(*stream.DirectRead) int
	InterruptWait()
	Abort()
	Info() verbs.Info
}

// A slot is the place of one path, which successive streams fill. Lower ones are
// preferred.
type slot struct {
	index int
	path  *path      // nil while it is down
	info  verbs.Info // of the last stream
	state State      // as last reported
	err   error      // the last thing that went wrong
	Counters

	faults    int
	lastFault time.Time
	restUntil time.Time

	// joins is the number of the last join that was made, or admitted.
	joins uint32
	// joining is the last join that the listener took in hand.
	joining *Join
	repair  repair
}

// A path is one stream. Its counts are of all the stream's bytes, headers too.
type path struct {
	link    link
	slot    *slot
	diverts bool

	// Receiving.
	arrived, consumed int64
	overdue           int64 // had arrived by the last tick
	head              [headerLen]byte
	at, left          int64 // the rest of the current frame's data
	asks              flags // what that frame asks for
	backlog           bool  // data has been left in the stream for Read

	// Sending.
	written, acked int64
	awaited        int64  // the peer owes an answer up to here
	urged          int64  // where the last urgent frame ended
	pending        []byte // the rest of a frame that did not fit
	carried        spans  // data that would have to be sent again
	owed           bool   // a frame is to go soon
	due            bool   // and at once
	probing        bool   // and to ask for an answer
	doubts         uint8

	meter     meter
	quietFrom time.Time // when the present wait for an answer began
	worked    time.Time
	suspect   suspicion
	resting   bool
}

func (p *path) gone() bool      { return p.slot.path != p }
func (p *path) waiting() bool   { return p.acked < p.awaited }
func (p *path) inFlight() int64 { return p.written - p.acked }

// paths yields the paths that there are. c may be unlocked between them.
func (c *Conn) paths(yield func(*path) bool) {
	for i := range c.slots {
		if p := c.slots[i].path; p != nil && !yield(p) {
			return
		}
	}
}

// attach puts l in s, in place of any stream there. So many bytes each way went
// on joining, of which unsent are still to go. It unlocks c meanwhile.
func (c *Conn) attach(s *slot, l link, joining int64, unsent []byte) {
	now := time.Now()
	if s.path != nil {
		c.lose(s.path, errReplaced)
	}
	p := &path{
		link: l, slot: s, diverts: l.PlacesDirectly(), pending: unsent, worked: now,
		arrived: joining, consumed: joining, written: joining, acked: joining,
	}
	if s.info.Remote.IsValid() {
		s.Rejoins++
		p.resting, s.restUntil = true, now.Add(s.rest())
	}
	s.path, s.info, s.err = p, l.Info(), nil
	if first := &c.opened; first.Path.Provider == nil {
		local, remote := first.Local, first.Remote
		*first = s.info
		first.Local, first.Remote = local, remote
	}
	if c.started {
		c.markWorking(p, now)
		c.probe(p)
	}
	c.review()
	l.SetObserver(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.serve(p)
	})
	c.serve(p)
}

// expect notes that the peer owes an answer on p up to mark.
func (c *Conn) expect(p *path, mark int64, now time.Time) {
	if !p.waiting() {
		p.quietFrom = now
	}
	if p.awaited = max(p.awaited, mark); !p.suspect.raised {
		c.tickSoon()
	}
}

// probe has the next flush ask for an answer on p, which will have come when
// p.acked reaches the mark returned.
func (c *Conn) probe(p *path) (mark int64) {
	p.due, p.probing, mark = true, true, p.written+1
	c.expect(p, mark, time.Now())
	return mark
}

// announce tells the peer this end's state on every path.
func (c *Conn) announce() {
	for p := range c.paths {
		c.probe(p)
	}
}

// start begins the exchange of frames.
func (c *Conn) start() {
	c.started, c.clock.worked = true, time.Now()
	c.announce()
	c.tickSoon() // there may be no path left to expect an answer on
}
