package listen

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// maxPortTries bounds the search for a port that every provider has free.
	maxPortTries = 16
	// settleDelay lets a burst of changes pass, such as a new device and its addresses.
	settleDelay = 50 * time.Millisecond
	// rebindInterval is how often a failed binding is retried when nothing changes.
	rebindInterval = 2 * time.Second
	// openGrace is how long Close waits for a socket that is being opened.
	openGrace = time.Second
)

// ErrClosed is the error of the bindings that ended because the listener was closed.
var ErrClosed = errors.New("the listener was closed")

var errUnwanted = errors.New("the address has gone, or a device now serves it")

// A Socket is one provider's hold on one address and port.
type Socket interface {
	Addr() netip.AddrPort
	Close() error
}

// A Binder holds one port number on all the providers and addresses that should
// have it, and follows them as they come and go.
type Binder[S Socket] struct {
	// open binds a socket.
	open func(p verbs.Provider, addr netip.AddrPort) (S, error)
	// serve uses a socket until ctx ends, or returns why it cannot go on.
	serve  func(ctx context.Context, p verbs.Provider, s S) error
	tracer Tracer
	family verbs.Family
	tcp    TCPPort
	// identity returns what probes are told. It is nil if they are refused.
	identity func() (id uint64, addrs []probe.Address)

	addr    netip.AddrPort // constant once start has returned
	changed chan struct{}  // wakes the goroutine that follows changes
	// closing is closed as soon as Close is called, by beginClose.
	closing    chan struct{}
	beginClose func()
	cancel     context.CancelFunc
	running    sync.WaitGroup

	mu        sync.Mutex
	providers []verbs.Provider
	bindings  []*binding[S]
	// outdated means that the last listing of some provider's addresses failed.
	outdated bool
	// snapshot is a copy of bindings that can be read without mu.
	snapshot atomic.Pointer[[]dial.Attempt]
}

// A binding is a socket that should exist, or the reason why it does not.
type binding[S Socket] struct {
	target
	socket S                  // open if err is nil
	stop   context.CancelFunc // nil until the socket is served
}

// newBinder returns a Binder whose open and serve the caller must set before start.
func newBinder[S Socket](cfg Config) *Binder[S] {
	b := &Binder[S]{
		providers: cfg.Providers,
		tracer:    cfg.Tracer,
		family:    cfg.Family,
		changed:   make(chan struct{}, 1),
		closing:   make(chan struct{}),
	}
	b.beginClose = sync.OnceFunc(func() { close(b.closing) })
	return b
}

// Addr returns the address listened on, with the port that was chosen.
func (b *Binder[S]) Addr() netip.AddrPort { return b.addr }

// Bindings lists the bindings. Those that have no socket have Err set.
func (b *Binder[S]) Bindings() []dial.Attempt { return slices.Clone(*b.snapshot.Load()) }

// sockets returns the sockets that are open.
func (b *Binder[S]) sockets() (open []S) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, bd := range b.bindings {
		if bd.err == nil {
			open = append(open, bd.socket)
		}
	}
	return open
}

// Close returns once the port is free, except on a device that takes longer than
// openGrace to open. It may be called more than once.
func (b *Binder[S]) Close() {
	b.beginClose()
	b.mu.Lock()
	b.cancel()
	b.providers = nil // a reconcile that is waiting for the lock then binds nothing
	b.unbindAllLocked()
	b.mu.Unlock()
	b.running.Wait()
}

// start binds addr and begins to serve. It fails only if no provider can bind, a TCP
// port that it needs cannot be had, or the user's Control returns an error.
func (b *Binder[S]) start(addr netip.AddrPort) error {
	if addr.Addr().IsUnspecified() {
		// As in package net, either wildcard means both families, unless the network names one.
		addr = netip.AddrPortFrom(b.family.Wildcard(), addr.Port())
	}
	// Watching begins first, so that no change is missed.
	stopWatching, mustPoll := b.watch()

	b.mu.Lock()
	defer b.mu.Unlock()
	b.choosePortLocked(addr)
	if failed := b.fatalFailuresLocked(); failed != nil {
		b.unbindAllLocked()
		stopWatching()
		return failed
	}

	ctx, cancel := context.WithCancel(context.Background())
	b.cancel = cancel
	b.serveNewLocked(ctx)
	b.running.Go(func() {
		defer stopWatching()
		b.followChanges(ctx, mustPoll)
	})
	return nil
}

// fatalFailuresLocked returns the failures for which the listener cannot start, if any.
func (b *Binder[S]) fatalFailuresLocked() dial.AttemptsError {
	for _, bd := range b.bindings {
		if bd.provider == b.tcp.holder() && bd.err != nil {
			return dial.AttemptsError{b.attempt(bd)}
		}
	}
	if b.anyLocked(func(err error) bool { return err == nil }) && !b.anyLocked(verbs.IsControlError) {
		return nil
	}
	return slices.DeleteFunc(b.Bindings(), func(a dial.Attempt) bool { return a.Err == nil })
}

// choosePortLocked makes the first bindings. For port 0, the first provider picks
// a port. If another provider finds that port in use, all of them start again.
func (b *Binder[S]) choosePortLocked(addr netip.AddrPort) {
	for try := 1; ; try++ {
		b.addr = addr
		b.reconcileLocked()
		inUse := b.anyLocked(func(err error) bool { return errors.Is(err, syscall.EADDRINUSE) })
		if addr.Port() != 0 || !inUse || try == maxPortTries {
			return
		}
		b.unbindAllLocked()
	}
}

// anyLocked reports whether match is true of some binding's error.
func (b *Binder[S]) anyLocked(match func(error) bool) bool {
	return slices.ContainsFunc(b.bindings, func(bd *binding[S]) bool { return match(bd.err) })
}

// watch subscribes to changes of links, addresses and devices. mustPoll means that
// some provider cannot report them.
func (b *Binder[S]) watch() (stop func(), mustPoll bool) {
	notify := func(c verbs.Change) {
		if c.Kind != verbs.NeighbourChanged && c.Kind != verbs.PathChanged {
			b.signalChange()
		}
	}
	var stops []func()
	for _, p := range b.providers {
		stopOne, err := verbs.WatchHost(p, notify)
		if err == nil {
			stops = append(stops, stopOne)
		} else if !errors.Is(err, verbs.ErrNoDevice) {
			mustPoll = true
		}
	}
	stop = func() {
		for _, stopOne := range stops {
			stopOne()
		}
	}
	return stop, mustPoll
}

func (b *Binder[S]) signalChange() {
	select {
	case b.changed <- struct{}{}:
	default:
	}
}

// followChanges keeps the bindings up to date until ctx ends.
func (b *Binder[S]) followChanges(ctx context.Context, mustPoll bool) {
	// A device becomes usable a little after it is announced, so each change is
	// examined a second time.
	recheck := false
	for {
		var poll <-chan time.Time
		if mustPoll || recheck || b.hasFailure() {
			poll = time.After(rebindInterval)
		}
		select {
		case <-ctx.Done():
			return
		case <-poll:
			recheck = false
		case <-b.changed:
			recheck = true
			if backoff.Sleep(ctx, settleDelay) != nil {
				return
			}
		}
		b.mu.Lock()
		b.reconcileLocked()
		b.serveNewLocked(ctx)
		b.mu.Unlock()
	}
}

func (b *Binder[S]) hasFailure() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.outdated || b.anyLocked(isFailure)
}

// isFailure reports whether a binding's error is worth reporting and retrying. A
// missing device is not: it is normal, and its arrival is announced. Other causes,
// such as a port in use, may pass without any announcement.
func isFailure(err error) bool {
	return err != nil && (!errors.Is(err, verbs.ErrNoDevice) || verbs.Retryable(err))
}

// reconcileLocked closes and opens sockets until the bindings match planTargets.
func (b *Binder[S]) reconcileLocked() {
	// Whether software may have an adapter's address shows only when the adapter tries it.
	before := b.refusedLocked()
	b.applyPlanLocked()
	if !slices.Equal(before, b.refusedLocked()) {
		b.applyPlanLocked()
	}
}

// refusedLocked returns the addresses of the bindings that are refused.
func (b *Binder[S]) refusedLocked() []netip.Addr {
	var addrs []netip.Addr
	for _, bd := range b.bindings {
		if bd.refused {
			addrs = append(addrs, bd.addr)
		}
	}
	return addrs
}

func (b *Binder[S]) applyPlanLocked() {
	current := make([]target, len(b.bindings))
	for i, bd := range b.bindings {
		current[i] = bd.target
	}
	targets, complete := planTargets(b.providers, b.addr.Addr(), b.family, b.tcp.holder(), current)
	b.outdated = !complete
	// Unbinding comes first, because a new device may need the port that software has.
	for _, bd := range b.bindings {
		wanted := slices.ContainsFunc(targets, func(t target) bool { return t.err == nil && t.samePlace(bd.target) })
		if !wanted {
			b.unbindLocked(bd, errUnwanted)
		}
	}
	bindings := make([]*binding[S], len(targets))
	for i, t := range targets {
		bindings[i] = b.bindingForLocked(t)
	}
	b.bindings = bindings
	b.publishLocked()
}

// bindingForLocked returns t's binding if that is open, and otherwise a new one.
func (b *Binder[S]) bindingForLocked(t target) *binding[S] {
	var previous *binding[S]
	if i := slices.IndexFunc(b.bindings, func(bd *binding[S]) bool { return bd.samePlace(t) }); i >= 0 {
		previous = b.bindings[i]
	}
	if previous != nil && previous.err == nil {
		return previous
	}
	bd := &binding[S]{target: t}
	if previous != nil && previous.stop != nil && t.provider == b.tcp.holder() && b.tcp.Adopted != nil {
		return previous // an adopted socket cannot be opened again
	}
	if t.err == nil {
		b.bindLocked(bd)
	}
	// A failure that repeats on each retry is reported only once.
	worthReporting := (isFailure(bd.err) && !errors.Is(bd.err, ErrClosed)) || bd.refused
	if worthReporting && (previous == nil || previous.err.Error() != bd.err.Error()) {
		b.tracer.Bound(b.attempt(bd))
	}
	return bd
}

func (b *Binder[S]) bindLocked(bd *binding[S]) {
	port := b.addr.Port()
	bd.socket, bd.err = b.openUnlessClosing(bd.provider, netip.AddrPortFrom(bd.addr, port))
	mayLackIPv6 := bd.err != nil && !errors.Is(bd.err, syscall.EADDRINUSE) && !verbs.IsControlError(bd.err)
	if mayLackIPv6 && bd.addr.IsUnspecified() && b.family == verbs.AnyFamily {
		bd.socket, bd.err = b.openUnlessClosing(bd.provider, netip.AddrPortFrom(netip.IPv4Unspecified(), port))
	}
	bd.err = verbs.ExplainShortage(bd.err)
	bd.refused = ownsAddresses(bd.provider) && bd.err != nil && !isFailure(bd.err)
	if bd.err == nil && port == 0 {
		b.addr = netip.AddrPortFrom(b.addr.Addr(), bd.socket.Addr().Port())
	}
}

// openUnlessClosing calls open, which may have to open a device. If Close would wait too
// long for that, the socket is left to be closed when it arrives.
func (b *Binder[S]) openUnlessClosing(p verbs.Provider, addr netip.AddrPort) (none S, _ error) {
	select {
	case <-b.closing:
		return none, ErrClosed
	default:
	}
	var socket S
	var err error
	opened := make(chan struct{})
	go func() {
		defer close(opened)
		socket, err = b.open(p, addr)
	}()
	select {
	case <-opened:
		return socket, err
	case <-b.closing:
	}
	select {
	case <-opened:
		return socket, err
	case <-time.After(openGrace):
	}
	go func() {
		<-opened
		if err == nil {
			socket.Close()
		}
	}()
	return none, ErrClosed
}

// unbindLocked closes bd's socket, if it has one, and records the reason.
func (b *Binder[S]) unbindLocked(bd *binding[S], reason error) {
	if bd.err != nil {
		return
	}
	bd.err = reason
	b.publishLocked()
	if bd.stop != nil {
		bd.stop()
		b.tracer.Bound(b.attempt(bd))
	}
	bd.socket.Close()
}

func (b *Binder[S]) unbindAllLocked() {
	for _, bd := range b.bindings {
		b.unbindLocked(bd, ErrClosed)
	}
}

// serveNewLocked starts a goroutine for each open socket that has none.
func (b *Binder[S]) serveNewLocked(ctx context.Context) {
	for _, bd := range b.bindings {
		if bd.err != nil || bd.stop != nil {
			continue
		}
		socketCtx, stop := context.WithCancel(ctx)
		bd.stop = stop
		b.tracer.Bound(b.attempt(bd))
		b.running.Go(func() { b.serveSocket(socketCtx, bd) })
	}
}

// serveSocket serves bd. If its socket fails, it asks for a new one to be bound.
func (b *Binder[S]) serveSocket(ctx context.Context, bd *binding[S]) {
	err := b.serve(ctx, bd.provider, bd.socket)
	if ctx.Err() != nil {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.unbindLocked(bd, fmt.Errorf("stopped: %w", err))
	b.signalChange()
}

func (b *Binder[S]) attempt(bd *binding[S]) dial.Attempt {
	addr := netip.AddrPortFrom(bd.addr, b.addr.Port())
	if b.tcp.excludes(bd.provider) {
		return dial.Attempt{Provider: b.tcp.servesInstead, Addr: addr, Err: bd.err}
	}
	return dial.Attempt{Provider: bd.provider, Addr: addr, Err: bd.err}
}

// publishLocked updates what Bindings returns.
func (b *Binder[S]) publishLocked() {
	attempts := make([]dial.Attempt, len(b.bindings))
	for i, bd := range b.bindings {
		attempts[i] = b.attempt(bd)
	}
	b.snapshot.Store(&attempts)
}
