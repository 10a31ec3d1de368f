package conn

import (
	"errors"
	"slices"

	"github.com/rdmaconn/rdmaconn/provider"
)

// counts are the counters of the process, or of one provider.
type counts struct {
	ProcessStats
	failedAttempts, plainFallbacks, upgraded, notUpgraded int64
}

// totals are all the counters.
type totals struct {
	process counts
	// providers go by name, since a program can make any number of providers of one kind.
	providers []providerCounts
}

type providerCounts struct {
	network string
	backend provider.Backend
	counts
}

func (t *totals) clone() totals { return totals{t.process, slices.Clone(t.providers)} }

// of returns the counts of p. They are valid until the next call.
func (t *totals) of(p provider.Provider) *counts {
	network, backend := p.Network(), p.Backend()
	for i := range t.providers {
		if c := &t.providers[i]; c.network == network && c.backend == backend {
			return &c.counts
		}
	}
	t.providers = append(t.providers, providerCounts{network: network, backend: backend})
	return &t.providers[len(t.providers)-1].counts
}

// count calls add for the process and, unless it is nil, for p.
func (t *totals) count(p provider.Provider, add func(*counts)) {
	add(&t.process)
	if p != nil {
		add(t.of(p))
	}
}

// countOpening counts the connection that rec describes, and how it came about.
func (rec *record) countOpening(c *counts) {
	if rec.dialed {
		c.Dialed++
	} else {
		c.Accepted++
	}
	switch {
	case rec.dialed && rec.provider.Backend() == provider.Kernel:
		c.plainFallbacks++
	case rec.origin.fellBack:
		c.Fallbacks++
	}
	if rec.origin.upgraded {
		c.upgraded++
	}
	if rec.origin.notUpgraded {
		c.notUpgraded++
	}
}

// traffic holds the counters that a connection keeps by itself.
type traffic struct {
	sent, received, writeStalls int64
	suspicions, falseAlarms     int64
	lost, degraded              bool
}

func (t *traffic) addTo(c *counts) {
	c.BytesSent += t.sent
	c.BytesReceived += t.received
	c.WriteStalls += t.writeStalls
	c.Suspicions += t.suspicions
	c.FalseAlarms += t.falseAlarms
	if t.lost {
		c.Lost++
	}
	if t.degraded {
		c.Degraded++
	}
}

// isLoss reports whether err means that an open connection has failed.
func isLoss(err error) bool {
	return slices.ContainsFunc([]error{ErrPeerLost, ErrDeviceRemoved, ErrProtocol, ErrAccess},
		func(kind error) bool { return errors.Is(err, kind) })
}
