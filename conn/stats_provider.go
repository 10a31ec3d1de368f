package conn

import (
	"cmp"
	"slices"

	"github.com/rdmaconn/rdmaconn/provider"
)

// ProviderStats are the counters of the streams and endpoints that use one kind of
// provider. Plain TCP is one too, with the network "tcp" and the back end
// [provider.Kernel]. A connection over several paths counts for the provider of the path
// that it began on. Open describes the present; the rest only grow.
type ProviderStats struct {
	// Network and Backend name the provider.
	Network string
	Backend provider.Backend

	// These are the provider's shares of the fields of [ProcessStats].
	Open, Dialed, Accepted                int64
	Retries, FailedAccepts, Lost          int64
	BytesSent, BytesReceived, WriteStalls int64

	// FailedAttempts counts the times that a dialer tried this provider and gave it up,
	// even if another one then served the dial. It includes attempts to replace a path,
	// and those of DialPacket. It leaves out those that had no device, lost a race or
	// were cancelled.
	FailedAttempts int64
	// Fallbacks counts the dials that this provider served in place of a better one. For
	// software, see [Info.FellBack]. For plain TCP it is every dial.
	Fallbacks int64
	// Upgraded counts the streams that moved to this provider: see [Info.Upgraded].
	// NotUpgraded counts those that stayed on it because an upgrade was not taken, for
	// which Info.Unapplied has the reason.
	Upgraded, NotUpgraded int64
}

// ReadProviderStats returns the counters of each provider that has had anything to count,
// sorted by network and back end. Like [ReadProcessStats], it visits each open connection.
func ReadProviderStats() []ProviderStats {
	var all []ProviderStats
	for _, p := range process.readTotals().providers {
		all = append(all, ProviderStats{
			Network:        p.network,
			Backend:        p.backend,
			Open:           p.Open,
			Dialed:         p.Dialed,
			Accepted:       p.Accepted,
			Retries:        p.Retries,
			FailedAccepts:  p.FailedAccepts,
			Lost:           p.Lost,
			BytesSent:      p.BytesSent,
			BytesReceived:  p.BytesReceived,
			WriteStalls:    p.WriteStalls,
			FailedAttempts: p.failedAttempts,
			Fallbacks:      p.Fallbacks + p.plainFallbacks,
			Upgraded:       p.upgraded,
			NotUpgraded:    p.notUpgraded,
		})
	}
	slices.SortFunc(all, func(a, b ProviderStats) int {
		return cmp.Or(cmp.Compare(a.Network, b.Network), cmp.Compare(a.Backend, b.Backend))
	})
	return all
}
