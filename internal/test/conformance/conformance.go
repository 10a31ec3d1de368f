// Package conformance is the one suite that every back end passes. It checks a
// verbs.Provider against the contract in package verbs, and lends back ends' own
// tests the means to connect and drive queue pairs.
package conformance

import (
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A Setup is the two ends of a network that loses nothing. Both are in this
// process, and may be one provider.
type Setup struct {
	Client, Server verbs.Provider
	// ListenAddr is an address of Server's that Client reaches.
	ListenAddr netip.Addr
	// Local, unless it is the zero Addr, is the source address of Client.
	Local netip.Addr
	// Cut, if not nil, silently drops everything between the two ends until t
	// ends. Without it the detection of a dead peer goes unchecked.
	Cut func(t *testing.T)
	// ServerPicksDepths means that Server's driver negotiates read depths by itself, and
	// does not report those of a request, as irdma does on iWARP.
	ServerPicksDepths bool

	virtual bool
}

const (
	// waitLimit bounds a wait for something that must happen. It allows for an
	// emulated guest on a loaded machine.
	waitLimit = 60 * time.Second
	// quietPeriod is how long a check waits for something that must not happen.
	quietPeriod = 50 * time.Millisecond
	// slack is what a timer may overrun by under load. It tells a short failure
	// timeout from the default; exact bounds are for tests in virtual time.
	slack = 5 * time.Second
)

type check struct {
	name string
	run  func(*testing.T, Setup)
}

// Run checks a provider's connections. It calls setup once for each subtest.
// One subtest counts the process's allocations, so t must not be parallel.
func Run(t *testing.T, setup func(t *testing.T) Setup) {
	runChecks(t, setup, connectionChecks())
}

// RunDatagram checks a provider's datagrams. Both ends of the Setup must be a
// verbs.DatagramProvider.
func RunDatagram(t *testing.T, setup func(t *testing.T) Setup) {
	runChecks(t, setup, datagramChecks)
}

// RunVirtual is Run and RunDatagram for a simulated network. Each subtest, with
// its call of setup, is in a testing/synctest bubble.
func RunVirtual(t *testing.T, setup func(t *testing.T) Setup) {
	for _, c := range slices.Concat(connectionChecks(), datagramChecks) {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := setup(t)
				s.virtual = true
				c.run(t, s)
			})
		})
	}
}

// subtest is t.Run, which a bubble does not allow.
func (s Setup) subtest(t *testing.T, name string, run func(*testing.T)) {
	if !s.virtual {
		t.Run(name, run)
		return
	}
	t.Log(name)
	run(t)
}

func connectionChecks() []check {
	return slices.Concat(providerChecks, handshakeChecks, dataChecks, queueChecks, flushChecks,
		memoryChecks, endingChecks)
}

func runChecks(t *testing.T, setup func(*testing.T) Setup, checks []check) {
	for _, c := range checks {
		t.Run(c.name, func(t *testing.T) { c.run(t, setup(t)) })
	}
}

// padsPrivateData reports whether p's wire loses the length of private data.
func padsPrivateData(p verbs.Provider) bool { return p.Network() == "ib" || p.Network() == "roce" }

// requesterGetsCause reports whether an end on p learns why its peer refused its work.
// Linux does not pass the contents of an iWARP Terminate to programs.
func requesterGetsCause(p verbs.Provider) bool {
	return p.Backend() != provider.Adapter || p.Network() != "iwarp"
}

// responderGetsCause reports whether an end on p learns why it refused its peer's work.
// A device may do no more than flush the queue pair.
func responderGetsCause(p verbs.Provider) bool { return p.Backend() != provider.Adapter }
