package sa

import (
	"context"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
)

// settleSteps are the waits that follow a trap. A trap comes before the sweep that
// reroutes, and nothing says when that sweep is over. So the client assumes that the
// subnet has changed again after each wait. The last wait outlasts OpenSM's periodic
// sweep, because only that notices a link that keeps flapping.
var settleSteps = []struct {
	wait time.Duration
	// refresh means that the suspect listings are listed again after the wait.
	refresh bool
}{
	{100 * time.Millisecond, false},
	{time.Second, true},
	{4 * time.Second, false},
	{12 * time.Second, true},
}

// maxRefreshes bounds the listings that one call of refreshListings lists again.
const maxRefreshes = 32

// Watch calls notify after each change until stop returns. notify must not block
// or call stop.
//
// A change to a port that the client has been asked about is reported by IP address:
// as NeighbourChanged for a destination, and as LinkChanged for a source.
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
	clear(c.downSince)
	for _, l := range c.listings {
		l.invalidate()
	}
	clear(c.breakers)
	wakeup.Send(c.resubscribe)
	wakeup.Send(c.trapArrived)
}

// assumeChanged empties the cache and then tells the watchers.
func (c *Client) assumeChanged() {
	c.mu.Lock()
	c.flush()
	c.mu.Unlock()
	c.notify(verbs.Change{Kind: verbs.PathChanged})
}

// handleReport acknowledges a Report and acts on its trap.
func (c *Client) handleReport(m samad.Message) {
	reply := m
	reply.Method = m.Method.Response()
	reply.RMPP = samad.RMPP{}
	reply.Data = nil
	_ = c.transport.Send(reply.Marshal()) // if it is lost, the Report comes again

	n, err := samad.Decode[samad.Notice](m.Data)
	if err != nil || m.Attribute != samad.AttrNotice || !slices.Contains(traps, n.Trap) {
		return
	}
	c.mu.Lock()
	c.flush()
	switch n.Trap {
	case samad.TrapPortDown:
		putBounded(c.downSince, n.GID, time.Now())
	case samad.TrapPortUp:
		delete(c.downSince, n.GID)
	}
	guid, knownSwitch := c.switchGUIDs[n.LID]
	for key, l := range c.listings {
		switch n.Trap {
		case samad.TrapLinkState:
			l.suspect = l.suspect || l.rerouted || (knownSwitch && l.crosses(guid))
		case samad.TrapRepath:
			l.suspect = true
		default:
			if key.source == n.GID || key.destination == n.GID {
				l.invalidate()
			}
		}
	}
	changes := slices.Clone(c.portChanges[n.GID])
	c.mu.Unlock()

	for _, change := range changes {
		change.Down = n.Trap == samad.TrapPortDown
		c.notify(change)
	}
	wakeup.Send(c.trapArrived)
}

// settleLoop goes through settleSteps after each trap. More traps make that last
// longer. They cannot postpone the next change by more than the second wait, nor
// make changes come more often than that.
func (c *Client) settleLoop() {
	for {
		select {
		case <-c.trapArrived:
		case <-c.ctx.Done():
			return
		}
		for step := 0; step < len(settleSteps); step++ {
			step = c.waitStep(step)
			if c.Err() != nil {
				return
			}
			c.assumeChanged()
			if settleSteps[step].refresh {
				c.refreshListings(step == len(settleSteps)-1)
			}
		}
	}
}

// waitStep waits for the given one of settleSteps. If a trap comes during a step
// after the second, it goes back to the second. It returns the step that it finished.
func (c *Client) waitStep(step int) int {
	timer := time.NewTimer(jitter(settleSteps[step].wait))
	defer timer.Stop()
	for {
		select {
		case <-c.trapArrived:
			if step > 1 {
				step = 1
				timer.Reset(jitter(settleSteps[step].wait))
			}
		case <-timer.C:
			return step
		case <-c.ctx.Done():
			return step
		}
	}
}

// refreshListings lists again the most recently used of the suspect listings, so
// that Check knows their new routes. Check ignores the other suspect listings from
// then on. lastStep means that the subnet has settled, unless another trap is waiting.
func (c *Client) refreshListings(lastStep bool) {
	type use struct {
		query Query
		at    time.Time
	}
	var uses []use
	c.mu.Lock()
	settled := lastStep && len(c.trapArrived) == 0
	for _, l := range c.listings {
		if l.suspect {
			uses = append(uses, use{l.query, l.usedAt})
			l.suspect = !settled
		}
	}
	slices.SortFunc(uses, func(a, b use) int { return b.at.Compare(a.at) })
	for _, u := range uses[min(len(uses), maxRefreshes):] {
		c.listings[u.query.key()].listedAt = time.Time{}
	}
	c.mu.Unlock()

	// An SA that is silent must not hold up the next step for long.
	ctx, cancel := context.WithTimeout(c.ctx, settleSteps[2].wait)
	defer cancel()
	for _, u := range uses[:min(len(uses), maxRefreshes)] {
		_, _ = c.Paths(ctx, provider.Path{}, u.query) // Paths stores the new listing
	}
}
