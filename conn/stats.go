package conn

import (
	"errors"
	"slices"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint"
	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Stats are the counters of one stream.
type Stats struct {
	// BytesReceived counts the bytes that have arrived, and BytesSent those that
	// a write has accepted.
	BytesReceived, BytesSent int64
	// WriteStalls counts the waits for the peer to make room.
	WriteStalls int64
	// Window is the size of the receive window now, in bytes.
	Window int
}

// Stats returns the connection's counters. [Info.Paths] has each path's.
func (c *Conn) Stats() Stats { return Stats(c.transport.Stats()) }

// EndpointStats count the work that one endpoint has completed successfully.
type EndpointStats struct {
	Sends, Receives, Writes, Reads int64
	// BytesSent are those of the Sends and Writes, and BytesReceived those of the
	// Receives and Reads. The peer's Writes and Reads are not counted, because
	// this end does not see them.
	BytesSent, BytesReceived int64
}

// Stats returns the endpoint's counters.
func (e *Endpoint) Stats() EndpointStats { return EndpointStats(e.engine.Stats()) }

// ProcessStats are the counters of all the streams and endpoints of the process.
// Open, Degraded, LingeringCloses and RegisteredBytes describe the present; the rest
// only grow.
type ProcessStats struct {
	// Open counts the connections that have not been closed. Degraded counts the
	// multipath connections among them that are not redundant.
	Open, Degraded int64
	// Dialed and Accepted count the connections opened each way.
	Dialed, Accepted int64
	// Fallbacks are the dials that software served in place of an adapter, also
	// one that was skipped for a recent failure. See [Info.FellBack].
	Fallbacks int64
	// FailedDials are calls that returned an error, and Retries are attempts that
	// were made again.
	FailedDials, Retries int64
	// FailedAccepts counts the peers that reached a listener and got no connection:
	// those that spoke another protocol, were told that it was busy, or did not finish
	// the handshake. Those that the application rejects are not counted.
	FailedAccepts int64
	// Lost counts the connections that have reported a failure of the peer, the
	// device or the protocol.
	Lost int64
	// Suspicions and FalseAlarms add up those of each [PathInfo].
	Suspicions, FalseAlarms int64
	// LingeringCloses counts the closed connections that are still delivering data, or
	// the end of their stream, in the background. AbandonedCloses counts those whose
	// Close left data to the background, where it was never acknowledged.
	LingeringCloses, AbandonedCloses int64
	// BytesSent, BytesReceived and WriteStalls add up those of [Stats] and
	// [EndpointStats].
	BytesSent, BytesReceived, WriteStalls int64
	// RegisteredBytes is the memory that is registered, with adapters or in software.
	RegisteredBytes int64
}

// ReadProcessStats returns the counters of the process. It visits each open
// connection, so that reads and writes need not update a shared counter.
func ReadProcessStats() ProcessStats {
	process.mu.Lock()
	defer process.mu.Unlock()
	s := process.totals
	for c := range process.open {
		c.addTraffic(&s)
		if c, ok := c.(streamCounters); ok && c.multipath != nil && !c.multipath.Status().Redundant {
			s.Degraded++
		}
	}
	s.Open = int64(len(process.open))
	closes := closing.ReadStats()
	s.LingeringCloses, s.AbandonedCloses = closes.Lingering, closes.Abandoned
	s.RegisteredBytes = verbs.RegisteredBytes.Load()
	return s
}

// A counted is a stream or an endpoint.
type counted interface{ counters() counters }

// counters add a connection's counts to a total. They are comparable, and do not refer
// to the Conn or Endpoint, so that the garbage collector can find one that was dropped.
type counters interface{ addTraffic(*ProcessStats) }

type streamCounters struct {
	transport transport
	multipath *multipath.Conn
}

type endpointCounters struct{ engine *endpoint.Endpoint }

func (c *Conn) counters() counters     { return streamCounters{c.transport, c.multipath} }
func (e *Endpoint) counters() counters { return endpointCounters{e.engine} }

func (c streamCounters) addTraffic(total *ProcessStats) {
	s := c.transport.Stats()
	total.BytesSent += s.BytesSent
	total.BytesReceived += s.BytesReceived
	total.WriteStalls += s.WriteStalls
	if c.multipath == nil {
		return
	}
	for _, p := range c.multipath.Status().Paths {
		total.Suspicions += int64(p.Suspicions)
		total.FalseAlarms += int64(p.FalseAlarms)
	}
}

func (e endpointCounters) addTraffic(total *ProcessStats) {
	s := e.engine.Stats()
	total.BytesSent += s.BytesSent
	total.BytesReceived += s.BytesReceived
	if isLoss(e.engine.Err()) {
		total.Lost++
	}
}

// isLoss reports whether err means that an open connection has failed.
func isLoss(err error) bool {
	return slices.ContainsFunc([]error{ErrPeerLost, ErrDeviceRemoved, ErrProtocol, ErrAccess},
		func(kind error) bool { return errors.Is(err, kind) })
}

// process holds the state behind ReadProcessStats.
var process registry

// A registry tracks the open connections. It takes a connection's lock while it
// holds mu, so its methods must be called with no connection locked.
type registry struct {
	mu   sync.Mutex
	open map[counters]struct{}
	// totals holds the counts of events, and the traffic of closed connections.
	totals ProcessStats
}

// count calls add to update the totals.
func (r *registry) count(add func(*ProcessStats)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	add(&r.totals)
}

func (r *registry) dialed(c counted, fellBack bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.addLocked(c)
	r.totals.Dialed++
	if fellBack {
		r.totals.Fallbacks++
	}
}

func (r *registry) accepted(c counted) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.addLocked(c)
	r.totals.Accepted++
}

func (r *registry) addLocked(c counted) {
	if r.open == nil {
		r.open = make(map[counters]struct{})
	}
	r.open[c.counters()] = struct{}{}
}

// closed moves c's traffic to the totals. It does nothing if c is not open.
func (r *registry) closed(c counters) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, open := r.open[c]; open {
		delete(r.open, c)
		c.addTraffic(&r.totals)
	}
}
