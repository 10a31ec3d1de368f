package transfer_test

import (
	"context"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
	"github.com/rdmaconn/rdmaconn/transfer"
)

const (
	modelTimeout = 2 * time.Second
	// maxHold is the longest that the network keeps a packet.
	maxHold = 2 * time.Second
)

// A faultyNetwork breaks and mends the rails of a rig at random.
type faultyNetwork struct {
	*rig
	random *rand.Rand
	faults simfabric.Faults
	// mustWork means that one rail is left alone and no host restarts, so that no transfer may fail
	// by itself.
	mustWork bool
	breaks   []int // the rails that may be broken

	// holds has the time for which each rail keeps the packets that it takes.
	mu    sync.Mutex
	holds map[*simfabric.Port]time.Duration
}

func newFaultyRig(t *testing.T, seed uint64, random *rand.Rand) (*rig, *faultyNetwork) {
	rails := 1 + random.IntN(3)
	n := &faultyNetwork{random: random, holds: make(map[*simfabric.Port]time.Duration)}
	n.faults = simfabric.Faults{
		Delay:     time.Duration(1+random.IntN(1<<random.IntN(11))) * time.Microsecond,
		Duplicate: 0.05 * float64(random.IntN(2)),
		Reorder:   0.02 * float64(random.IntN(2)),
	}
	fabric := simfabric.Config{Kind: simtest.Kinds[random.IntN(2)], Seed: seed, Rate: 100 * qos.Mbps, Faults: n.faults}
	n.rig = newRig(t, fabric, rails, modelWorkers*modelPages*modelPage, transfer.Config{FailureTimeout: modelTimeout})
	n.breaks = random.Perm(rails)
	n.mustWork = rails > 1 && random.IntN(2) == 0
	if n.mustWork {
		n.breaks = n.breaks[1:]
	}
	n.Filter(func(p simfabric.Packet) simfabric.Verdict {
		n.mu.Lock()
		defer n.mu.Unlock()
		hold := n.holds[p.From]
		// If the news that a connection has ended came first, it would do the work of a fence.
		return simfabric.Verdict{Delay: hold, Drop: hold > 0 && p.Type == simfabric.DREQ}
	})
	return n.rig, n
}

// start causes faults until stop is called, which mends all and replaces a node whose host has restarted.
func (n *faultyNetwork) start() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	for _, rail := range n.breaks {
		random := rand.New(rand.NewPCG(n.random.Uint64(), 0))
		running.Go(func() {
			for backoff.Sleep(ctx, pause(random)) == nil {
				mend := n.breakRail(rail, random)
				_ = backoff.Sleep(ctx, 4*pause(random)+20*time.Millisecond)
				mend()
			}
		})
	}
	var restarted *end
	if !n.mustWork && n.random.IntN(3) == 0 {
		restarted = []*end{n.owner, n.initiator}[n.random.IntN(2)]
		crash, delay := []func(){restarted.host.Restart, restarted.host.Kill}[n.random.IntN(2)], pause(n.random)
		running.Go(func() {
			_ = backoff.Sleep(ctx, delay)
			crash()
		})
	}
	return func() {
		cancel()
		running.Wait()
		if restarted != nil {
			restarted.replace()
		}
	}
}

func (n *faultyNetwork) breakRail(rail int, random *rand.Rand) (mend func()) {
	port := []*simfabric.Host{n.A, n.A, n.B}[random.IntN(3)].Port(rail)
	link := port.Link()
	switch random.IntN(8) {
	case 0:
		link.Cut()
		return link.Mend
	case 1:
		link.From(port).Cut()
		return link.Mend
	case 2:
		link.Down()
		return link.Up
	case 3:
		lossy := n.faults
		lossy.Loss = 0.2
		link.Impair(lossy)
		return func() { link.Impair(n.faults) }
	}
	setHold := func(d time.Duration) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.holds[port] = d
	}
	setHold(min(50*time.Millisecond+pause(random), maxHold))
	return func() { setHold(0) }
}
