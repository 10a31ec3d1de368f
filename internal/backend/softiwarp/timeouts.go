package softiwarp

import (
	"cmp"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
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
	// retransmit is how long TCP may go without an answer, if nothing else watches the peer.
	retransmit time.Duration
	// limit is the longest silence before the peer is declared lost.
	limit time.Duration
}

// These are below every system's limits on TCP's keepalive.
const (
	maxTCPKeepalive = 2 * time.Hour
	maxTCPProbes    = 100
)

// defaultTCPLimit is about how long Linux retransmits if it is given no limit.
const defaultTCPLimit = 15 * time.Minute

// chooseTimeouts derives a connection's timeouts from o. It prefers TCP's keepalive,
// with which an idle connection costs this process nothing, and turns that on with
// setKeepAlive. That fails on OpenBSD and on Windows Server 2016.
//
// TCP starts its retransmission limit afresh at a write, even if the peer is
// already silent. The limit for an idle peer and the limit for data therefore add
// up, unless useTCPInfo lets the watchdog ask how long the silence has lasted.
func chooseTimeouts(o verbs.Options, useTCPInfo bool, setKeepAlive func(net.KeepAliveConfig) error) timeouts {
	t, ok := tcpKeepaliveTimeouts(o, useTCPInfo)
	if ok {
		config := net.KeepAliveConfig{Enable: true, Idle: t.keepalive, Interval: t.tcpProbeInterval, Count: t.tcpProbeCount}
		if err := setKeepAlive(config); err == nil {
			return t
		}
	}
	return writeProbeTimeouts(o, useTCPInfo)
}

// writeProbeTimeouts returns timeouts with which the watchdog does the probing.
func writeProbeTimeouts(o verbs.Options, useTCPInfo bool) timeouts {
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

// keepaliveOverdue reports whether TCP's keepalive should have had an answer by now.
func (t *timeouts) keepaliveOverdue(silence time.Duration) bool {
	return t.tcpProbeInterval > 0 && silence > t.keepalive+t.tcpProbeInterval
}

// heartbeatInterval is how often the peer is to send a heartbeat through a proxy, or
// zero for never.
func (t *timeouts) heartbeatInterval() time.Duration { return min(t.keepalive, t.limit/4) }

// openingLimit is TCP's own limit until the watchdog's first check.
func (t *timeouts) openingLimit() time.Duration {
	if t.useTCPInfo {
		return liveness.StallLimit(t.retransmit)
	}
	return t.retransmit
}

// watchedLimit is TCP's own limit while the watchdog's timer runs. It is long, because
// TCP counts from the first loss of a recovery that may be making progress, and also
// counts the time for which a live peer keeps its window closed.
func (t *timeouts) watchedLimit() time.Duration {
	return max(liveness.StallLimit(t.limit), defaultTCPLimit)
}

// maxBackoff is the longest that TCP should wait between two retransmissions. By itself
// it soon waits longer than the limit, and a peer that is not asked cannot be heard.
func (t *timeouts) maxBackoff(roundTrip time.Duration) time.Duration {
	return max(t.limit/8, 4*roundTrip)
}
