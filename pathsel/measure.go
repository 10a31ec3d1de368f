package pathsel

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	// maxProbed is the most paths probed for the given addresses, and again for
	// the advertised ones.
	maxProbed = 256
	// maxFilled is the most paths whose bandwidth is measured.
	maxFilled = 32
	// maxOpen is the most probes open at once.
	maxOpen = 32
)

var errUnconfirmed = fmt.Errorf("%w: the listener that advertised the address did not answer there", verbs.ErrUnreachable)

func giveUpOn(p *provider.Path, source qos.Source, why error) {
	p.Reachable, p.Err = qos.Figure[bool]{Source: source}, why
}

func note(p *provider.Path, format string, args ...any) {
	p.Notes = append(p.Notes, fmt.Sprintf(format, args...))
}

func (s *survey) dial(ctx context.Context, p *provider.Path) (*probe.Client, error) {
	return probe.Dial(ctx, p.Provider.(verbs.Provider), *p, verbs.Options{Class: s.Class, FailureTimeout: s.timeout()})
}

// probeAll probes the first path of every lead, then the second, and so on.
// Probes connect side by side, since a dead path takes long, and then measure one
// at a time.
func (s *survey) probeAll(ctx context.Context, leads []*lead) {
	var (
		running  sync.WaitGroup
		open     = semaphore.NewWeighted(maxOpen)
		turn     = semaphore.NewWeighted(1)
		bySource = make(map[netip.Addr]*semaphore.Weighted)
		budget   = maxProbed
	)
	for i, more := 0, true; more; i++ {
		more = false
		for _, l := range leads {
			if i >= len(l.paths) {
				continue
			}
			more = true
			p := &l.paths[i]
			if unreachable(p) {
				continue
			}
			if budget--; budget < 0 {
				note(p, "not probed: the limit is %d paths", maxProbed)
				continue
			}
			if bySource[p.Local] == nil {
				bySource[p.Local] = semaphore.NewWeighted(probe.MaxPerPeer)
			}
			source := bySource[p.Local]
			running.Go(func() {
				holding(ctx, source, func() {
					holding(ctx, open, func() { s.probe(ctx, l, p, turn) })
				})
			})
		}
	}
	running.Wait()
}

// holding runs f while it holds sem, or not at all if ctx ends first.
func holding(ctx context.Context, sem *semaphore.Weighted, f func()) {
	if sem.Acquire(ctx, 1) == nil {
		defer sem.Release(1)
		f()
	}
}

func (s *survey) probe(ctx context.Context, l *lead, p *provider.Path, turn *semaphore.Weighted) {
	c, err := s.dial(ctx, p)
	if err != nil {
		judge(p, err)
		return
	}
	defer c.Close()
	if l.vouchedBy != 0 && c.Listener != l.vouchedBy {
		giveUpOn(p, qos.Measured, errUnconfirmed)
		return
	}
	holding(ctx, turn, func() {
		l.greeting, p.Listener = c.Greeting, c.Listener
		latency, err := c.Latency()
		if err != nil {
			judge(p, err)
			return
		}
		p.Reachable = qos.Figure[bool]{Value: true, Source: qos.Measured}
		p.Latency = qos.Figure[time.Duration]{Value: latency, Source: qos.Measured}
	})
}

// judge records what a probe's failure says about its path.
func judge(p *provider.Path, err error) {
	switch {
	case errors.Is(err, verbs.ErrRejected), errors.Is(err, verbs.ErrProtocol), errors.Is(err, probe.ErrRefused):
		p.Reachable = qos.Figure[bool]{Value: true, Source: qos.Measured}
		note(p, "the peer answers, but takes no probe: %v", err)
	case errors.Is(err, verbs.ErrNoMemory), errors.Is(err, verbs.ErrNoQueuePairs):
		note(p, "not probed: %v", err)
	default:
		giveUpOn(p, qos.Measured, err)
	}
}

// measureBandwidths fills one path at a time, since paths share links.
func (s *survey) measureBandwidths(ctx context.Context, paths []provider.Path) {
	budget := maxFilled
	for i := range paths {
		p := &paths[i]
		wanted := s.Probe == ProbeBandwidth || s.Probe == ProbeUnknownBandwidth && !p.Bandwidth.Known()
		if !wanted || p.Latency.Source != qos.Measured || ctx.Err() != nil {
			continue
		}
		if budget--; budget < 0 {
			note(p, "bandwidth not measured: the limit is %d paths", maxFilled)
		} else if rate, err := s.bandwidth(ctx, p); err != nil {
			note(p, "bandwidth not measured: %v", err)
		} else {
			p.Bandwidth = qos.Figure[qos.Rate]{Value: rate, Source: qos.Measured}
		}
	}
}

func (s *survey) bandwidth(ctx context.Context, p *provider.Path) (qos.Rate, error) {
	c, err := s.dial(ctx, p)
	if err != nil {
		return 0, err
	}
	defer c.Close()
	return c.Bandwidth()
}
