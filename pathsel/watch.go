package pathsel

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// An Update is a change in the paths to a peer.
type Update struct {
	// Paths are all the paths as they are now.
	Paths []provider.Path
	// Added and Removed are the paths that appeared and disappeared. Changed are those
	// whose reachability, route, failure domains or figures differ from what was last
	// reported. A measured figure counts as changed once it has doubled or halved, and
	// a measured latency must also have moved by 100 µs or more.
	Added, Removed, Changed []provider.Path
	// Err is why there are no paths, if there are none.
	Err error
}

// settleTime is the shortest wait between listings. It lets a burst of changes pass,
// and limits the work on a network that keeps changing.
const settleTime = 100 * time.Millisecond

// Watch is [Config.Watch] with the zero Config.
func Watch(ctx context.Context, network, address string) iter.Seq[Update] {
	return new(Config).Watch(ctx, network, address)
}

// Watch yields the paths to address, as [Config.Enumerate] lists them, and then
// each change, until ctx ends or the loop is left. It lists the paths again when the
// system or the fabric announces a change. It also does so every c.Interval, to find
// the failures that nothing announces.
//
// If c or network is invalid, one Update says so and the sequence ends.
func (c *Config) Watch(ctx context.Context, network, address string) iter.Seq[Update] {
	config := *c
	return func(yield func(Update) bool) {
		s, err := config.newSurvey(network, address)
		if err != nil {
			yield(Update{Err: opError(network, err)})
			return
		}
		changed := make(chan struct{}, 1)
		notify := func(c verbs.Change) {
			if c.Kind == verbs.NeighbourChanged {
				return // a busy network has many of these, and probes cause more
			}
			select {
			case changed <- struct{}{}:
			default:
			}
		}
		for _, p := range s.providers {
			stop, err := p.Watch(notify)
			if err == nil { // a provider that cannot be watched is only polled
				defer stop()
			}
		}
		var reported []provider.Path
		for first := true; ; first = false {
			paths, err := s.run(ctx)
			if ctx.Err() != nil {
				return
			}
			u := Update{Paths: paths, Err: opError(network, err)}
			reported = u.compare(reported)
			hasChanges := len(u.Added)+len(u.Removed)+len(u.Changed) > 0
			if (first || hasChanges) && !yield(u) {
				return
			}
			if !waitForChange(ctx, cmp.Or(s.Interval, defaultInterval), changed) {
				return
			}
		}
	}
}

// waitForChange waits until settleTime after a signal on changed, or for interval if
// that is sooner. It reports false if ctx has ended.
func waitForChange(ctx context.Context, interval time.Duration, changed <-chan struct{}) bool {
	if !pause(ctx, interval-settleTime, changed) {
		return false
	}
	if !pause(ctx, settleTime, nil) {
		return false
	}
	// The next listing covers the changes that came during the pause.
	select {
	case <-changed:
	default:
	}
	return true
}

// pause waits for d or for wake, and reports false if ctx has ended.
func pause(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-ctx.Done():
	case <-timer.C:
	case <-wake:
	}
	return ctx.Err() == nil
}

// compare fills in how u.Paths differ from the paths last reported. It returns what to
// compare the next listing with. An unchanged path keeps its reported figures there, so
// that a slow drift is reported in the end.
func (u *Update) compare(reported []provider.Path) []provider.Path {
	type key struct {
		provider    provider.Provider
		iface, name string
	}
	keyOf := func(p *provider.Path) key { return key{p.Provider, p.Interface, p.String()} }
	before := make(map[key]*provider.Path, len(reported))
	for i := range reported {
		before[keyOf(&reported[i])] = &reported[i]
	}
	next := slices.Clone(u.Paths)
	for i := range next {
		p := &next[i]
		k := keyOf(p)
		switch was := before[k]; {
		case was == nil:
			u.Added = append(u.Added, *p)
		case differs(was, p):
			u.Changed = append(u.Changed, *p)
		default:
			*p = *was
		}
		delete(before, k)
	}
	for i := range reported {
		if before[keyOf(&reported[i])] != nil {
			u.Removed = append(u.Removed, reported[i])
		}
	}
	return next
}

// latencyNoise is the smallest change in a measured latency that Watch reports.
const latencyNoise = 100 * time.Microsecond

func differs(a, b *provider.Path) bool {
	return routeChanged(a.InfiniBand, b.InfiniBand) ||
		a.Reachable != b.Reachable ||
		a.MTU != b.MTU ||
		a.Listener != b.Listener ||
		!slices.Equal(a.Components, b.Components) ||
		figureChanged(a.Bandwidth, b.Bandwidth, 0) ||
		figureChanged(a.Latency, b.Latency, latencyNoise)
}

func routeChanged(a, b *provider.InfiniBandPath) bool {
	if a == nil || b == nil {
		return false
	}
	return !slices.Equal(a.Forward, b.Forward) || !slices.Equal(a.Return, b.Return)
}

// figureChanged reports whether a figure has changed. Measurements vary, so two of them
// must differ by a factor of two and by at least noise.
func figureChanged[T qos.Rate | time.Duration](a, b qos.Figure[T], noise T) bool {
	if a.Source != qos.Measured || b.Source != qos.Measured {
		return a != b
	}
	low, high := min(a.Value, b.Value), max(a.Value, b.Value)
	return high > low && high >= 2*low && high-low >= noise
}
