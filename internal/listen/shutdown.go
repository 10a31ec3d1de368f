package listen

import (
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// closeGrace bounds how long closing a listener that serves plain TCP waits for Accept
// to take the connections that were open.
const closeGrace = 250 * time.Millisecond

// Drain refuses new connections. Accept returns those that are queued or on their way, and
// then fails with net.ErrClosed. The listener keeps its port until Close. Drain fails
// with net.ErrClosed after Drain, StopAccepting or Close.
func (l *StreamListener[C]) Drain() error {
	if l.draining.Swap(true) || l.ctx.Err() != nil {
		return net.ErrClosed
	}
	if !l.config.PlainTCP {
		l.queue.drain()
		return nil
	}
	go func() {
		defer l.queue.drain()
		for _, socket := range l.binder.sockets() {
			if tcp, ok := socket.(verbs.PlainListener); ok {
				tcp.EndPlainWaits()
			}
		}
	}()
	return nil
}

// handOverPlain lets Accept return the connections that a net.Listener would have returned
// by now. A silent client has been kept from it for up to PlainWait, and closing would reset
// every one that connected in that time.
func (l *StreamListener[C]) handOverPlain() {
	if !l.config.PlainTCP {
		return
	}
	_ = l.Drain() // it may have been called before
	for end := time.Now().Add(closeGrace); !l.queue.isDrained() && time.Now().Before(end); {
		time.Sleep(time.Millisecond)
	}
}

// StopAccepting makes Accept fail, refuses new connections, and aborts those that have not
// been accepted. It keeps the port until Close, so that the accepted ones can replace their
// paths. It fails with net.ErrClosed after StopAccepting or Close.
func (l *StreamListener[C]) StopAccepting() error {
	l.handOverPlain()
	return l.failAccept(net.ErrClosed)
}

// failAccept is like StopAccepting, but does not wait, and Accept fails with cause.
func (l *StreamListener[C]) failAccept(cause error) error {
	waiting, err := l.queue.fail(cause)
	l.cancel()
	for _, c := range waiting {
		c.Abort()
	}
	return err
}

// Close frees the port, and aborts the connections that have not been accepted. A
// second Close fails with net.ErrClosed, but it too waits until the port is free.
func (l *StreamListener[C]) Close() error {
	again := l.closed.Swap(true)
	l.handOverPlain()
	waiting, _ := l.queue.close() // StopAccepting may have closed it
	l.cancelJoins()
	l.binder.Close()
	l.multipaths.EndJoins()
	for _, c := range waiting {
		c.Abort()
	}
	if again {
		return net.ErrClosed
	}
	l.handshakes.Wait()
	return nil
}
