package transfer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A slot is the place of one path's rail. peer.mu guards it.
type slot struct {
	index int
	// control is what the control stream last said of the path.
	control multipath.PathStatus
	rail    *rail // nil while there is none
	// dialing is the id of the rail that is being dialed, or zero. fencedEarly means that the owner has
	// closed that rail already.
	dialing     uint64
	fencedEarly bool
	// err is why the last rail ended, or the last dial failed.
	err error
	// failures counts the rails and dials that have failed since a slice last completed.
	failures int
	Counters
	reported RailState
}

// A rail is the initiator's end of a rail. peer.mu guards it, except for requests and segments,
// which only its own goroutine uses.
type rail struct {
	slot  *slot
	id    uint64
	path  provider.Path
	qp    *railQP
	caps  verbs.Caps
	proof remote

	// slices have been posted and have not completed, the oldest first. completed counts those that
	// have, and each slice's last request has the count that it will bring as its ID.
	slices    ring.Queue[slice]
	completed uint64
	// postedRequests and postedBytes are the sums over slices.
	postedRequests, postedBytes int
	meter                       meter

	// hasRefused means that the rail has met a pool that it cannot carry.
	hasRefused bool

	// err is why the rail is to be closed. fenced means that the owner's end is closed.
	err    error
	fenced bool

	requests []verbs.SendWR
	segments []verbs.Segment
}

// A slice is a span that has been posted.
type slice struct {
	span
	transfer *transfer
	requests int
	sample   sample
}

// keepRail dials the rail of s and runs it, again and again until the peer ends.
func (p *peer) keepRail(s *slot) {
	for delay := time.Duration(0); ; {
		path, ok := p.awaitPath(s)
		if !ok {
			return
		}
		r, err := p.dialRail(s, path)
		if err == nil {
			err = p.runRail(r)
			if r.completed > 0 {
				delay = 0
			}
		}
		p.recordFailure(s, err, r == nil)
		delay = backoff.Next(delay, firstBackoff, maxBackoff)
		_ = backoff.Sleep(p.ctx, backoff.Jitter(delay))
	}
}

// awaitPath waits until the rail of s is worth dialing, and reports false if the peer ends first.
func (p *peer) awaitPath(s *slot) (path provider.Path, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.err == nil && (!p.admitted || !s.control.State.Works()) {
		p.changed.Wait()
	}
	return p.pathOfLocked(s), p.err == nil
}

// pathOfLocked returns the path of s. A stream forgets a path's figures, so they come from the choice.
func (p *peer) pathOfLocked(s *slot) provider.Path {
	path := s.control.Path
	i := slices.IndexFunc(p.paths, func(chosen provider.Path) bool {
		return chosen.Provider == path.Provider && chosen.String() == path.String()
	})
	if i < 0 {
		return path
	}
	return p.paths[i]
}

func (p *peer) dialRail(s *slot, path provider.Path) (*rail, error) {
	r := &rail{slot: s, path: path}
	open := func(ctx context.Context, via verbs.Provider, path provider.Path, o verbs.Options) (verbs.QP, error) {
		p.mu.Lock()
		r.id = p.nextIDLocked()*maxRails + uint64(s.index)
		s.dialing, s.fencedEarly = r.id, false
		p.mu.Unlock()
		err := p.connectRail(ctx, r, via, path, o)
		return r.qp, err
	}
	if _, err := p.node.config.Dialer.DialRail(p.ctx, path, open); err != nil {
		return nil, err
	}
	r.caps = r.qp.Caps()
	r.segments = make([]verbs.Segment, 0, r.caps.SendDepth)

	p.mu.Lock()
	defer p.mu.Unlock()
	r.meter.init(path, s.control.RoundTrip)
	s.rail, s.dialing, s.err = r, 0, nil
	s.Dials++
	p.abandonLocked(r, p.err)
	if s.fencedEarly {
		p.fencedLocked(r.id)
	}
	p.reportLocked(s)
	return r, nil
}

// connectRail makes one attempt to open r.
func (p *peer) connectRail(
	ctx context.Context, r *rail, via verbs.Provider, path provider.Path, o verbs.Options,
) error {
	d, err := p.node.devices.get(ctx, via, path.Device)
	if err != nil {
		return err
	}
	var active verbs.ActiveQP
	create := func(cfg verbs.QPConfig) (_ verbs.QP, err error) {
		active, err = via.NewQP(ctx, path, cfg)
		return active, err
	}
	r.qp, err = newRailQP(d, verbs.QPConfig{Options: o, SendDepth: sendDepth}, create)
	if err != nil {
		return err
	}
	request := railRequest{session: p.secret, id: r.id}.marshal()
	answer, err := active.Connect(ctx, verbs.Params{PrivateData: request, InitiatorDepth: readDepth, ResponderDepth: 1})
	if err == nil {
		r.proof, err = parseAcceptance(answer.PrivateData)
	}
	if err == nil && active.Info().InitiatorDepth == 0 {
		err = violation("an acceptance that allows no RDMA Reads")
	}
	if err != nil {
		_ = r.qp.Close()
	}
	return verbs.AtStage(verbs.StageConnect, explainRefusal(err))
}

// explainRefusal gives the owner's reason for rejecting a rail.
func explainRefusal(err error) error {
	reject, ok := errors.AsType[*verbs.RejectError](err)
	if !ok {
		return err
	}
	why, tagged := bytes.CutPrefix(reject.Data, []byte(railTag))
	if !tagged {
		return verbs.ExplainBusy(err)
	}
	return verbs.ExplainRefusal(err, fmt.Sprintf("the owner refused the rail: %q", bytes.TrimRight(why, "\x00")))
}

// runRail posts slices to r and takes their completions, until it fails or is abandoned. It then
// closes r, and returns the cause.
func (p *peer) runRail(r *rail) error {
	var completions [16]verbs.Completion
	var n int
	var err error
	for p.serveRail(r, completions[:n], err) {
		if len(r.requests) > 0 {
			_ = r.qp.PostSend(r.requests) // Wait says why it has failed
			clear(r.segments)
			r.requests, r.segments = r.requests[:0], r.segments[:0]
		}
		n, err = r.qp.Wait(completions[:])
	}
	_ = r.qp.Close()
	return p.railClosed(r)
}

// serveRail handles the result of a wait on r and prepares its next requests. It reports false if r
// is to be closed.
func (p *peer) serveRail(r *rail, completions []verbs.Completion, err error) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	for _, c := range completions {
		for r.completed < c.ID && r.slices.Len() > 0 {
			p.completeLocked(r, now)
		}
	}
	p.abandonLocked(r, err)
	if r.err == nil {
		p.fillLocked(r, now)
	}
	return r.err == nil
}

// completeLocked records that the oldest slice of r has arrived.
func (p *peer) completeLocked(r *rail, now time.Time) {
	s := r.slices.Pop()
	r.completed++
	r.postedRequests -= s.requests
	r.postedBytes -= s.bytes
	r.meter.complete(s.sample, s.bytes, now)
	r.slot.count(s.transfer.right, s.span)
	r.slot.failures = 0
	p.progressAt = now
	p.unpostLocked(s.transfer)
}

// unpostLocked records that one slice of t is no longer on an open rail.
func (p *peer) unpostLocked(t *transfer) {
	g := t.grant
	t.posted--
	g.posted--
	p.advanceLocked(t)
	p.releaseIfDueLocked(g)
}

// recordFailure notes why s has no rail. It ends the peer if its transfers have no prospect: the
// control stream has the say on whether the owner lives, but not on whether rails work.
func (p *peer) recordFailure(s *slot, err error, wasDial bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s.dialing, s.err = 0, err
	s.failures++
	p.reportLocked(s)
	p.wakeRailsLocked() // a transfer that no other rail can carry may have been waiting for this one

	mayWork := func(s *slot) bool { return s.rail != nil || !isRefusal(s.err) }
	stalled := time.Since(p.progressAt) >= liveness.StallLimit(p.node.config.Options.Timeout())
	switch {
	case wasDial && !slices.ContainsFunc(p.slots, mayWork):
		p.closeLocked(fmt.Errorf("no rail can be opened: %w", err))
	case stalled && len(p.transfers) > 0:
		p.closeLocked(fmt.Errorf("%w: no rail has carried anything for %v, as when the owner is stopped: %v",
			verbs.ErrPeerLost, time.Since(p.progressAt).Round(time.Millisecond), err)) //nolint:errorlint // one kind is enough
	}
}

// isRefusal reports whether err is that of a dial which is not worth repeating soon.
func isRefusal(err error) bool {
	rejected := errors.Is(err, verbs.ErrRejected) && !errors.Is(err, verbs.ErrBusy)
	return rejected || errors.Is(err, verbs.ErrNoMemory) || errors.Is(err, verbs.ErrNoQueuePairs)
}
