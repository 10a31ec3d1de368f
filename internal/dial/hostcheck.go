package dial

import (
	"errors"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// On InfiniBand and RoCE, a slow listener and a network that drops the packets look
// alike to a dialer: Linux does not pass on a peer's request for more time. A host
// check tells them apart. It asks for a connection to port 0, where nothing can listen.
// The peer's connection manager refuses that by itself, so no application sees it.

const (
	// hostChecks is how many checks must go unanswered, so that loss is not taken for
	// a filter.
	hostChecks = 3
	// checkInterval is the wait before each check, and after the last.
	checkInterval = 125 * time.Millisecond
)

// recentAnswers holds the routes on which a host has answered, so that concurrent dials
// need not each check it.
var recentAnswers cache.Cache[route, struct{}]

type route struct {
	provider      verbs.Provider
	local, remote netip.Addr
}

func routeOf(p verbs.Provider, path provider.Path) route {
	return route{p, path.Local, path.Remote.Addr()}
}

// hostAnsweredWithin reports whether the host has answered any dial on a's route in
// the given time.
func (a *attempt) hostAnsweredWithin(d time.Duration) bool {
	_, ok := recentAnswers.Get(routeOf(a.provider, a.status().path), d)
	return ok
}

// startChecks begins to check the host, once a has sent its request. roundTrip is zero
// if it is not known.
func (a *attempt) startChecks(options verbs.Options, roundTrip time.Duration) {
	if a.checking || a.status().sent.IsZero() || !a.provider.Traits().HostRefuses {
		return
	}
	a.checking = true
	interval := min(max(checkInterval, roundTrip), options.Timeout()/16)
	go a.runChecks(options, interval)
}

// runChecks checks the host until it answers or the attempt ends. Each interval begins
// when a check has been sent, so that a slow local device adds nothing to the silence.
func (a *attempt) runChecks(options verbs.Options, interval time.Duration) {
	smallest := verbs.QPConfig{Options: options, SendDepth: 1, RecvDepth: 1, MaxSegments: 1}
	for checks := 0; backoff.Sleep(a.ctx, interval) == nil; checks++ {
		s := a.status()
		switch {
		case s.contact != noContact:
			return
		case a.hostAnsweredWithin(time.Since(s.sent)):
			a.madeContact(hostAnswered)
			return
		case checks == hostChecks:
			a.update(func(s *status) { s.failing = time.Now() })
			return
		}
		path := s.path
		path.Remote = netip.AddrPortFrom(path.Remote.Addr(), 0)
		qp, err := a.provider.NewQP(a.ctx, path, smallest)
		if err != nil {
			return // a check that could not be made shows nothing
		}
		go a.awaitCheck(qp, routeOf(a.provider, path))
	}
}

// awaitCheck sends one check, and records the answer. It closes qp.
func (a *attempt) awaitCheck(qp verbs.ActiveQP, r route) {
	defer qp.Close()
	if _, err := qp.Connect(a.ctx, verbs.Params{}); isRejectionByHost(err) {
		recentAnswers.Put(r, struct{}{})
		a.madeContact(hostAnswered)
	}
}

// isRejectionByHost reports whether err is a rejection that the peer's connection
// manager sent, as opposed to one that stands for an ICMP error or a TCP reset.
func isRejectionByHost(err error) bool {
	reject, ok := errors.AsType[*verbs.RejectError](err)
	return ok && len(reject.Data) > 0
}
