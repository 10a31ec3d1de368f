package datagram

import (
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Config configures a Table. Only the fields of Options have defaults.
type Config struct {
	verbs.Options
	// Network is what the Network method of the table's addresses returns.
	Network string
	// Only, if valid, is the one peer whose messages are accepted. Such a table ends
	// when its socket does.
	Only netip.AddrPort
	// MaxPeers bounds the number of entries.
	MaxPeers int
	// Notify, if not nil, is called with each event in order, with no lock held.
	Notify func(Event)

	// The remaining fields are for connected mode. conn.PacketConfig explains them,
	// and conn.Dialer explains MaxWindow.
	Policy                    Policy
	MaxConnections, MaxWindow int
	MaxBackoff, HoldDown      time.Duration
}

// A Policy says whether to connect to peers, and what to do in a shortage. Its
// values are those of conn.ConnectPolicy.
type Policy uint8

// The policies.
const (
	NeverConnect Policy = iota // neither dial nor accept links
	Fail                       // fail writes while the shortage lasts
	Stay                       // fall back to datagrams until the peer is forgotten
	Recover                    // fall back to datagrams, and dial again with backoff
)

// timing holds the intervals of probing, which are fractions of the failure timeout.
type timing struct {
	// probeAfter is how long writes go unanswered before a probe starts. If it is
	// negative, a peer that has been resolved is not probed.
	probeAfter time.Duration
	// probeTimeout is how long a probe goes unanswered before the peer is lost.
	probeTimeout time.Duration
	// firstRetry is the first wait between the requests of a probe, and also how long
	// a write waits for a reply that is expected. The wait doubles up to maxRetry.
	firstRetry, maxRetry time.Duration
}

func newTiming(o verbs.Options) timing {
	timeout := o.Timeout()
	// A probe starts only with a write, so a margin is left for the gaps between writes.
	margin := timeout / 16
	t := timing{
		probeAfter:   min(o.Timers.Derive(timeout).Keepalive, timeout/2),
		probeTimeout: o.Timers.Patience(timeout) - margin,
		firstRetry:   timeout / 32,
		maxRetry:     timeout / 8,
	}
	if configured := o.Timers.CM.ResponseTimeout; configured > 0 {
		t.firstRetry = configured
		t.maxRetry = max(configured, t.maxRetry)
	}
	return t
}

// jitter returns a random duration from a half to fifteen sixteenths of d, inclusive.
func jitter(d time.Duration) time.Duration { return backoff.Between(d/2, d/2+d/16*7+1) }
