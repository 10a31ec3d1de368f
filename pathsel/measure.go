package pathsel

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	// maxProbed is the most paths probed for the caller's addresses. The same
	// number may be probed for the advertised ones.
	maxProbed = 256
	// maxBandwidthProbes is the most paths whose bandwidth is measured.
	maxBandwidthProbes = 32
	// maxOpenProbes is the most probes open at once.
	maxOpenProbes = 32
)

var errUnconfirmed = fmt.Errorf("%w: the listener that advertised the address did not answer there",
	verbs.ErrUnreachable)

func markUnreachable(p *provider.Path, source qos.Source, reason error) {
	p.Reachable = qos.Figure[bool]{Value: false, Source: source}
	p.Err = reason
}

func addNote(p *provider.Path, format string, args ...any) {
	p.Notes = append(p.Notes, fmt.Sprintf(format, args...))
}

func (s *survey) openProbe(ctx context.Context, p *provider.Path) (*probe.Client, error) {
	options := verbs.Options{Class: s.Class, FailureTimeout: s.timeout()}
	return dial.Probe(ctx, p.Provider.(verbs.Provider), *p, options)
}

// probeAll measures the latency of the targets' paths. It takes the first path of
// every target, then the second, and so on, so that the limit treats them evenly.
//
// Probes connect concurrently, because a dead path takes long to fail. They then
// measure one at a time, so that they do not disturb each other.
func (s *survey) probeAll(ctx context.Context, targets []*target) {
	var (
		running   sync.WaitGroup
		open      = semaphore.NewWeighted(maxOpenProbes)
		measuring = semaphore.NewWeighted(1)
		// A listener limits the probes from each source address.
		bySource = make(map[netip.Addr]*semaphore.Weighted)
		started  int
	)
	mostPaths := 0
	for _, t := range targets {
		mostPaths = max(mostPaths, len(t.paths))
	}
	for i := range mostPaths {
		for _, t := range targets {
			if i >= len(t.paths) || unreachable(&t.paths[i]) {
				continue
			}
			p := &t.paths[i]
			if started == maxProbed {
				addNote(p, "not probed: the limit is %d paths", maxProbed)
				continue
			}
			started++
			if bySource[p.Local] == nil {
				bySource[p.Local] = semaphore.NewWeighted(probe.MaxPerPeer)
			}
			source := bySource[p.Local]
			running.Go(func() {
				withSemaphore(ctx, source, func() {
					withSemaphore(ctx, open, func() { s.probeLatency(ctx, t, p, measuring) })
				})
			})
		}
	}
	running.Wait()
}

// withSemaphore runs f while it holds sem, or not at all if ctx ends first.
func withSemaphore(ctx context.Context, sem *semaphore.Weighted, f func()) {
	if err := sem.Acquire(ctx, 1); err != nil {
		return
	}
	defer sem.Release(1)
	f()
}

// probeLatency probes p, which is one of t's paths. measuring also guards t.greeting
// and t.described.
func (s *survey) probeLatency(ctx context.Context, t *target, p *provider.Path, measuring *semaphore.Weighted) {
	c, err := s.openProbe(ctx, p)
	if err != nil {
		recordProbeFailure(p, err)
		return
	}
	defer c.Close()
	if t.advertisedBy != 0 && c.Listener != t.advertisedBy {
		markUnreachable(p, qos.Measured, errUnconfirmed)
		return
	}
	described, err := askFarEnd(c, p)
	if err != nil {
		recordProbeFailure(p, err)
		return
	}
	withSemaphore(ctx, measuring, func() {
		t.greeting = c.Greeting
		p.Listener = c.Listener
		t.described[p] = described
		latency, err := c.Latency()
		if err != nil {
			recordProbeFailure(p, err)
			return
		}
		p.Reachable = qos.Figure[bool]{Value: true, Source: qos.Measured}
		p.Latency = qos.Figure[time.Duration]{Value: latency, Source: qos.Measured}
	})
}

// recordProbeFailure records what err shows about p. A refusal shows that the path
// works, and a shortage of resources shows nothing.
func recordProbeFailure(p *provider.Path, err error) {
	switch {
	case errors.Is(err, verbs.ErrRejected), errors.Is(err, verbs.ErrProtocol), errors.Is(err, probe.ErrRefused):
		p.Reachable = qos.Figure[bool]{Value: true, Source: qos.Measured}
		addNote(p, "the peer answers, but takes no probe: %v", err)
	case errors.Is(err, verbs.ErrNoMemory), errors.Is(err, verbs.ErrNoQueuePairs):
		addNote(p, "not probed: %v", err)
	default:
		markUnreachable(p, qos.Measured, err)
	}
}

// measureBandwidths measures one path at a time, because paths may share links.
func (s *survey) measureBandwidths(ctx context.Context, paths []provider.Path) {
	measured := 0
	for i := range paths {
		p := &paths[i]
		wanted := s.Probe == ProbeBandwidth || (s.Probe == ProbeUnknownBandwidth && !p.Bandwidth.Known())
		answersProbes := p.Latency.Source == qos.Measured
		if !wanted || !answersProbes || ctx.Err() != nil {
			continue
		}
		if measured == maxBandwidthProbes {
			addNote(p, "bandwidth not measured: the limit is %d paths", maxBandwidthProbes)
			continue
		}
		measured++
		rate, err := s.probeBandwidth(ctx, p)
		if err != nil {
			addNote(p, "bandwidth not measured: %v", err)
			continue
		}
		p.Bandwidth = qos.Figure[qos.Rate]{Value: rate, Source: qos.Measured}
	}
}

func (s *survey) probeBandwidth(ctx context.Context, p *provider.Path) (qos.Rate, error) {
	c, err := s.openProbe(ctx, p)
	if err != nil {
		return 0, err
	}
	defer c.Close()
	return c.Bandwidth()
}
