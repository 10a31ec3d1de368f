package datagram

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
)

// Close ends pending calls, and waits until the messages written to links have reached
// their peers, as package closing decides. It then calls unbind, which must close the
// sockets and wait for their Serve to return. A second Close fails, but waits for unbind too.
func (t *Table) Close(unbind func()) error {
	t.mu.Lock()
	if t.closed {
		t.mu.Unlock()
		<-t.unbound
		return net.ErrClosed
	}
	t.closed = true
	t.unbound = make(chan struct{})
	// Each link has a reader of its own, so only the table's callers count. A write that
	// is interrupted sends nothing, and so is no more of a cancellation than a read.
	interrupted := t.reading.Load() > 0 || t.writing.Load() > 0
	options := closing.Options{InterruptedRead: interrupted, Patient: !interrupted}
	t.cancel(net.ErrClosed)
	for _, entries := range t.peers {
		for _, p := range entries {
			p.stopRecovery()
		}
	}
	var working, lost []*link
	for l := range t.links {
		if l.lossReported {
			lost = append(lost, l)
		} else {
			working = append(working, l)
		}
	}
	t.mu.Unlock()
	t.gate.close()

	// The peer of such a link has gone or restarted, which an event has reported.
	for _, l := range lost {
		l.conn.Abort()
	}
	errs := make([]error, len(working))
	var closers sync.WaitGroup
	for i, l := range working {
		closers.Go(func() {
			if err := l.closeForTable(options); err != nil {
				errs[i] = fmt.Errorf("connection to %v: %w", l.addr, err)
			}
		})
	}
	closers.Wait()
	unbind()
	close(t.unbound)

	err := errors.Join(errs...)
	if !errors.Is(err, closing.ErrUnproven) { // or else a link may still be running
		t.running.Wait()
	}
	return err
}

// close waits for the frame that is being written, and then until all frames have
// reached the peer. Later calls return the same result.
func (l *link) close() error {
	l.lockWrites()
	defer l.unlockWrites()
	return l.closeStream(closing.Options{Patient: true})
}

// closeStream closes the stream, once. It needs writeLock.
func (l *link) closeStream(o closing.Options) error {
	if !l.closed {
		l.closed = true
		l.closeErr = l.conn.CloseWith(o)
	}
	return l.closeErr
}

// closeForTable is like close, but its wait for the last frame is limited in the same
// way as the wait for the peer, which may have stopped reading.
func (l *link) closeForTable(o closing.Options) error {
	w := &frameWaiter{link: l, options: o, since: time.Now()}
	err := closing.Finish(w, l.table.cfg.Timeout(), o)
	if err != nil {
		return fmt.Errorf("its last message was not taken: %w", err)
	}
	return w.closeErr
}

// A frameWaiter is a closing.Conn that waits for a link's writeLock, and closes the
// stream when it is released.
type frameWaiter struct {
	link    *link
	options closing.Options
	since   time.Time

	locked   bool
	closeErr error
}

func (w *frameWaiter) Wait(limit time.Duration) closing.Status {
	l := w.link
	select {
	case l.writeLock <- struct{}{}:
		w.locked = true
	case <-time.After(limit):
	}
	if w.locked {
		return closing.Status{Done: true}
	}
	// How much is left of the frame is not known here.
	return closing.Status{
		Unproven: 1,
		Since:    w.since,
		Progress: uint64(l.conn.Stats().BytesSent),
		Delivery: l.conn.Delivery(),
	}
}

func (w *frameWaiter) Release() {
	l := w.link
	if !w.locked {
		l.conn.Abort()
		l.lockWrites()
	}
	defer l.unlockWrites()
	w.closeErr = l.closeStream(w.options)
}
