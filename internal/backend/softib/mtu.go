package softib

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const (
	// safeMTU fits any Ethernet. A larger MTU is probed, up to maxMTUProbes times,
	// before a connection relies on it.
	safeMTU      = 1024
	maxMTUProbes = 4
	// probedMTUMaxAge is how long the result of a probe is used.
	probedMTUMaxAge = 10 * time.Minute
)

// An mtuCache remembers the results of MTU probes, for cache.DefaultLimit pairs of
// addresses.
type mtuCache = cache.Cache[addrPair, probedMTU]

type addrPair struct{ local, remote netip.Addr }

type probedMTU struct {
	mtu int
	// isLimit means that a larger MTU is known to fail. Otherwise mtu is known to work.
	isLimit bool
}

// lastProbe returns the recent result for remote, or the zero value if there is none.
func (p *port) lastProbe(remote netip.Addr) probedMTU {
	result, _ := p.cfg.Ports.mtus.Get(addrPair{p.addr, remote}, probedMTUMaxAge)
	return result
}

func (p *port) recordProbe(remote netip.Addr, result probedMTU) {
	p.cfg.Ports.mtus.Put(addrPair{p.addr, remote}, result)
}

// routeMTU returns the largest payload that a route is thought to carry, or 0 if the
// peer is unreachable. It may be called with or without p.mu.
func (p *port) routeMTU(r Route) int {
	mtu := min(p.link.Describe(r).MTU.Value, p.info.MTU)
	if probed := p.lastProbe(r.Addr); probed.isLimit {
		return min(mtu, probed.mtu)
	}
	return mtu
}

// verifyMTULocked checks that full-sized packets reach the peer. Nothing else would
// show that they do not: Linux accepts any MTU, and a switch drops long frames
// silently. It releases port.mu while it waits for ACKs.
func (h handshake) verifyMTULocked() error {
	q := h.q
	p := q.port
	if !p.info.HiddenMTU || q.mtu <= safeMTU || p.lastProbe(q.route.Addr).mtu >= q.mtu {
		return nil
	}
	_, err := h.probeMTULocked(q.mtu)
	if q.rc.LargestPayload() == q.mtu {
		p.recordProbe(q.route.Addr, probedMTU{mtu: q.mtu})
		return err
	}
	if err != nil {
		return err
	}
	// A limit slows later connections, and locks out a dialer that cannot lower its MTU,
	// such as Linux. So first make sure that the peer answers probes at all.
	answered, err := h.probeMTULocked(ib.MinMTU)
	if !answered || err != nil || q.rc.Err() != nil {
		return err
	}
	p.recordProbe(q.route.Addr, probedMTU{mtu: safeMTU, isLimit: true})
	return verbs.Transient(fmt.Errorf("%w: small packets reach %v but those of the MTU, %d bytes, do not; "+
		"later connections are limited to %d", verbs.ErrUnreachable, q.route.Addr, q.mtu, safeMTU))
}

// probeMTULocked reports whether the peer answers packets of the given size. It is no
// error if the peer has already disconnected, because a quick Close is not a failure of
// the handshake. It releases port.mu while it waits for ACKs.
func (h handshake) probeMTULocked(size int) (answered bool, err error) {
	rc := &h.q.rc
	for i := 0; i < maxMTUProbes && !answered && rc.Err() == nil; i++ {
		rc.ProbeMTU(h.q.port.now, size)
		_ = h.waitLocked(func() (ended bool) { // Its error is the queue pair's.
			ended, answered = rc.MTUProbeResult()
			return ended
		})
	}
	if errors.Is(rc.Err(), verbs.ErrDisconnected) {
		return answered, nil
	}
	return answered, rc.Err()
}
