package dial

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file has the rules that say when a server counts as plain.
//
// An answer in another protocol is evidence by itself. Silence and a closed connection are
// not, since a listener that is slow or is shutting down looks the same. A port check tells
// them apart. It uses a second connection, because to end the first would make a slow siw
// listener close it too, and can crash that listener's kernel.

const (
	// portCheckDelay is how long a Request may be overdue before the port is checked.
	portCheckDelay = 25 * time.Millisecond
	// maxHangUps is how often a try is repeated that was closed unanswered, though a check
	// found a listener. One address may lead to servers of both kinds.
	maxHangUps = 10
)

// A search follows the RDMA attempts of a plainDial, and ends them if the server is plain.
type search struct {
	*plainDial
	ctx    context.Context
	cancel context.CancelCauseFunc // its cause is a *plainServerError
}

// beginSearch returns the context for d's RDMA attempts. The caller must call end.
func (d *plainDial) beginSearch(ctx context.Context) (context.Context, *search) {
	s := &search{plainDial: d}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	d.server.addSearch(s)
	return s.ctx, s
}

// tell ends the search if found is about one of its addresses.
func (s *search) tell(found *plainServerError) {
	if slices.Contains(s.remotes, found.remote) {
		s.cancel(found)
	}
}

// end records the result of the RDMA attempts, and returns the evidence that ended them, if any.
func (s *search) end(err error) *plainServerError {
	s.server.removeSearch(s)
	s.cancel(nil)
	found, _ := context.Cause(s.ctx).(*plainServerError) //nolint:errorlint // the caller's cause may wrap anything
	switch {
	case err == nil:
		s.server.connected()
	case found == nil && rankOf(err) == rankUnanswered:
		s.server.timedOut()
	}
	return found
}

// watchForPlain calls try, which makes one try of a. If the dial may fall back to plain
// TCP, it looks for evidence meanwhile.
func (d *dialer) watchForPlain(a *attempt, try func() error) error {
	s := d.search
	if s == nil || !d.PlainTCP || a.provider.Network() != s.tcp.Network() {
		return try()
	}
	ctx, cancel := context.WithCancel(a.ctx)
	go s.checkWhileSilent(ctx, a)
	if deadline, ok := s.ctx.Deadline(); ok {
		lastChance := time.AfterFunc(time.Until(deadline)*3/4, func() { s.guessPlain(a) })
		defer lastChance.Stop()
	}
	err := try()
	cancel()
	switch {
	case errors.Is(err, verbs.ErrOtherProtocol), errors.Is(err, verbs.ErrOnlyPlain):
		s.server.foundPlain(&plainServerError{remote: a.remote, why: err})
	case errors.Is(err, verbs.ErrHungUp):
		a.hangUps++
		if s.checkPort(a.ctx, a.remote, 0) == nil && a.hangUps <= maxHangUps {
			return verbs.Transient(err)
		}
	}
	return err
}

var errNoTimeForEvidence = fmt.Errorf("%w an MPA Request before the dial's deadline was near", verbs.ErrSilent)

// guessPlain ends the search if a's port is open, and the server has never spoken RDMA. The
// dial would otherwise fail, and plain TCP may work.
func (s *search) guessPlain(a *attempt) {
	if a.status().contact == portOpen && !s.server.knownToSpeakRDMA() {
		s.cancel(&plainServerError{remote: a.remote, why: errNoTimeForEvidence, guessed: true})
		_ = s.checkPort(context.WithoutCancel(a.ctx), a.remote, checkInterval) // later dials need not guess
	}
}

// checkWhileSilent checks a's port from when its answer is overdue until ctx ends. An
// answer from a listener does not end the checks, since a's own connection may have gone
// to another server behind the same address.
func (s *search) checkWhileSilent(ctx context.Context, a *attempt) {
	began := time.Now()
	for wait := portCheckDelay; backoff.Sleep(ctx, wait) == nil; {
		status := a.status()
		// One round trip opens the port, and a second brings the answer.
		overdue := status.contact != noContact && time.Since(began) >= portCheckDelay+3*status.roundTrip
		if !a.isSoftware() {
			// Not every adapter reports that the port is open.
			overdue = time.Since(status.sent) >= defaultFallbackDelay
		}
		if overdue && status.phase == requested {
			wait = max(checkInterval, 2*status.roundTrip)
			_ = s.checkPort(ctx, a.remote, wait) // it has told the server what it found
		}
	}
}

// checkPort returns nil if remote has an RDMA listener, or had one less than maxAge ago.
// Dials that overlap share one check. It carries on if ctx ends, so that callers whose
// deadlines are too short for one still get through in the end.
func (s *search) checkPort(ctx context.Context, remote netip.AddrPort, maxAge time.Duration) error {
	_, err := s.server.checks.Load(ctx, remote, maxAge, func() (struct{}, error) {
		ctx, cancel := context.WithTimeout(s.valuesForControl(ctx), s.Options.Timeout())
		defer cancel()
		err := s.tcp.CheckPort(ctx, s.query(remote), s.Options)
		switch {
		case err == nil:
			s.server.answeredCheck()
		case errors.Is(err, verbs.ErrOtherProtocol), errors.Is(err, verbs.ErrHungUp), errors.Is(err, verbs.ErrSilent):
			s.server.foundPlain(&plainServerError{remote: remote, why: err, checked: true})
		}
		return struct{}{}, err
	})
	return err
}
