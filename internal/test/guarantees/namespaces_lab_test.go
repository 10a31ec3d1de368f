//go:build lab

package guarantees

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

var inGuest = flag.Bool("in-guest", false, "build the namespaces in a guest, whose kernel adds bonds and VLANs")

const (
	namespaceSeeds = 12
	listenPort     = 7471
	vethGbps       = 10
	// A stream that depends on a cut port never recovers, so this can be long.
	namespaceTimeout = 20 * time.Second
)

// The events that a seed reports from its own process, to be counted.
const (
	granted          = "granted at once"
	remedied         = "granted after the remedy"
	refused          = "refused with no remedy"
	survived         = "fault survived"
	bandwidthGranted = "bandwidth granted"
)

func TestLabRandomNamespaces(t *testing.T) {
	seeds := namespaceSeeds * *scale
	var mu sync.Mutex
	counts := map[string]int{}
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			t.Parallel()
			var output string
			if isolate(t, lab.KeepOutput(&output), lab.Args(fmt.Sprintf("-scale=%d -in-guest=%t", *scale, *inGuest))) {
				testNamespaces(t, seed)
			}
			mu.Lock()
			defer mu.Unlock()
			for _, event := range regexp.MustCompile(`event: (.*)`).FindAllStringSubmatch(output, -1) {
				counts[event[1]]++
			}
		})
	}
	if !allSeedsRan() {
		return
	}
	t.Cleanup(func() {
		t.Logf("%d seeds: %v", seeds, counts)
		for _, event := range []string{granted, remedied, refused, bandwidthGranted} {
			assert.GreaterOrEqual(t, counts[event], seeds/namespaceSeeds, event)
		}
	})
}

func isolate(t *testing.T, options ...lab.Option) bool {
	if *inGuest {
		return lab.IsolateInGuest(t, 1, options...)
	}
	return lab.Isolate(t, options...)
}

// A trial is the test of one plan.
type trial struct {
	testbed
	t       *testing.T
	random  *rand.Rand
	network string
	target  string
	config  pathsel.Config
}

func testNamespaces(t *testing.T, seed uint64) {
	network := []string{"iwarp", "roce"}[seed%2]
	if lab.Role() == "listener" {
		config := conn.ListenConfig{Backend: provider.Software, FailureTimeout: namespaceTimeout}
		l, err := config.Listen(t.Context(), network, fmt.Sprint(":", listenPort))
		require.NoError(t, err)
		fmt.Println("listening")
		serveEcho(l)
		return
	}
	r := rand.New(rand.NewPCG(seed, 1))
	p := newPlan(r, *inGuest)
	defer func() {
		if t.Failed() {
			t.Logf("on software %s: %v", network, p)
		}
	}()
	tr := trial{testbed: build(t, p), t: t, random: r, network: network}
	tr.target = netip.AddrPortFrom(p.addrs(1)[0], listenPort).String()
	tr.config.Addrs = pick(r, nil, p.addrs(1))
	// A veth has no true speed. Each counts as a port that one path can fill.
	tr.config.Figures = []pathsel.Figures{{Bandwidth: vethGbps * qos.Gbps}}
	tr.config.Timeout = 3 * time.Second
	if *inGuest {
		tr.config.Timeout *= 3
	}
	lab.Host.Spawn(t, "listener", lab.Wrap(tr.ends[1].enter()), lab.Args(fmt.Sprint("-scale=", *scale))).WaitFor("listening")

	if r.IntN(2) == 0 {
		tr.warmNeighbours()
	}
	tr.run()
}

func (tr *trial) report(event string) { tr.t.Log("event:", event) }

func (tr *trial) run() {
	need := qos.Requirements{Survive: qos.Port}
	chosen, refusal := pathsel.Select(tr.list(), need)
	if refusal == nil {
		tr.report(granted)
		tr.survive(chosen)
		return
	}
	if !tr.applyRemedy(refusal.Error()) {
		require.False(tr.t, tr.cabledForRedundancy(), "settings could mend this, and none are given: %v", refusal)
		tr.report(refused)
		return
	}
	tr.t.Log("applied the remedy of:", refusal)
	chosen, err := pathsel.Select(tr.list(), need)
	require.NoError(tr.t, err, "after the remedy")
	tr.report(remedied)
	tr.survive(chosen)
}

// list returns the paths, after it has checked the bandwidths that they are granted.
func (tr *trial) list() []provider.Path {
	paths, err := tr.config.Enumerate(tr.t.Context(), tr.network, tr.target)
	require.NoError(tr.t, err)
	if tr.switches == 1 {
		chosen, err := pathsel.Select(paths, qos.Requirements{Survive: qos.Switch})
		require.Error(tr.t, err, "there is one switch, and its failure is to be survived by%v", pathList(chosen))
	}
	for ports := qos.Rate(2); ; ports++ {
		need := qos.Requirements{MinBandwidth: ports * vethGbps * qos.Gbps}
		chosen, err := pathsel.Select(paths, need)
		if err != nil {
			return paths
		}
		require.GreaterOrEqual(tr.t, tr.trace(chosen).bandwidth(), need.MinBandwidth, "%v was granted:%v", need, pathList(chosen))
		tr.report(bandwidthGranted)
	}
}

// applyRemedy runs the commands in the text of a refusal, and reports whether it has any.
func (tr *trial) applyRemedy(refusal string) (found bool) {
	side := 0
	for line := range strings.Lines(refusal) {
		switch {
		case strings.HasPrefix(line, "\ton this host"):
			side = 0
		case strings.HasPrefix(line, "\ton the peer"):
			side = 1
		case strings.HasPrefix(line, "\t\t"):
			tr.ends[side].run("%s", tr.fillInGateway(side, line))
			found = true
		}
	}
	return found
}

// fillInGateway does what an operator has to where a command says GATEWAY.
func (tr *trial) fillInGateway(side int, command string) string {
	words := strings.Fields(command)
	f := ipv4
	if slices.Contains(words, string(ipv6)) || strings.Contains(command, "::") {
		f = ipv6
	}
	for _, i := range tr.hosts[side].interfaces {
		if tr.routed && slices.Contains(words, i.name) {
			return strings.ReplaceAll(command, "GATEWAY", i.gateway(f).String())
		}
	}
	return command
}

// dial takes exactly the given paths, so that no new listing can make up for a wrong one.
func (tr *trial) dial(paths ...provider.Path) *conn.Conn {
	d := conn.Dialer{Paths: pathsel.Use(paths...), FailureTimeout: namespaceTimeout}
	c, err := d.Dial(tr.network, tr.target)
	require.NoError(tr.t, err, "dialing%v", pathList(paths))
	require.NoError(tr.t, c.SetDeadline(time.Now().Add(lab.Patience)))
	return c.(*conn.Conn)
}

// trace sends on each path in turn, and sees which ports' counters move.
func (tr *trial) trace(paths []provider.Path) pathSet {
	const size = 128 << 10 // well above all other traffic
	edges := map[string]*[2]edge{}
	var set pathSet
	for _, p := range paths {
		c := tr.dial(p)
		before := tr.portCounters()
		require.NoError(tr.t, conntest.Echo(c, make([]byte, size)))
		require.NoError(tr.t, c.Close())
		after := tr.portCounters()

		var seen trace
		for side, h := range tr.hosts {
			for _, port := range h.ports {
				if edges[port.plug] == nil {
					edges[port.plug] = &[2]edge{{gbps: vethGbps}, {gbps: vethGbps}}
				}
				for direction := range seen.routes {
					// What goes to the listener is taken from host a and given to host b.
					counter := side ^ direction
					if after[port.plug][counter]-before[port.plug][counter] >= size {
						seen.routes[direction] = append(seen.routes[direction], &edges[port.plug][direction])
					}
				}
			}
		}
		for _, r := range seen.routes {
			require.GreaterOrEqual(tr.t, len(r), 2, "%v was not seen at a port of each host", p)
		}
		set = append(set, &seen)
	}
	return set
}

// survive makes each port of each host fail in turn, in each way.
func (tr *trial) survive(chosen pathList) {
	for side, h := range tr.hosts {
		for _, p := range h.ports {
			for _, fault := range tr.faults(p) {
				tr.surviveFault(chosen, side, p, fault)
			}
		}
	}
	// This comes last, since an interface that is set down loses its routes for good.
	side := tr.random.IntN(2)
	p := pick(tr.random, tr.hosts[side].ports...)
	setDown := func() { tr.ends[side].run("ip link set %s down", p.name) }
	tr.surviveFault(chosen, side, p, fault{"set down", setDown, func() {}})
}

func (tr *trial) surviveFault(chosen pathList, side int, p port, f fault) {
	const cold, warm, flushed = "cold", "warm", "flushed after the dial"
	caches := pick(tr.random, cold, warm, flushed)
	switch caches {
	case cold:
		tr.flushNeighbours()
	case warm:
		tr.warmNeighbours()
	}
	c := tr.dial(chosen...)
	defer c.Close()
	if caches == flushed {
		tr.flushNeighbours()
	}

	// Data flows from before the fault until a whole echo has begun and ended after it.
	data := conntest.Bytes(byte(tr.random.Int()), 32<<10)
	require.NoError(tr.t, conntest.Echo(c, data))
	failed, echoed := make(chan struct{}), make(chan error, 1)
	go func() {
		for {
			select {
			case <-failed:
				echoed <- conntest.Echo(c, data)
				return
			case <-time.After(time.Millisecond):
				if err := conntest.Echo(c, data[:4096]); err != nil {
					echoed <- err
					return
				}
			}
		}
	}()
	f.do()
	close(failed)
	require.NoError(tr.t, <-echoed, "%s of host %s is %s, the neighbour caches are %s, and the paths are%v",
		p.name, tr.hosts[side].name, f.name, caches, chosen)
	f.undo()
	tr.report(survived)
}
