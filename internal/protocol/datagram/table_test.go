package datagram

import (
	"context"
	"flag"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

var scripts = flag.Int("scripts", 60, "the number of seeded scripts for FuzzTable")

// A node is a table with one socket, which a test may replace.
type node struct {
	*Table
	socket  *Socket
	serving sync.WaitGroup
}

func startNode(t *testing.T, h *simfabric.Host, port uint16, policy Policy) *node {
	n := &node{Table: New(Config{
		MaxPeers: 2, Policy: policy, MaxConnections: 2, MaxBackoff: 2 * time.Second, HoldDown: time.Second,
	})}
	var err error
	n.socket, err = n.Bind(h.Providers()[0].(verbs.Provider), netip.AddrPortFrom(h.Port(0).Addr(), port))
	require.NoError(t, err)
	n.serving.Go(func() { _ = n.socket.Serve() })
	n.serving.Go(func() {
		for buf := make([]byte, MaxMessage); n.Err() == nil; {
			_, _, _ = n.Read(buf)
		}
	})
	return n
}

func (n *node) stop() {
	_ = n.Close(func() { n.socket.Close(); n.serving.Wait() }) // a fault may have cost messages
}

func (n *node) addr() *Addr {
	a := At(n.socket.addr)
	return &a
}

// requireSound checks that the table's indexes agree with its entries.
func (n *node) requireSound(t *testing.T) {
	n.mu.Lock()
	defer n.mu.Unlock()
	var peers, listed, senders, atHosts int
	for remote, entries := range n.peers {
		for _, p := range entries {
			require.Equal(t, remote, p.addr.remote)
			require.Equal(t, p.connected(), p.reported)
			if peers++; p.order != nil {
				listed++
			}
			if p.sender != (sender{}) {
				senders++
				require.Same(t, p, n.senders[p.sender])
			}
		}
	}
	for _, h := range n.hosts {
		atHosts += h.peers
	}
	require.Equal(t, [4]int{peers, peers, listed, senders},
		[4]int{n.counters.Peers, atHosts, n.strangers.Len() + n.regulars.Len(), len(n.senders)})
	require.LessOrEqual(t, peers, n.cfg.MaxPeers)
	require.LessOrEqual(t, len(n.links), n.counters.Connections)
	require.LessOrEqual(t, n.counters.Connections, n.cfg.MaxConnections)
}

// FuzzTable runs a script of calls, faults and odd adverts on three tables. When
// the faults end every table must reach the others, and free all that it took.
func FuzzTable(f *testing.F) {
	for seed := range *scripts {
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

func runScript(t *testing.T, script []byte) {
	f, a, b := simfabric.Pair(simfabric.Config{Kind: simfabric.Kind(script[0] % 2), Faults: simfabric.Faults{Delay: 10 * time.Microsecond}}, 1)
	defer f.Close()
	hosts := []*simfabric.Host{a, b, b}
	var nodes [3]*node
	for i := range nodes {
		nodes[i] = startNode(t, hosts[i], uint16(1+i), Policy(script[1]>>(2*i)%4))
		defer func() { nodes[i].stop() }()
	}
	var writers sync.WaitGroup
	for script = script[2:]; len(script) >= 2; script = script[2:] {
		i, arg := int(script[1]%3), script[1]/3
		n, peer, port := nodes[i], nodes[arg%3], hosts[i].Port(0)
		switch script[0] % 16 {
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
			odd := peer.socket.advert()
			odd.instance, odd.qpn, odd.linkPort = odd.instance^uint32(arg&1), odd.qpn^uint32(arg&2), odd.linkPort^uint16(arg&4)
			n.socket.answer(peer.socket.addr, odd.marshal())
		case 7, 8:
			time.Sleep(time.Duration(arg) * 3 * time.Microsecond)
		case 9:
			time.Sleep(time.Duration(arg) * 50 * time.Millisecond)
		}
		n.requireSound(t)
	}
	writers.Wait()
	a.Port(0).Device().LimitQueuePairs(-1)
	b.Port(0).Device().LimitQueuePairs(-1)
	time.Sleep(30 * time.Second)

	for i, n := range nodes {
		to := nodes[(i+1)%3]
		ctx, cancel := context.WithTimeout(t.Context(), n.cfg.Timeout())
		var err error
		for before := to.Counters().Received; to.Counters().Received == before; time.Sleep(200 * time.Millisecond) {
			require.NoError(t, ctx.Err(), "node %d does not reach the next: %v", i, err)
			if err = n.Write(nil, to.addr()); isShortage(err) {
				break // its two connections may be in use
			}
		}
		cancel()
		n.requireSound(t)
	}
	for _, n := range nodes {
		n.stop()
		require.Zero(t, n.Counters().Connections)
	}
	require.Zero(t, a.Port(0).Device().QueuePairs()+b.Port(0).Device().QueuePairs())
}
