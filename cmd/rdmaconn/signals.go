package main

import (
	"context"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
)

// A drainSignal passes the first SIGTERM to a command that wants to finish its work.
type drainSignal struct {
	wanted   atomic.Bool
	received chan struct{}
}

// drainSignalKey is the key of a *drainSignal in the command's context.
type drainSignalKey struct{}

// watchSignals returns the command's context, which ends at SIGINT or SIGTERM. A further
// signal kills the process. If the command has called notifyDrain, and the first signal is
// SIGTERM, the context ends only at the second.
func watchSignals() context.Context {
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	drain := &drainSignal{received: make(chan struct{})}
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		first := <-signals
		if first == syscall.SIGTERM && drain.wanted.Load() {
			close(drain.received)
			<-signals
		}
		signal.Stop(signals)
		cancel()
	}()
	return context.WithValue(ctx, drainSignalKey{}, drain)
}

// notifyDrain makes SIGTERM close the returned channel instead of ending ctx. It returns
// nil if ctx does not come from watchSignals.
func notifyDrain(ctx context.Context) <-chan struct{} {
	drain, ok := ctx.Value(drainSignalKey{}).(*drainSignal)
	if !ok {
		return nil
	}
	drain.wanted.Store(true)
	return drain.received
}
