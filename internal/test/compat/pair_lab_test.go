//go:build lab

package compat

import (
	"flag"
	"fmt"
	"net/netip"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// The default is just under the lab's own limit, so that a peer that hangs prints its stacks.
var limit = flag.Duration("limit", lab.Patience-10*time.Second, "how long one scenario may take")

// peer builds the peer program against the tree. Its files are named one by one,
// so that go takes them for a program outside a release, with no use of internal packages.
func (tr tree) peer(t *testing.T) string { return tr.build(t, "peer", glob(t, "peer", "*.go")...) }

// A pair is a dialer and a listener that are built from different trees.
type pair struct {
	t                              *testing.T
	network                        string
	dialerProgram, listenerProgram string
	// releaseDials says which of the two is built with a release.
	releaseDials bool
	// enabled lists the boolean settings that the working tree's end turns on.
	enabled string
	// dialerAddr is not valid if the listener is on another machine.
	dialerAddr, listenerAddr netip.Addr
	dialer, listener         *lab.Process
}

var bothNetworks = []string{"iwarp", "roce"}

// eachPair runs test for each release, in both roles, on each network. It builds
// the programs first, so that compiling never competes with a scenario.
func eachPair(t *testing.T, networks []string, test func(t *testing.T, p *pair)) {
	current.peer(t)
	for _, release := range released {
		release.peer(t)
	}
	for _, release := range released {
		for _, roles := range [][2]tree{{release, current}, {current, release}} {
			dialer, listener := roles[0], roles[1]
			for _, network := range networks {
				t.Run(fmt.Sprintf("%s_dials_%s/%s", dialer.name, listener.name, network), func(t *testing.T) {
					test(t, &pair{
						t: t, network: network, releaseDials: dialer == release,
						dialerProgram: dialer.peer(t), listenerProgram: listener.peer(t),
					})
				})
			}
		}
	}
}

// playOnLoopback plays scenarios that need nothing of the test.
func playOnLoopback(t *testing.T, networks []string, scenarios ...string) {
	for _, scenario := range scenarios {
		t.Run(scenario, func(t *testing.T) {
			eachPair(t, networks, func(t *testing.T, p *pair) {
				t.Parallel()
				p.startOnLoopback(scenario)
				p.wait()
			})
		})
	}
}

// startOnLoopback gives the pair addresses of its own, since software RoCE allows
// one process on an address.
func (p *pair) startOnLoopback(scenario string) {
	port := lab.Port(p.t)
	p.listenerAddr = netip.AddrFrom4([4]byte{127, byte(port >> 8), byte(port), 1})
	p.dialerAddr = p.listenerAddr.Next()
	p.start(lab.Host, scenario, port, "-source "+p.dialerAddr.String())
}

// startOnTwoLinks puts the listener on a machine of its own, which it returns. The
// dialer has the host's addresses, so only one such pair can run at a time.
func (p *pair) startOnTwoLinks(scenario string) lab.Machine {
	machine := lab.Namespace(p.t)
	p.listenerAddr = machine.Addr(lab.RXE1)
	p.start(machine, scenario, lab.Port(p.t), "-second "+machine.Addr(lab.RXE2).String())
	return machine
}

// cutLoopback silently drops the packets of the pair's network between its loopback addresses.
func (p *pair) cutLoopback() (mend func()) {
	protocol := map[string]string{"iwarp": "tcp", "roce": "udp"}[p.network]
	table := fmt.Sprint("ip cut", p.listenerAddr)
	rule := fmt.Sprintf("ip daddr { %v, %v } meta l4proto %s drop", p.listenerAddr, p.dialerAddr, protocol)
	lab.Host.Run(p.t, "nft 'table %s { chain input { type filter hook input priority 0; %s; }; }'", table, rule)
	mend = sync.OnceFunc(func() { lab.Host.Run(p.t, "nft delete table %s", table) })
	p.t.Cleanup(mend)
	return mend
}

func (p *pair) start(listenerMachine lab.Machine, scenario string, port uint16, moreFlags string) {
	dir := lab.Dir(p.t)
	toDialer, toListener := filepath.Join(dir, "dialer"), filepath.Join(dir, "listener")
	require.NoError(p.t, unix.Mkfifo(toDialer, 0o600))
	require.NoError(p.t, unix.Mkfifo(toListener, 0o600))
	flags := fmt.Sprintf("-scenario %s -network %s -enable=%s -limit %v -address %v %s",
		scenario, p.network, p.enabled, *limit, netip.AddrPortFrom(p.listenerAddr, port), moreFlags)
	// Opening a FIFO waits for its other end, so both open the two in the same order.
	p.listener = listenerMachine.Start(p.t, "exec %s -released=%t %s 3<%s 4>%s",
		lab.Quote(p.listenerProgram), !p.releaseDials, flags, lab.Quote(toListener), lab.Quote(toDialer))
	p.dialer = lab.Host.Start(p.t, "exec %s -dial -released=%t %s 4>%s 3<%s",
		lab.Quote(p.dialerProgram), p.releaseDials, flags, lab.Quote(toListener), lab.Quote(toDialer))
}

// awaitRequest waits for the dialer to make a request, and returns its argument.
// The test carries it out, and then calls answer.
func (p *pair) awaitRequest(request string) string {
	p.t.Helper()
	return p.dialer.WaitFor("^request: " + request + " ?(.*)$")[1]
}

func (p *pair) answer() { p.dialer.Send("done") }

func (p *pair) wait() {
	p.t.Helper()
	for _, process := range []*lab.Process{p.dialer, p.listener} {
		require.Contains(p.t, process.Wait(), "passed")
	}
}
