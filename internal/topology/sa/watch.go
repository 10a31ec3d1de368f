package sa

import (
	"context"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A trap comes before the sweep that reroutes, and nothing says when that is
// over. So the client takes the subnet to have changed again after each of these
// waits. The last outlasts OpenSM's periodic sweep, which is all that notices a
// link that keeps flapping.
var settling = []struct {
	wait time.Duration
	// refresh has the suspect listings brought up to date.
	refresh bool
}{
	{100 * time.Millisecond, false},
	{time.Second, true},
	{4 * time.Second, false},
	{12 * time.Second, true},
}

// maxRefreshes bounds the listings that are asked for again unprompted, at a time.
const maxRefreshes = 32

// Watch calls notify after each change until stop returns. notify must not block
// or call stop.
//
// A port that the client has been asked about comes out, by IP address, as
// NeighbourChanged if it is a destination and LinkChanged if it is a source.
// Every change is also followed by several PathChanged while the subnet settles.
func (c *Client) Watch(notify func(verbs.Change)) (stop func()) {
	c.notifyMu.Lock()
	defer c.notifyMu.Unlock()
	c.watchers[&notify] = struct{}{}
	return func() {
		c.notifyMu.Lock()
		defer c.notifyMu.Unlock()
		delete(c.watchers, &notify)
	}
}

func (c *Client) notify(change verbs.Change) {
	c.notifyMu.Lock()
	defer c.notifyMu.Unlock()
	for notify := range c.watchers {
		(*notify)(change)
	}
}

// Reset forgets all that the client has learned and subscribes again. It is for
// when the client's own port has been down, so that traps may have been missed.
// It does not block or call watchers.
func (c *Client) Reset() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.flush()
	clear(c.down)
	for _, l := range c.listings {
		l.learned, l.suspect = time.Time{}, true
	}
	c.rest, c.restUntil = 0, time.Time{}
	signal(c.doubted)
	signal(c.trapped)
}

// changed empties the cache and then tells the watchers.
func (c *Client) changed() {
	c.mu.Lock()
	c.flush()
	c.mu.Unlock()
	c.notify(verbs.Change{Kind: verbs.PathChanged})
}

// report acknowledges a Report and acts on its trap.
func (c *Client) report(m samad.Message) {
	reply := m
	reply.Method, reply.RMPP, reply.Data = m.Method.Response(), samad.RMPP{}, nil
	_ = c.transport.Send(reply.Marshal()) // if it is lost, the Report comes again

	n, err := samad.Decode[samad.Notice](m.Data)
	if err != nil || m.Attribute != samad.AttrNotice || !slices.Contains(traps, n.Trap) {
		return
	}
	c.mu.Lock()
	c.flush()
	switch n.Trap {
	case samad.TrapPortDown:
		put(c.down, n.GID, time.Now())
	case samad.TrapPortUp:
		delete(c.down, n.GID)
	}
	guid, met := c.switches[n.LID]
	for key, l := range c.listings {
		switch n.Trap {
		case samad.TrapLinkState:
			l.suspect = l.suspect || l.moved || met && l.crosses(guid)
		case samad.TrapRepath:
			l.suspect = true
		default:
			if key.source == n.GID || key.destination == n.GID {
				l.learned, l.suspect = time.Time{}, true
			}
		}
	}
	changes := slices.Clone(c.names[n.GID])
	c.mu.Unlock()

	for _, change := range changes {
		change.Down = n.Trap == samad.TrapPortDown
		c.notify(change)
	}
	signal(c.trapped)
}

// follow goes through the settling waits after each trap. More traps prolong
// that, but cannot put it off or make it faster than the second wait.
func (c *Client) follow() {
	for {
		select {
		case <-c.trapped:
		case <-c.ctx.Done():
			return
		}
		for step := 0; step < len(settling); step++ {
			if step = c.settle(step); c.Err() != nil {
				return
			}
			c.changed()
			if settling[step].refresh {
				c.refresh(step == len(settling)-1)
			}
		}
	}
}

// settle waits out a step, or goes back to the second if a trap comes, and
// returns the step that it took.
func (c *Client) settle(step int) int {
	timer := time.NewTimer(jitter(settling[step].wait))
	defer timer.Stop()
	for {
		select {
		case <-c.trapped:
			if step > 1 {
				step = 1
				timer.Reset(jitter(settling[step].wait))
			}
		case <-timer.C:
			return step
		case <-c.ctx.Done():
			return step
		}
	}
}

// refresh lists again the most recently used of the paths that traps may concern,
// so that Check knows of their new routes. The others cease to be evidence.
func (c *Client) refresh(settled bool) {
	type use struct {
		query Query
		at    time.Time
	}
	var uses []use
	c.mu.Lock()
	settled = settled && len(c.trapped) == 0
	for _, l := range c.listings {
		if l.suspect {
			uses = append(uses, use{l.query, l.used})
			l.suspect = !settled
		}
	}
	slices.SortFunc(uses, func(a, b use) int { return b.at.Compare(a.at) })
	for _, u := range uses[min(len(uses), maxRefreshes):] {
		c.listings[u.query.key()].learned = time.Time{}
	}
	c.mu.Unlock()

	// An SA that is silent must not hold up the next step for long.
	ctx, cancel := context.WithTimeout(c.ctx, settling[2].wait)
	defer cancel()
	for _, u := range uses[:min(len(uses), maxRefreshes)] {
		_, _ = c.Paths(ctx, provider.Path{}, u.query) // for what it remembers
	}
}
