//go:build lab

package compat

import (
	"fmt"
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// The scenarios are in the directory peer, in functions of the same names.

func TestLabStreams(t *testing.T) {
	playOnLoopback(t, bothNetworks, "stream-close", "stream-abort", "stream-class", "stream-race",
		"stream-refusals", "stream-bulk", "stream-small-writes", "stream-idle")
	playOnLoopback(t, []string{"iwarp"}, "iwarp-options", "stream-defaults")
}

// A release knows neither setting, and has to get the stream that it gets without them. The scenarios
// check for extensions, so they fail on a connection that is taken for plain TCP.
func TestLabPlainTCPAndUpgrade(t *testing.T) {
	play := func(enabled string, networks []string, scenario string) {
		t.Run(enabled+"/"+scenario, func(t *testing.T) {
			eachPair(t, networks, func(t *testing.T, p *pair) {
				t.Parallel()
				p.enabled = enabled
				p.startOnLoopback(scenario)
				p.wait()
			})
		})
	}
	for _, enabled := range []string{"PlainTCP", "Upgrade"} {
		play(enabled, []string{"iwarp"}, "stream-abort")
	}
	for _, scenario := range []string{"stream-race", "multipath-abort"} {
		play("PlainTCP,Upgrade", bothNetworks, scenario)
	}
	// These have only their network's provider, and Upgrade needs software iWARP.
	for _, scenario := range []string{"stream-abort", "stream-refusals"} {
		play("PlainTCP,Upgrade", []string{"iwarp"}, scenario)
		play("PlainTCP", []string{"roce"}, scenario)
	}
	play("PlainTCP,Upgrade", []string{"iwarp"}, "iwarp-options")
	play("PlainTCP,Upgrade", []string{"iwarp"}, "stream-defaults")
}

func TestLabMultipath(t *testing.T) {
	playOnLoopback(t, bothNetworks, "multipath-close", "multipath-abort", "multipath-restart")
}

// These scenarios mostly wait, so they all run side by side.
func TestLabMultipathCrowds(t *testing.T) {
	sideBySide := func(scenario string, during func(*pair)) {
		t.Run(scenario, func(t *testing.T) {
			t.Parallel()
			eachPair(t, bothNetworks, func(t *testing.T, p *pair) {
				t.Parallel()
				p.startOnLoopback(scenario)
				during(p)
				p.wait()
			})
		})
	}
	sideBySide("multipath-idle-cut", func(p *pair) {
		p.awaitRequest("cut")
		mend := p.cutLoopback()
		p.answer()
		p.awaitRequest("mend")
		mend()
		p.answer()
	})
	sideBySide("multipath-idle", func(*pair) {})
	sideBySide("multipath-killed", func(*pair) {})
}

func TestLabMultipathStriping(t *testing.T) {
	eachPair(t, bothNetworks, func(_ *testing.T, p *pair) {
		p.startOnTwoLinks("multipath-stripe")
		p.wait()
	})
}

func TestLabMultipathFailover(t *testing.T) {
	eachPair(t, bothNetworks, func(t *testing.T, p *pair) {
		machine := p.startOnTwoLinks("multipath-failover")
		rails := map[string]lab.Rail{
			machine.Addr(lab.RXE1).String(): lab.RXE1,
			machine.Addr(lab.RXE2).String(): lab.RXE2,
		}
		for range rails {
			address := p.awaitRequest("cut")
			mend := machine.Cut(t, rails[address])
			p.answer()
			p.awaitRequest("mend")
			mend()
			p.answer()
		}
		p.wait()
	})
}

// Removing a second copy of an address raises the kernel's event and disturbs no traffic.
// The address flaps, because a path that is suspect already takes no notice of a warning.
func TestLabMultipathWarning(t *testing.T) {
	eachPair(t, []string{"iwarp"}, func(t *testing.T, p *pair) {
		machine := p.startOnTwoLinks("multipath-warning")
		p.awaitRequest("flap")
		address := fmt.Sprintf("%v/32 dev %s", machine.Addr(lab.RXE2), lab.RXE2.Interface())
		flapping := machine.Start(t, "while ip addr add %s && ip addr del %[1]s; do sleep 0.2; done", address)
		p.answer()
		p.awaitRequest("stop")
		flapping.Kill()
		p.answer()
		p.wait()
	})
}

func TestLabProbes(t *testing.T) {
	eachPair(t, bothNetworks, func(_ *testing.T, p *pair) {
		p.startOnTwoLinks("probe-listing")
		p.wait()
	})
	playOnLoopback(t, bothNetworks, "probe-refused")
}

func TestLabDatagrams(t *testing.T) {
	playOnLoopback(t, onlyRoCE, "datagram-plain", "datagram-connected", "datagram-reconnect", "datagram-shortage")
}

func TestLabEndpoints(t *testing.T) {
	playOnLoopback(t, bothNetworks, "endpoint-handshake", "endpoint-operations")
}
