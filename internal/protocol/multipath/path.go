package multipath

import (
	"container/list"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/provider"
)

// sharedPaths holds the paths that the process's connections have slots on.
var sharedPaths struct {
	mu    sync.Mutex
	byKey map[pathKey]*sharedPath
}

// A pathKey is the same for slots that reach the same process in the same way.
type pathKey struct {
	ends    ends
	timeout time.Duration
	// index keeps a connection's paths apart where a back end cannot see how they differ.
	index int

	provider      provider.Provider
	device, iface string
	port          int
	local, remote netip.Addr
	flowLabel     uint32

	sourceLID, destinationLID, partitionKey uint16
	serviceLevel                            uint8
}

func (c *Conn) keyOf(s *slot) pathKey {
	path := &s.info.Path
	key := pathKey{
		ends: c.secret.ends(), timeout: c.config.Timeout, index: s.index,
		provider: path.Provider, device: path.Device, iface: path.Interface, port: path.Port,
		local: path.Local, remote: path.Remote.Addr(), flowLabel: path.FlowLabel,
	}
	if ib := path.InfiniBand; ib != nil {
		key.sourceLID, key.destinationLID = ib.SourceLID, ib.DestinationLID
		key.partitionKey, key.serviceLevel = ib.PartitionKey, ib.ServiceLevel
	}
	return key
}

// A sharedPath is what the slots with one key have in common. It probes for all of
// them, decides when all of them have failed, and paces their dials.
type sharedPath struct {
	key           pathKey
	probeInterval time.Duration
	createdAt     time.Time

	// slots counts the slots on the path. It changes under sharedPaths.mu.
	slots atomic.Int64
	// heardAfter is how long after createdAt the path last showed that it works.
	heardAfter atomic.Int64
	// failed means that the subflows from before the latest failure are suspect. It
	// changes under mu.
	failed atomic.Bool

	mu sync.Mutex // guards all that follows
	// trusted has the subflows that are not suspect. untested has those that are suspect
	// only because the path has failed. One that is suspect and has been probed is in
	// neither, since it waits for its own ack. The next to be probed are in front.
	trusted, untested list.List

	timer   *time.Timer
	timerAt time.Time // when it is set to fire
	// probedAt and probeAt are the times of the last routine probe and of the next.
	probedAt, probeAt time.Time
	// excusedUntil is the time last heard, moved later by the pauses of this process.
	excusedUntil time.Time

	doubt   doubt
	failure pathFailure
	load    load
	dials   dialTurns
}

// A membership is a subflow's place on its slot's path. Conn.mu guards it.
type membership struct {
	conn  *Conn
	place place[subflow] // in the path's trusted or untested, or in neither
	// failures is how often the path had failed when the subflow joined it.
	failures int
}

// enterPath puts s on the path that its info describes, and takes it off any other.
func (c *Conn) enterPath(s *slot) {
	if c.err != nil && s.path != nil {
		return // the connection has left its paths
	}
	key := c.keyOf(s)
	sharedPaths.mu.Lock()
	p := sharedPaths.byKey[key]
	if p == nil {
		p = newSharedPath(key, c.capToTimeoutFraction(probePeriod, 8))
		if sharedPaths.byKey == nil {
			sharedPaths.byKey = make(map[pathKey]*sharedPath)
		}
		sharedPaths.byKey[key] = p
	}
	p.slots.Add(1)
	sharedPaths.mu.Unlock()
	if s.path != nil {
		s.path.release()
	}
	s.path = p
}

// leavePaths takes a connection that has ended off its paths.
func (c *Conn) leavePaths() {
	for sf := range c.subflows {
		c.updateMembership(sf)
	}
	for i := range c.slots {
		if p := c.slots[i].path; p != nil {
			p.release()
		}
	}
}

func newSharedPath(key pathKey, probeInterval time.Duration) *sharedPath {
	now := time.Now()
	p := &sharedPath{key: key, probeInterval: probeInterval, createdAt: now}
	p.dials.skipBackoff = make(chan struct{}, 1)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.probeAt = now.Add(probeInterval)
	p.timerAt = p.probeAt
	p.timer = time.AfterFunc(probeInterval, p.tick)
	return p
}

// release follows the departure of one slot.
func (p *sharedPath) release() {
	sharedPaths.mu.Lock()
	defer sharedPaths.mu.Unlock()
	if left := p.slots.Add(-1); left > 0 {
		return
	}
	delete(sharedPaths.byKey, p.key)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.timer.Stop()
}

// updateMembership moves sf to the list of its path in which it now belongs.
func (c *Conn) updateMembership(sf *subflow) {
	p, m := sf.slot.path, &sf.member
	var want *list.List
	switch {
	case !c.started || c.err != nil || sf.lost():
	case !sf.suspect():
		want = &p.trusted
	case sf.untested():
		want = &p.untested
	}
	if want == m.place.list {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	m.place.move(sf, want)
}

// A place is where a *T is in one of several lists, if it is in any.
type place[T any] struct {
	list    *list.List
	element *list.Element
}

// move puts v at the back of a list, or in none if that is nil.
func (p *place[T]) move(v *T, to *list.List) {
	if p.list != nil {
		p.list.Remove(p.element)
	}
	*p = place[T]{list: to}
	if to != nil {
		p.element = to.PushBack(v)
	}
}

// takeNext returns up to n subflows from the front of l, and moves them to its back.
func takeNext(l *list.List, n int) (next []*subflow) {
	for range min(n, l.Len()) {
		front := l.Front()
		l.MoveToBack(front)
		sf, _ := front.Value.(*subflow)
		next = append(next, sf)
	}
	return next
}

// hear records that the path has shown that it works. Busy connections call it for every
// frame, so it seldom writes.
func (p *sharedPath) hear(now time.Time) {
	const precision = 200 * time.Microsecond
	if after := int64(now.Sub(p.createdAt)); after-p.heardAfter.Load() >= int64(precision) {
		p.heardAfter.Store(after)
	}
}

func (p *sharedPath) heardAt() time.Time { return p.createdAt.Add(time.Duration(p.heardAfter.Load())) }

// crowded reports whether so many subflows rely on the path that it would be a burden to
// send a frame for each of them.
func (p *sharedPath) crowded() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.trusted.Len() > sampleSize
}
