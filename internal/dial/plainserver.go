package dial

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// This file remembers which servers are plain, and notices when that changes.

const (
	// serverLifetime is how long a server is remembered after it last showed what it is.
	serverLifetime = 10 * time.Minute
	// While dials to a plain server go on, RDMA is tried again after firstRecheck, and then at
	// intervals that grow by recheckGrowth up to maxRecheck. The early ones correct a mistake:
	// a listener that serves plain clients too takes a Request that is late for one of theirs.
	firstRecheck  = time.Second
	recheckGrowth = 8
	maxRecheck    = time.Minute
	// doubtInterval is the least time between two doubts about one server, so that a server
	// whose protocol has no answers is not probed by every dial.
	doubtInterval = time.Second
	// maxSilentChecks is how many port checks in a row take one failure timeout, if none is answered.
	maxSilentChecks = 5
)

var servers cache.Cache[serverKey, *server]

// A serverKey names the dials that would find the same server.
type serverKey struct {
	filter Filter
	best   verbs.Provider
	source netip.Addr
	// first is the address that the dials try first. One that was found plain does not draw
	// the dials that begin at another, so a name's addresses keep their shares of the load.
	first netip.AddrPort
}

// A server is what the dials that have PlainTCP set know of one serverKey.
type server struct {
	key    serverKey
	checks cache.Cache[netip.AddrPort, struct{}] // the port checks that found a listener

	mu sync.Mutex
	// plain is the evidence that the server is plain, or nil. speaksRDMA is the opposite.
	// While neither is set, one dial finds out, and closes finding when it has.
	plain      *plainServerError
	speaksRDMA bool
	// silentChecks counts the port checks that have got nothing since it last spoke RDMA.
	silentChecks int
	finding      chan struct{}
	searches     map[*search]struct{}

	nextRecheck, nextDoubt time.Time
	recheckInterval        time.Duration // zero until the server is found to be plain
}

// A plainServerError is the evidence that the server at an address is plain. It is also the
// error of the RDMA attempts that were given up because of it.
type plainServerError struct {
	remote netip.AddrPort
	why    error
	// fellBack means that this host has an adapter with a route to the server.
	fellBack atomic.Bool
	// checked means that the evidence came from a port check, since a Request brought none.
	checked bool
	// guessed means that the caller's time ran out before there was evidence. It holds for
	// one dial, and is not remembered.
	guessed bool
}

// Is tells the attempts that are given up whether an RDMA listener has been ruled out.
func (e *plainServerError) Is(target error) bool { return target == verbs.ErrPlainServer && !e.guessed }

func (e *plainServerError) Error() string {
	why := causeOf(e.why, false).text
	if errors.Is(e.why, verbs.ErrHungUp) {
		why = "it closed the connection without an MPA Reply" // the error's own text suggests other causes too
	}
	return "the server at " + e.remote.String() + " is plain: " + why
}

// A rememberedError is the reason why a dial went straight to plain TCP.
type rememberedError struct{ known *plainServerError }

func (e rememberedError) Error() string {
	return fmt.Sprintf("%v, since an earlier dial found that %v", errNotTried, e.known)
}

func (rememberedError) Unwrap() error { return errNotTried }

func serverFor(key serverKey) *server {
	// Load fails only if the function or the context does.
	s, _ := servers.Load(context.Background(), key, serverLifetime, func() (*server, error) {
		return &server{key: key, searches: make(map[*search]struct{})}, nil
	})
	return s
}

// await returns the evidence that the server is plain, or nil. If another dial is finding
// that out, it first waits for at most limit. The caller must call done when it knows what
// the server is, or fails, and may do so more than once.
func (s *server) await(ctx context.Context, limit time.Duration) (known *plainServerError, done func()) {
	s.mu.Lock()
	known, finding := s.plain, s.finding
	switch {
	case known != nil || s.speaksRDMA:
		s.mu.Unlock()
		return known, func() {}
	case finding == nil:
		finding = make(chan struct{})
		s.finding = finding
		s.mu.Unlock()
		return nil, func() { s.endFinding(finding) }
	}
	s.mu.Unlock()

	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case <-finding:
	case <-timer.C:
	case <-ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.plain, func() {}
}

func (s *server) endFinding(finding chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.finding == finding {
		s.releaseWaitersLocked()
	}
}

func (s *server) releaseWaitersLocked() {
	if s.finding != nil {
		close(s.finding)
		s.finding = nil
	}
}

func (s *server) knownToSpeakRDMA() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.speaksRDMA
}

func (s *server) addSearch(search *search) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.searches[search] = struct{}{}
	if s.plain != nil {
		search.tell(s.plain)
	}
}

func (s *server) removeSearch(search *search) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.searches, search)
}

// foundPlain records the evidence that the server is plain, and ends the searches.
// A server that has spoken RDMA may be paused, so its silence counts only once it has lasted.
func (s *server) foundPlain(found *plainServerError) {
	silent := errors.Is(found.why, verbs.ErrSilent)
	s.mu.Lock()
	defer s.mu.Unlock()
	if silent && s.speaksRDMA {
		s.silentChecks++
		if s.silentChecks < maxSilentChecks {
			return
		}
	}
	s.plain = found
	s.speaksRDMA = false
	s.recheckInterval = max(s.recheckInterval, firstRecheck)
	s.nextRecheck = time.Now().Add(s.recheckInterval)
	if silent {
		s.nextRecheck = time.Now() // a paused listener answers the recheck as soon as it resumes
	}
	for search := range s.searches {
		search.tell(s.plain)
	}
	servers.Put(s.key, s)
}

// connected records that an RDMA connection has been opened.
func (s *server) connected() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.plain = nil
	s.speaksRDMA = true
	s.silentChecks = 0
	s.recheckInterval = 0
	servers.Put(s.key, s)
}

// answeredCheck records that a port check found a listener.
func (s *server) answeredCheck() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.speaksRDMA = s.plain == nil
	s.silentChecks = 0
	s.releaseWaitersLocked()
}

// timedOut records that the server has been silent for a whole failure timeout. That is
// longer than a pause, so what it spoke before no longer counts.
func (s *server) timedOut() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.speaksRDMA = false
}

// forget drops known, unless newer evidence has replaced it.
func (s *server) forget(known *plainServerError) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.plain == known {
		s.plain = nil
	}
}

// doubt makes the next dial try RDMA, because a plain connection has ended without a byte
// from the server. That is what a listener does that serves no plain clients.
func (s *server) doubt(known *plainServerError) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.plain == known && !time.Now().Before(s.nextDoubt) {
		s.plain = nil
		s.nextDoubt = time.Now().Add(doubtInterval)
	}
}

// beginRecheck reports whether the caller has to recheck known.
func (s *server) beginRecheck(known *plainServerError) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.plain != known || time.Now().Before(s.nextRecheck) {
		return false
	}
	s.recheckInterval = min(recheckGrowth*s.recheckInterval, maxRecheck)
	s.nextRecheck = time.Now().Add(s.recheckInterval)
	servers.Put(s.key, s)
	return true
}

// recheck dials a plain server with RDMA, and forgets that it is plain if a listener
// answers. The stream is never committed, so an rdmaconn listener's application does not see it.
func (d *plainDial) recheck(ctx context.Context, known *plainServerError) {
	cfg := d.Config
	cfg.remotes = []netip.AddrPort{known.remote}
	cfg.Tracer = NoTracer{}
	cfg.ForgetWinner = true
	stillPlain := d.recheckPort(ctx, known)
	cfg.Providers = slices.DeleteFunc(slices.Clone(cfg.Providers), func(p provider.Provider) bool {
		usesPort := p.Network() == d.tcp.Network()
		return p.(verbs.Provider).Traits().Exclusive || (usesPort && stillPlain) // Select has checked the type
	})
	open := func(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (*stream.Conn, error) {
		return stream.Dial(ctx, p, path, stream.Config{Options: o, MaxWindow: stream.MinWindow, Racing: true})
	}
	s, _, err := run(ctx, cfg, func(ctx context.Context, d *dialer) (*stream.Conn, error) {
		return race(ctx, d, open, (*stream.Conn).Abort)
	})
	switch {
	case err == nil:
		d.server.connected()
		dropUncommitted(s, d.Options.Timeout())
	case errors.Is(err, verbs.ErrRejected), d.Upgrade && errors.Is(err, verbs.ErrOnlyPlain):
		// The next dial finds out more. A listener that serves only plain TCP may offer an upgrade.
		d.server.forget(known)
	case errors.Is(err, verbs.ErrNoListener) && d.mayShareMemory(known.remote):
		// The listener may serve shared memory and no iWARP, and this request did not ask for that.
		d.server.forget(known)
	}
}

// recheckPort reports whether a port check shows that the server is still plain. It is for
// a server that leaves Requests unanswered: if that serves one client at a time, a Request
// would keep out the others for much longer than a check does.
func (d *plainDial) recheckPort(ctx context.Context, known *plainServerError) bool {
	if !known.checked || errors.Is(known.why, verbs.ErrSilent) {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, d.Options.Timeout())
	defer cancel()
	err := d.tcp.CheckPort(ctx, d.query(known.remote), d.Options)
	return errors.Is(err, verbs.ErrOtherProtocol) || errors.Is(err, verbs.ErrHungUp)
}
