package transfer

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A peer is the initiator's end of a session.
type peer struct {
	node   *Node
	target Target
	secret secret
	out    *outbox
	ctx    context.Context // ends with the peer
	cancel context.CancelFunc

	mu      sync.Mutex
	changed sync.Cond // for the slots that wait to dial
	// stream and slots are set once the control stream is open. paths are those that were chosen.
	stream Stream
	paths  []provider.Path
	slots  []*slot
	// fencing has the rails that are closed at this end, and whose Writes wait for a fence.
	fencing map[uint64]*rail

	lastID         uint64
	grants         map[uint64]*grant
	grantsBySecret map[secret]*grant
	keptRanges     int // in all of the grants
	transfers      map[uint64]*transfer
	runnable       turnList
	unsentBytes    int

	// checker runs checkRails while any rail is busy, and checking says whether it is set.
	checker  *time.Timer
	checking bool
	// usedAt is when a transfer last finished. progressAt is when a slice last completed, or the peer
	// became busy if that is later.
	usedAt, progressAt time.Time

	// admitted means that the owner has granted a lease, and so accepts rails.
	admitted bool
	// retired means that another peer takes the new transfers.
	retired bool
	// err says why the peer has ended. hasLeft means that this end chose that.
	err     error
	hasLeft bool
}

func newPeer(n *Node, to Target) *peer {
	p := &peer{
		node:           n,
		target:         to,
		out:            newOutbox(),
		fencing:        make(map[uint64]*rail),
		grants:         make(map[uint64]*grant),
		grantsBySecret: make(map[secret]*grant),
		transfers:      make(map[uint64]*transfer),
		usedAt:         time.Now(),
	}
	rand.Read(p.secret[:])
	p.ctx, p.cancel = context.WithCancel(context.Background())
	p.changed.L = &p.mu
	return p
}

func (p *peer) nextIDLocked() uint64 {
	p.lastID++
	return p.lastID
}

// submit starts t on a lease, and reports false if the peer has ended.
func (p *peer) submit(t *transfer, lease secret) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err != nil {
		return false
	}
	if len(p.transfers) == 0 {
		p.progressAt = time.Now()
	}
	t.id = p.nextIDLocked()
	p.transfers[t.id] = t
	p.joinGrantLocked(t, lease)
	return true
}

// run connects over paths, or chooses them if there are none, and returns when the peer has ended.
func (p *peer) run(paths []provider.Path) {
	defer p.node.forget(p)
	stream, in, err := p.connect(paths)
	if err != nil {
		p.fail(err)
		return
	}
	var running sync.WaitGroup
	running.Go(func() { p.out.writeTo(stream.conn()) })
	running.Go(func() {
		p.fail(p.read(in))
		stream.Abort()
	})
	for _, s := range p.slots {
		running.Go(func() { p.keepRail(s) })
	}
	running.Go(p.relist)
	p.closeWhenIdle()

	p.mu.Lock()
	hasLeft := p.hasLeft
	p.mu.Unlock()
	if hasLeft {
		defer p.out.sayBye(stream, byeClosed).Stop()
	} else {
		p.out.close()
		stream.Abort()
	}
	running.Wait()
}

// connect opens the control stream, and makes sure of who has answered before any secret of a lease
// is sent.
func (p *peer) connect(paths []provider.Path) (_ Stream, _ *inbox, err error) {
	dialer := p.node.config.Dialer
	if paths == nil {
		if paths, err = dialer.Paths(p.ctx, p.target); err != nil {
			return Stream{}, nil, err
		}
	}
	stream, err := dialer.DialStream(p.ctx, p.target, paths, p.followPaths)
	if err != nil {
		return Stream{}, nil, err
	}
	in := newInbox(stream, maxRanges*rangeLen)
	if err := p.greet(stream, in); err != nil {
		stream.Abort()
		return Stream{}, nil, err
	}
	p.mu.Lock()
	p.stream, p.paths = stream, paths
	for i := range stream.paths() {
		p.slots = append(p.slots, &slot{index: i})
	}
	p.mu.Unlock()
	p.followPaths()
	return stream, in, nil
}

func (p *peer) greet(stream Stream, in *inbox) error {
	timeout := p.node.config.Options.Timeout()
	ctx, cancel := context.WithTimeout(p.ctx, timeout)
	defer cancel()
	defer context.AfterFunc(ctx, stream.Abort)()
	hello := appendMessage(nil, header{kind: kindHello, code: version}, append([]byte(helloTag), p.secret[:]...))
	_, _ = stream.conn().Write(hello) // the read says why it has failed
	answer, _, err := in.next()
	switch {
	case ctx.Err() != nil:
		return fmt.Errorf("%w: the owner did not answer within %v", verbs.ErrPeerLost, timeout)
	case err != nil:
		return err
	case answer.kind == kindBye:
		return byeError(answer.code)
	case answer.kind != kindWelcome || answer.code != version:
		return violation("no welcome, and may not be a node of package transfer")
	case answer.id != p.target.Node:
		return ErrOwnerGone
	}
	return nil
}

func byeError(reason uint8) error {
	switch reason {
	case byeFull:
		return errOwnerIsFull
	case byeNoTicket:
		return fmt.Errorf("%w: the owner was shown no live ticket in time", verbs.ErrDisconnected)
	}
	return errOwnerClosed
}

// read handles the owner's messages until the stream ends.
func (p *peer) read(in *inbox) error {
	for {
		h, body, err := in.next()
		if err == nil {
			err = p.handle(h, body)
		}
		if err != nil {
			return err
		}
	}
}

func (p *peer) handle(h header, body []byte) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch h.kind {
	case kindGrant, kindKeys, kindRevoke:
		if g := p.grants[h.grant]; g != nil { // its release may have crossed the message
			return p.handleGrantMessageLocked(g, h, body)
		}
	case kindNoticed:
		p.noticedLocked(h)
	case kindFenced:
		p.fencedLocked(h.id)
	case kindBye:
		// The owner has said that each rail is fenced, and has answered each report that it took.
		for _, t := range p.transfers {
			t.reported = false
		}
		p.failLocked(byeError(h.code))
		return p.err
	default:
		return violation("a message of kind %d", h.kind)
	}
	return nil
}

// closeWhenIdle returns once the peer has ended, which it brings about after idleTime with no transfer.
func (p *peer) closeWhenIdle() {
	for wait := idleTime; backoff.Sleep(p.ctx, wait) == nil; {
		p.mu.Lock()
		wait = idleTime
		if len(p.transfers) == 0 {
			wait -= time.Since(p.usedAt)
		}
		if wait <= 0 {
			p.closeLocked(net.ErrClosed)
		}
		p.mu.Unlock()
	}
}

// relist has the peer replaced if more paths are chosen than it has, as when one was down at first.
func (p *peer) relist() {
	for backoff.Sleep(p.ctx, relistPeriod) == nil {
		p.mu.Lock()
		inUse := len(p.transfers) > 0 || time.Since(p.usedAt) < relistPeriod
		p.mu.Unlock()
		if !inUse || len(p.slots) == maxRails {
			continue
		}
		paths, _ := p.node.config.Dialer.Paths(p.ctx, p.target) // the present ones will do
		if len(paths) > len(p.paths) {
			p.node.replace(p, paths)
			return
		}
	}
}

// retire closes the peer once its transfers have finished.
func (p *peer) retire() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.retired = true
	p.closeIfUnwantedLocked()
}

// closeIfUnwantedLocked closes a peer that has no transfer, if it has been replaced or all its tickets
// have been refused. One that is still connecting goes on, for a caller that will try again.
func (p *peer) closeIfUnwantedLocked() {
	refused := !p.admitted && len(p.grants) == 0
	if len(p.transfers) == 0 && (p.retired || refused) {
		p.closeLocked(net.ErrClosed)
	}
}

func (p *peer) close(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closeLocked(cause)
}

// closeLocked is like failLocked, but tells the owner.
func (p *peer) closeLocked(cause error) {
	p.hasLeft = p.hasLeft || p.err == nil
	p.failLocked(cause)
}

func (p *peer) fail(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.failLocked(cause)
}

// failLocked ends the peer and its transfers, unless it has ended.
func (p *peer) failLocked(cause error) {
	if p.err != nil {
		return
	}
	if errors.Is(cause, context.Canceled) {
		cause = net.ErrClosed // it must not be taken for the end of a caller's context
	}
	p.err = cause
	p.cancel()
	p.changed.Broadcast()
	if p.checker != nil {
		p.checker.Stop()
	}
	for _, s := range p.slots {
		p.abandonLocked(s.rail, cause)
	}
	for _, t := range p.transfers {
		p.giveUpLocked(t, cause)
	}
}
