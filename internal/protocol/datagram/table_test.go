package datagram

import (
	"context"
	"flag"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

var scripts = flag.Int("scripts", 60, "the number of seeded scripts for FuzzTable")

// requireConsistent checks that the table's indexes agree with its entries.
func (n *node) requireConsistent(t *testing.T) {
	n.mu.Lock()
	defer n.mu.Unlock()
	var peers, listed, senders, atHosts int
	for remote, entries := range n.peers {
		for _, p := range entries {
			require.Equal(t, remote, p.addr.remote)
			require.Equal(t, p.connected(), p.reportedConnected)
			peers++
			if p.lru != nil {
				listed++
			}
			if p.sender != (senderKey{}) {
				senders++
				require.Same(t, p, n.senders[p.sender])
			}
		}
	}
	for _, h := range n.hosts {
		atHosts += h.peers
	}
	require.Equal(t, peers, n.counters.Peers)
	require.Equal(t, peers, atHosts)
	require.Equal(t, listed, n.unused.Len()+n.used.Len())
	require.Len(t, n.senders, senders)
	require.LessOrEqual(t, peers, n.cfg.MaxPeers)
	require.LessOrEqual(t, len(n.links), n.counters.Connections)
	require.LessOrEqual(t, n.counters.Connections, n.cfg.MaxConnections)
}

// FuzzTable runs a script of calls, faults and wrong adverts on three tables. After
// the faults, each table must reach the next, and closing must free every queue pair.
func FuzzTable(f *testing.F) {
	for seed := range testsize.Count(*scripts) {
		script := make([]byte, 120)
		_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(script) // it never fails
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		if len(script) < 2 || len(script) > 400 {
			return
		}
		synctest.Test(t, func(t *testing.T) { runScript(t, script) })
	})
}

// runScript takes the kind of fabric from the first byte and the policies from the
// second. Each later pair of bytes is an action, and then its node and argument.
func runScript(t *testing.T, script []byte) {
	f, a, b := simfabric.Pair(simfabric.Config{
		Kind:   simfabric.Kind(script[0] % 2),
		Faults: simfabric.Faults{Delay: 10 * time.Microsecond},
	}, 1)
	defer f.Close()
	hosts := []*simfabric.Host{a, b, b}
	var nodes [3]*node
	for i := range nodes {
		nodes[i] = startNode(t, hosts[i], uint16(1+i), Policy(script[1]>>(2*i)%4))
		defer func() { nodes[i].stop() }()
	}
	var writers sync.WaitGroup
	for step := range slices.Chunk(script[2:], 2) {
		if len(step) < 2 {
			break
		}
		i, arg := int(step[1]%3), step[1]/3
		n, peer, port := nodes[i], nodes[arg%3], hosts[i].Port(0)
		switch step[0] % 16 {
		default:
			writers.Go(func() { _ = n.Write(make([]byte, int(arg)*int(arg)), peer.addr()) })
		case 0:
			n.Forget(peer.addr())
		case 1:
			n.Confirm(peer.addr())
		case 2:
			port.Device().LimitQueuePairs(-1)
			n.stop()
			nodes[i] = startNode(t, hosts[i], uint16(1+i), Policy(arg%4))
		case 3:
			port.Device().LimitQueuePairs(int(arg%5) - 1)
		case 4:
			port.Link().Cut()
			time.AfterFunc(time.Duration(arg)*100*time.Millisecond, port.Link().Mend)
		case 5:
			if port.LID() != 0 {
				port.ChangeLID()
			}
		case 6:
			wrong := peer.socket.advert()
			wrong.instance ^= uint32(arg & 1)
			wrong.qpn ^= uint32(arg & 2)
			wrong.linkPort ^= uint16(arg & 4)
			n.socket.answerRequest(peer.socket.addr, wrong.marshal())
		case 7, 8:
			time.Sleep(time.Duration(arg) * 3 * time.Microsecond)
		case 9:
			time.Sleep(time.Duration(arg) * 50 * time.Millisecond)
		}
		n.requireConsistent(t)
	}
	writers.Wait()
	a.Port(0).Device().LimitQueuePairs(-1)
	b.Port(0).Device().LimitQueuePairs(-1)
	time.Sleep(30 * time.Second)

	for i, n := range nodes {
		to := nodes[(i+1)%3]
		ctx, cancel := context.WithTimeout(t.Context(), n.cfg.Timeout())
		var err error
		before := to.Counters().Received
		for to.Counters().Received == before {
			require.NoError(t, ctx.Err(), "node %d does not reach the next: %v", i, err)
			err = n.Write(nil, to.addr())
			if isShortage(err) {
				break // its two connections may be in use
			}
			time.Sleep(200 * time.Millisecond)
		}
		cancel()
		n.requireConsistent(t)
	}
	for _, n := range nodes {
		n.stop()
		require.Zero(t, n.Counters().Connections)
	}
	require.NoError(t, closing.Wait(t.Context()))
	require.Zero(t, a.Port(0).Device().QueuePairs()+b.Port(0).Device().QueuePairs())
}
