package softiwarp

import (
	"cmp"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A timeouts value says how a connection detects a dead peer.
type timeouts struct {
	// useTCPInfo means that TCP can be asked how long the peer has been silent.
	useTCPInfo bool
	// keepalive is the silence after which the peer is probed, or zero for never.
	keepalive time.Duration
	// If tcpProbeInterval is not zero, TCP's own keepalive does the probing, and
	// sends tcpProbeCount probes. Otherwise the watchdog sends empty Writes.
	tcpProbeInterval time.Duration
	tcpProbeCount    int
	// retransmit is how long TCP may retransmit unacknowledged data.
	retransmit time.Duration
	// limit is the longest silence before the peer is declared lost.
	limit time.Duration
}

// These are below every system's limits on TCP's keepalive.
const (
	maxTCPKeepalive = 2 * time.Hour
	maxTCPProbes    = 100
)

// newTimeouts derives a connection's timeouts from o. It prefers TCP's keepalive,
// with which an idle connection costs this process nothing.
//
// TCP starts its retransmission limit afresh at a write, even if the peer is
// already silent. The limit for an idle peer and the limit for data therefore add
// up, unless useTCPInfo lets the watchdog ask how long the silence has lasted.
func newTimeouts(o verbs.Options, useTCPInfo bool) timeouts {
	if t, ok := tcpKeepaliveTimeouts(o, useTCPInfo); ok {
		return t
	}
	timeout := o.Timeout()
	responseTime := o.Timers.Patience(timeout)
	t := timeouts{
		useTCPInfo: useTCPInfo,
		keepalive:  max(o.Timers.Derive(timeout).Keepalive, 0),
		retransmit: timeout,
	}
	t.limit = t.keepalive + responseTime
	if !useTCPInfo {
		t.retransmit = max(responseTime.Truncate(time.Second), time.Second)
		t.limit = t.keepalive + t.retransmit
	}
	return t
}

// tcpKeepaliveTimeouts returns timeouts that leave probing to TCP, if its timers
// are precise enough. They count whole seconds, which will do if there is time for
// one more probe after an outage of a quarter of the failure timeout.
func tcpKeepaliveTimeouts(o verbs.Options, useTCPInfo bool) (timeouts, bool) {
	timeout := o.Timeout()
	interval := min(max((timeout/10).Truncate(time.Second), time.Second), maxTCPKeepalive)
	idleLimit := timeout
	retransmit := timeout - interval*5/4
	if !useTCPInfo {
		retransmit = (timeout * 2 / 5).Truncate(time.Second)
		idleLimit -= retransmit
	}
	longest := min(timeout*2/5, idleLimit-timeout/4-interval*5/2, maxTCPKeepalive).Truncate(time.Second)
	keepalive := cmp.Or(o.Timers.Keepalive, longest)
	count := int((idleLimit - keepalive) / interval)
	if keepalive <= 0 || keepalive > longest || keepalive%time.Second != 0 || count > maxTCPProbes {
		return timeouts{}, false
	}
	return timeouts{
		useTCPInfo:       useTCPInfo,
		keepalive:        keepalive,
		tcpProbeInterval: interval,
		tcpProbeCount:    count,
		retransmit:       retransmit,
		limit:            timeout,
	}, true
}

// probesByWrite reports whether the watchdog has to probe an idle peer itself.
func (t *timeouts) probesByWrite() bool { return t.keepalive > 0 && t.tcpProbeInterval == 0 }

// margin is how soon after a write the watchdog first checks the peer. The
// watchdog also declares the peer lost that much before the limit.
func (t *timeouts) margin() time.Duration { return t.limit / 16 }
