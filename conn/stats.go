package conn

import (
	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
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
// Open, Degraded, BackgroundCloses and RegisteredBytes describe the present; the rest
// only grow.
type ProcessStats struct {
	// Open counts the connections that have not been closed. Degraded counts the
	// multipath connections among them that are not redundant.
	Open, Degraded int64
	// Dialed and Accepted count the connections opened each way.
	Dialed, Accepted int64
	// Fallbacks counts the dials that software served in place of an adapter, even if the
	// adapter was skipped for a recent failure: see [Info.FellBack]. The dials that plain
	// TCP served are in [ProviderStats].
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
	// BackgroundCloses counts the closed connections that are still delivering data, or
	// the end of their stream, in the background. AbandonedCloses counts those whose
	// Close left data to the background, where it was never acknowledged.
	BackgroundCloses, AbandonedCloses int64
	// BytesSent, BytesReceived and WriteStalls add up those of [Stats] and
	// [EndpointStats].
	BytesSent, BytesReceived, WriteStalls int64
	// RegisteredBytes is the memory that is registered, with adapters or in software.
	RegisteredBytes int64
}

// ReadProcessStats returns the counters of the process. It visits each open
// connection, so that reads and writes need not update a shared counter.
func ReadProcessStats() ProcessStats {
	s := process.readTotals().process.ProcessStats
	closes := closing.ReadStats()
	s.BackgroundCloses, s.AbandonedCloses = closes.Lingering, closes.Abandoned
	s.RegisteredBytes = verbs.RegisteredBytes.Load()
	return s
}
