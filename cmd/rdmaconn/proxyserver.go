package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/conn"
)

// drainProgressInterval is how often a drain says what it is waiting for.
const drainProgressInterval = 5 * time.Second

// A drainListener is a listener that can stop without dropping its accept queue.
type drainListener interface {
	net.Listener
	// Drain stops new connections. Accept returns those that are waiting, and then
	// net.ErrClosed.
	Drain() error
}

// A proxyServer accepts the proxy's clients, and decides when to stop serving them.
type proxyServer struct {
	cmd      *cobra.Command
	listener drainListener
	// forward serves one client until its connection or ctx ends.
	forward func(ctx context.Context, client net.Conn) error
	limit   int64
	// drainRequested is closed to start a drain, which lasts for at most drainTimeout.
	drainRequested <-chan struct{}
	drainTimeout   time.Duration

	// open counts the clients that are being served, and interrupted those that were reset
	// because the proxy stopped.
	open, interrupted atomic.Int64
	// singlePath and multipath wait for the clients of each kind.
	singlePath, multipath sync.WaitGroup
}

// run serves clients until the command is interrupted, which counts as success, or until
// a drain has ended.
func (s *proxyServer) run() error {
	ctx, resetClients := context.WithCancel(s.cmd.Context())
	defer resetClients()
	defer closeOnCancel(ctx, s.listener)()
	finished := make(chan struct{})
	go func() {
		defer close(finished)
		s.acceptClients(ctx)
		// A lost path reconnects through the listener. Once no client can need that, a
		// successor may have the port.
		s.multipath.Wait()
		s.listener.Close()
		s.singlePath.Wait()
	}()
	select {
	case <-finished:
		return nil
	case <-s.drainRequested:
	}

	began := time.Now()
	limit := time.AfterFunc(s.drainTimeout, resetClients)
	defer limit.Stop()
	s.drain(finished)
	interrupted := s.interrupted.Load()
	switch {
	case s.cmd.Context().Err() != nil:
		logf(s.cmd, "interrupted while draining; connections reset: %d", interrupted)
		return ctx.Err()
	case interrupted > 0:
		return fmt.Errorf("--drain-timeout %v has passed; connections reset: %d", s.drainTimeout, interrupted)
	}
	logf(s.cmd, "drained in %v", round(time.Since(began)))
	return nil
}

// drain stops new connections, and reports on the others until finished is closed.
func (s *proxyServer) drain(finished <-chan struct{}) {
	_ = s.listener.Drain() // this fails only if a second signal has closed the listener
	logf(s.cmd, "draining for up to %v, or until a second signal; connections open: %d", s.drainTimeout, s.open.Load())
	progress := time.NewTicker(drainProgressInterval)
	defer progress.Stop()
	for {
		select {
		case <-progress.C:
			logf(s.cmd, "still draining; connections open: %d", s.open.Load())
		case <-finished:
			return
		}
	}
}

// acceptClients starts serving each client, until the listener is closed or drained.
func (s *proxyServer) acceptClients(ctx context.Context) {
	for {
		client, err := s.listener.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			// The process is out of descriptors or memory. Wait for connections to end.
			logf(s.cmd, "%v", err)
			time.Sleep(100 * time.Millisecond)
		case s.open.Load() >= s.limit:
			logf(s.cmd, "client %v: refused, since --max-connections %d are open", client.RemoteAddr(), s.limit)
			reset(client)
		default:
			s.start(ctx, client)
		}
	}
}

// start serves client in a goroutine of its own.
func (s *proxyServer) start(ctx context.Context, client net.Conn) {
	group := &s.singlePath
	if c, ok := client.(*conn.Conn); ok && c.Info().Paths != nil {
		group = &s.multipath
	}
	s.open.Add(1)
	group.Go(func() {
		defer s.open.Add(-1)
		err := s.forward(ctx, client)
		switch {
		case err == nil:
		case ctx.Err() != nil:
			s.interrupted.Add(1)
		default:
			logf(s.cmd, "client %v: %v", client.RemoteAddr(), err)
		}
	})
}
