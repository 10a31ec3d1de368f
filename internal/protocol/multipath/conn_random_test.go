package multipath_test

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

var seeds = flag.Int("seeds", defaultSeeds, "number of seeds for TestRandomCuts")

const randomTimeout = 2 * time.Second

// A fault breaks one path, and returns what mends it.
type fault func() (mend func())

// A scenario is one seeded run.
type scenario struct {
	*rig
	rng *rand.Rand
	// faults has the ways to break each path.
	faults [][]fault
}

// silentFaults is how many linkFaults gives. They come first in every path's list.
const silentFaults = 3

func linkFaults(l *simfabric.Link, end simfabric.Node) []fault {
	return []fault{
		func() func() { l.Cut(); return l.Mend },
		func() func() { l.From(end).Cut(); return l.Mend },
		func() func() { l.To(end).Cut(); return l.Mend },
	}
}

func newScenario(t *testing.T, seed uint64) *scenario {
	rng := rand.New(rand.NewPCG(seed, 0))
	cfg := simfabric.Config{Kind: simfabric.Kind(rng.IntN(2)), Seed: seed, Faults: simfabric.Faults{
		Delay: time.Duration(rng.IntN(300)) * time.Microsecond, Loss: 0.01 * float64(rng.IntN(4)/3),
	}}
	plan := conn.PathPlan{Stripe: rng.IntN(2) == 0}
	c := &scenario{rng: rng}
	if seed%4 == 0 {
		c.overSpines(t, cfg, plan)
	} else {
		c.rig = newRig(t, cfg, 2+rng.IntN(2), plan)
		for i := range c.a.Ports() {
			port := [...]*simfabric.Host{c.a, c.b}[rng.IntN(2)].Port(i)
			c.faults = append(c.faults, append(linkFaults(port.Link(), port),
				func() func() { port.Link().Down(); return port.Link().Up },
				func() func() { port.Device().Remove(); return port.Device().Restore }))
		}
	}
	c.Dialer.FailureTimeout, c.Listen.FailureTimeout = randomTimeout, randomTimeout
	c.Dialer.MaxWindow = (16 << 10) << (2 * rng.IntN(5))
	return c
}

// overSpines makes an InfiniBand subnet in which one port at each host has a path
// over each of two spines.
func (c *scenario) overSpines(t *testing.T, cfg simfabric.Config, plan conn.PathPlan) {
	cfg.Kind, cfg.LMC = simfabric.InfiniBand, 1
	f := simfabric.FatTree(cfg, 2, 2)
	t.Cleanup(f.Close)
	c.rig = &rig{Fabric: f, a: f.Host("a"), b: f.Host("b")}
	c.a.AddDevice().AddPort(f.Switch("leaf1"))
	address := netip.AddrPortFrom(c.b.AddDevice().AddPort(f.Switch("leaf2")).Addr(), 7471).String()
	all, err := (&pathsel.Config{Providers: c.a.Providers(), Probe: pathsel.ProbeNothing}).Enumerate(t.Context(), "ib", address)
	require.NoError(t, err)
	for _, path := range all {
		if name := path.InfiniBand.Forward[1].Name; name == path.InfiniBand.Return[1].Name {
			spine := f.Switch(name)
			plan.Paths = append(plan.Paths, path)
			c.faults = append(c.faults, append(linkFaults(spine.LinkTo(f.Switch("leaf1")), spine),
				func() func() { spine.Cut(); return spine.Mend }))
		}
	}
	require.Len(t, plan.Paths, 2)
	plan.Together = true
	c.Setup = conntest.Setup{
		Network: "ib", Address: address, Listen: conn.ListenConfig{Providers: c.b.Providers()},
		Dialer: conn.Dialer{Providers: c.a.Providers(), Paths: planner(func(context.Context, conn.PathRequest) (conn.PathPlan, error) {
			return conn.PathPlan{Paths: append([]provider.Path(nil), plan.Paths...), Together: true, Stripe: plan.Stripe}, nil
		})},
	}
}

// upTo returns a time of any order of magnitude up to most.
func upTo(rng *rand.Rand, most time.Duration) time.Duration {
	return time.Duration(rng.Int64N(int64(most) >> rng.IntN(10)))
}

// injectFaults breaks paths until ctx ends. No outage of all paths lasts long enough
// for the connection to fail.
func (c *scenario) injectFaults(ctx context.Context) {
	pause := func(d time.Duration) {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	outage := func(most time.Duration, paths ...[]fault) {
		for _, ways := range paths {
			mend := ways[c.rng.IntN(len(ways))]()
			defer mend()
		}
		pause(upTo(c.rng, most))
	}
	for ctx.Err() == nil {
		pause(upTo(c.rng, 100*time.Millisecond))
		switch victim := c.faults[c.rng.IntN(len(c.faults))]; c.rng.IntN(4) {
		case 0: // flapping
			for range 2 + c.rng.IntN(6) {
				outage(60*time.Millisecond, victim)
				pause(upTo(c.rng, 60*time.Millisecond))
			}
		case 1:
			outage(randomTimeout/4, c.faults...)
		default:
			outage(2*randomTimeout, victim)
		}
		// A path has to be dialed again before it can take over from another.
		pause(randomTimeout / 2)
	}
}

// A timedCutter adds short silent cuts to those of injectFaults: during a join,
// in the middle of data, and during Close.
type timedCutter struct {
	sync.Mutex
	rng       *rand.Rand
	paths     [][]fault
	requests  int // the connection requests seen; the second is the first join
	countdown int // the packets left until the next cut during a join
	sum       *coverage
}

func (s *timedCutter) cut() {
	mend := s.paths[s.rng.IntN(2)][s.rng.IntN(silentFaults)]()
	time.AfterFunc(time.Duration(s.rng.Int64N(int64(randomTimeout/10))), mend)
}

func (s *timedCutter) filter(p simfabric.Packet) simfabric.Verdict {
	s.Lock()
	defer s.Unlock()
	if p.Type == simfabric.REQ {
		s.requests++
		if s.requests == 2 || (s.requests > 2 && s.rng.IntN(4) == 0) {
			s.countdown = 1 + s.rng.IntN(12)
		}
	}
	s.countdown--
	if s.countdown == 0 {
		s.sum.cutJoins.Add(1)
		s.cut()
	} else if len(p.Payload) > 1000 && s.rng.IntN(40) == 0 {
		s.cut()
	}
	return simfabric.Verdict{}
}

// atClose cuts a path a little before or after the first frames of a Close.
func (s *timedCutter) atClose() {
	s.Lock()
	defer s.Unlock()
	s.sum.cutCloses.Add(1)
	if s.rng.IntN(2) == 0 {
		s.cut()
		return
	}
	time.AfterFunc(upTo(s.rng, 2*time.Millisecond), func() {
		s.Lock()
		defer s.Unlock()
		s.cut()
	})
}

// A peerEnd is one end of a run.
type peerEnd struct {
	*conn.Conn
	sends, got                  []byte
	readErr, writeErr, closeErr error
}

// run writes and reads at an uneven pace, and closes. An end that does not
// half-close reads just the bytes that it expects.
func (end *peerEnd) run(seed uint64, expect int, halfClose bool, closing func()) {
	var wg sync.WaitGroup
	wg.Go(func() {
		rng := rand.New(rand.NewPCG(seed, 1))
		for rest := end.sends; len(rest) > 0 && end.writeErr == nil; time.Sleep(upTo(rng, 700*time.Millisecond)) {
			var n int
			n, end.writeErr = end.Write(rest[:min(len(rest), 1+rng.IntN(400_000>>rng.IntN(6)))])
			rest = rest[n:]
		}
		if halfClose && end.writeErr == nil {
			end.writeErr = end.CloseWrite()
		}
	})
	rng, buf := rand.New(rand.NewPCG(seed, 2)), make([]byte, 64<<10)
	for end.readErr == nil && (halfClose || len(end.got) < expect) {
		var n int
		n, end.readErr = end.Read(buf[:1+rng.IntN(len(buf))])
		end.got = append(end.got, buf[:n]...)
		if rng.IntN(8) == 0 {
			time.Sleep(upTo(rng, 100*time.Millisecond))
		}
	}
	wg.Wait()
	closing()
	end.closeErr = end.Close()
}

// coverage counts what the seeds have exercised.
type coverage struct{ runs, resent, rejoined, cutJoins, cutCloses, lost atomic.Int64 }

func runSeed(t *testing.T, seed uint64, sum *coverage) {
	sum.runs.Add(1)
	c := newScenario(t, seed)
	rng := rand.New(rand.NewPCG(seed, 3))
	l := c.Listener(t)

	cutter := &timedCutter{rng: rand.New(rand.NewPCG(seed, 4)), paths: c.faults, sum: sum}
	c.Filter(cutter.filter)
	ctx, stopFaults := context.WithCancel(t.Context())
	var injector sync.WaitGroup
	injector.Go(func() { c.injectFaults(ctx) })
	defer injector.Wait()
	defer stopFaults()

	address := netip.AddrPortFrom(c.b.Port(0).Addr(), l.Addr().(*net.TCPAddr).AddrPort().Port()).String()
	dialed, err := c.Dialer.Dial("rdma", address)
	for ; err != nil; dialed, err = c.Dialer.Dial("rdma", address) {
		time.Sleep(randomTimeout) // a fault may fail a dial
	}
	defer dialed.Close()
	ends := [2]*peerEnd{{Conn: dialed.(*conn.Conn)}, {Conn: conntest.Accept(t, l)}}
	for i, end := range ends {
		end.sends = conntest.Bytes(byte(seed)+byte(i), rng.IntN(600_000>>rng.IntN(4)))
	}

	// In some runs the whole network is cut for good.
	lastingCut := seed%10 == 1
	if lastingCut {
		defer time.AfterFunc(upTo(rng, time.Second), func() {
			c.Filter(func(simfabric.Packet) simfabric.Verdict { return simfabric.Verdict{Drop: true} })
		}).Stop()
	}
	halfCloser := rng.IntN(3) // 0 or 1 is that end, and 2 is both
	var wg sync.WaitGroup
	for i, end := range ends {
		wg.Go(func() {
			end.run(seed+uint64(i)<<32, len(ends[1-i].sends), halfCloser != 1-i, cutter.atClose)
		})
	}
	wg.Wait()

	for i, end := range ends {
		peer := ends[1-i]
		assert.True(t, bytes.HasPrefix(peer.sends, end.got), "end %d read bytes that were not sent", i)
		reportedComplete := end.readErr == io.EOF || peer.closeErr == nil
		if (reportedComplete && peer.writeErr == nil) || !lastingCut {
			assert.Len(t, end.got, len(peer.sends), "end %d: %v", i, end.readErr)
		}
		for _, err := range []error{end.readErr, end.writeErr, end.closeErr} {
			if err != nil && err != io.EOF {
				assert.True(t, lastingCut, "end %d: %v", i, err)
				assert.ErrorIs(t, err, conn.ErrPeerLost)
				sum.lost.Add(1)
			}
		}
		for _, p := range end.Info().Paths {
			sum.resent.Add(p.BytesResent)
			sum.rejoined.Add(int64(p.Rejoins))
		}
	}
}

func TestRandomCuts(t *testing.T) {
	const enoughSeeds = 100
	var sum coverage
	for seed := range uint64(testsize.Count(*seeds)) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { runSeed(t, seed, &sum) })
		})
	}
	t.Logf("%d bytes sent again, %d paths joined again, %d cuts during a join, %d during Close, %d calls failed by a lasting cut",
		sum.resent.Load(), sum.rejoined.Load(), sum.cutJoins.Load(), sum.cutCloses.Load(), sum.lost.Load())
	if sum.runs.Load() >= enoughSeeds {
		for _, n := range []*atomic.Int64{&sum.resent, &sum.rejoined, &sum.cutJoins, &sum.cutCloses, &sum.lost} {
			require.Positive(t, n.Load(), "the seeds missed a kind of trouble")
		}
	}
}
