package conn

import (
	"cmp"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/provider"
)

// A record is the process's entry for one connection or listener. Nothing in it refers
// to the Conn, Endpoint or PacketConn, so the garbage collector can find one that was
// dropped.
type record struct {
	// These are set before the record is added, and do not change afterwards.
	source        source
	local, remote net.Addr
	origin        origin
	// provider is nil for a listener or a PacketConn, which are listed but not counted.
	provider provider.Provider
	opened   time.Time
	id       uint64
	dialed   bool

	// index is the record's position in the registry, whose lock guards it.
	index int

	// readingSince is when a goroutine began to read the source for Sockets, in Unix
	// nanoseconds. It is zero once that has finished.
	readingSince atomic.Int64

	// mu guards final. It is held while the source's counters are read, and while the
	// record is added or removed.
	mu sync.Mutex
	// final is the traffic at the moment of removal, or nil until then. Data can arrive
	// later, during a close in the background. Counting that would make a total go down.
	final *traffic
}

// A source is the engine inside a connection or a listener. Its methods, except for
// kind, take the engine's lock.
type source interface {
	kind() SocketKind
	// describe fills in the parts of s that can change.
	describe(s *Socket, o *origin)
	traffic() traffic
}

// traffic returns the counters that rec adds to the totals.
func (rec *record) traffic() traffic {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	if rec.final != nil {
		return *rec.final
	}
	return rec.source.traffic()
}

// process holds the state behind Sockets, ReadProcessStats and ReadProviderStats.
var process registry

// A registry tracks what is open, and counts what has happened. Its lock is taken after
// a record's, and no other is taken under it. One connection therefore cannot hold up
// the dials and closes of others.
type registry struct {
	mu sync.Mutex
	// records are in no order. They are in a slice so that copying them takes little time.
	records []*record
	lastID  uint64
	// totals holds the counts of events, and the traffic of closed connections.
	totals totals
}

// count calls add to update the totals of the process and, unless it is nil, those of p.
func (r *registry) count(p provider.Provider, add func(*counts)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.totals.count(p, add)
}

// dialed adds a record whose connection this end made.
func (r *registry) dialed(rec *record) {
	rec.dialed = true
	r.add(rec)
}

// add lists and counts what rec describes, unless that has been closed already.
func (r *registry) add(rec *record) {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	if rec.final != nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lastID++
	rec.id = r.lastID
	rec.opened = time.Now()
	rec.index = len(r.records)
	r.records = append(r.records, rec)
	if rec.provider != nil {
		r.totals.count(rec.provider, rec.countOpening)
	}
}

// remove takes rec off the list, and moves its traffic to the totals. It may be called
// more than once, and for a record that was never added.
func (r *registry) remove(rec *record) {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	if rec.final != nil {
		return
	}
	rec.final = new(traffic)
	if rec.id == 0 {
		return
	}
	*rec.final = rec.source.traffic()
	rec.final.degraded = false

	r.mu.Lock()
	defer r.mu.Unlock()
	r.deleteLocked(rec)
	if rec.provider != nil {
		r.totals.count(rec.provider, rec.final.addTo)
	}
}

// deleteLocked moves the last record into the place of rec.
func (r *registry) deleteLocked(rec *record) {
	last := len(r.records) - 1
	moved := r.records[last]
	moved.index = rec.index
	r.records[rec.index] = moved
	r.records = slices.Delete(r.records, last, last+1)
}

// snapshot returns copies of the records and of the totals, from one moment.
func (r *registry) snapshot() ([]*record, totals) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.records), r.totals.clone()
}

// list returns the records, oldest first.
func (r *registry) list() []*record {
	records, _ := r.snapshot()
	slices.SortFunc(records, func(a, b *record) int { return cmp.Compare(a.id, b.id) })
	return records
}

// readTotals returns the totals, including the traffic of the open connections.
func (r *registry) readTotals() totals {
	records, t := r.snapshot()
	for _, rec := range records {
		if rec.provider == nil {
			continue
		}
		traffic := rec.traffic()
		for _, c := range [...]*counts{&t.process, t.of(rec.provider)} {
			c.Open++
			traffic.addTo(c)
		}
	}
	return t
}
