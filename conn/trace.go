package conn

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A Stage is a step in opening a connection.
type Stage = provider.Stage

// The stages. A back end skips those that it does not need.
const (
	StageLookup  = provider.StageLookup  // host name to IP addresses
	StagePaths   = provider.StagePaths   // Dialer.Paths
	StageAddress = provider.StageAddress // IP address to device and link address
	StageRoute   = provider.StageRoute   // link address to route
	StageQP      = provider.StageQP      // creating the queue pair
	StageMemory  = provider.StageMemory  // registering buffers
	StageConnect = provider.StageConnect // the dialer's handshake
	StageAccept  = provider.StageAccept  // the listener's handshake
	StageBind    = provider.StageBind    // binding the port
)

// A Trace is a set of hooks, any of which may be nil. They are called from many
// goroutines at once, also after Dial has returned, and must not block.
// Only PathChanged may close the connection that it is called for.
type Trace struct {
	// StageStart is called when a stage begins, and StageDone when it ends.
	StageStart func(Step)
	StageDone  func(step Step, took time.Duration, err error)
	// Retry is called when an attempt has failed and will be made again, and
	// when a listener has to wait for a free file descriptor.
	Retry func(failed Attempt, delay time.Duration)
	// AttemptFailed is called when a dialer gives up one way of connecting, and
	// when a request to a listener does not become a connection.
	AttemptFailed func(Attempt)
	// Connected is called when a connection has been dialed, or is ready to be
	// accepted.
	Connected func(Info)
	// Bound is called when a listener starts to serve an address, and with an
	// error when it cannot or stops. It must not close that listener.
	Bound func(Attempt)
	// PathChanged is called when a path of a multipath connection changes its
	// state. The calls for one connection come one at a time, in order.
	PathChanged func(PathEvent)
}

// A Step is one stage of one attempt.
type Step struct {
	Stage Stage
	// Provider and Remote are zero in the stages that come before any attempt.
	Provider provider.Provider
	Remote   netip.AddrPort
}

// connected calls the Connected hook, if there is one. Only then does it call
// info, which takes the connection's lock and allocates.
func (t *Trace) connected(info func() Info) {
	if t != nil && t.Connected != nil {
		t.Connected(info())
	}
}

// attemptFailed calls the AttemptFailed hook, if there is one.
func (t *Trace) attemptFailed(a dial.Attempt) {
	if t != nil && t.AttemptFailed != nil {
		t.AttemptFailed(Attempt(a))
	}
}

// A tracer implements dial.Tracer and listen.Tracer with a Trace, which may be nil.
type tracer struct{ hooks *Trace }

func (t tracer) Stages(p provider.Provider, remote netip.AddrPort) verbs.Trace {
	hooks := t.hooks
	if hooks == nil || (hooks.StageStart == nil && hooks.StageDone == nil) {
		return nil
	}
	return func(stage Stage) func(error) {
		step := Step{Stage: stage, Provider: p, Remote: remote}
		start := time.Now()
		if hooks.StageStart != nil {
			hooks.StageStart(step)
		}
		return func(err error) {
			if hooks.StageDone != nil {
				hooks.StageDone(step, time.Since(start), err)
			}
		}
	}
}

// Retry also counts the retry.
func (t tracer) Retry(failed dial.Attempt, delay time.Duration) {
	process.count(failed.Provider, func(s *counts) { s.Retries++ })
	if t.hooks != nil && t.hooks.Retry != nil {
		t.hooks.Retry(Attempt(failed), delay)
	}
}

// AttemptFailed also counts the attempt, if it shows a failure of its provider.
func (t tracer) AttemptFailed(a dial.Attempt) {
	if a.WasMade() && !errors.Is(a.Err, context.Canceled) {
		process.count(a.Provider, func(s *counts) { s.failedAttempts++ })
	}
	t.hooks.attemptFailed(a)
}

func (t tracer) Bound(a dial.Attempt) {
	if t.hooks != nil && t.hooks.Bound != nil {
		t.hooks.Bound(Attempt(a))
	}
}

func (t tracer) PathEvents() func(multipath.Event) {
	if t.hooks == nil || t.hooks.PathChanged == nil {
		return nil
	}
	return func(e multipath.Event) { t.hooks.PathChanged(pathEvent(e)) }
}
