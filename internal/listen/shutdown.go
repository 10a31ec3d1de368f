package listen

import (
	"net"
	"time"
)

// gracePolls is how often a listener that is being closed sleeps for a millisecond, while
// Accept has yet to take its connections. A count leaves out time in which the process
// did not run.
const gracePolls = 200

// Drain refuses new connections. Accept returns those that are queued or on their way, and
// then fails with net.ErrClosed. The listener keeps its port until Close, except for a TCP
// socket that it shares. Drain fails with net.ErrClosed after Drain, StopAccepting or Close.
func (l *StreamListener[C]) Drain() error {
	if !l.sharesTCP.Load() {
		return l.drainAndKeepPort()
	}
	if l.draining.Load() || l.ctx.Err() != nil || !l.closeTCPAndDrain() {
		return net.ErrClosed
	}
	return nil
}

// ShareTCP records that another process may take clients from the TCP socket.
func (l *StreamListener[C]) ShareTCP() { l.sharesTCP.Store(true) }

func (l *StreamListener[C]) drainAndKeepPort() error {
	if l.draining.Swap(true) || l.ctx.Err() != nil {
		return net.ErrClosed
	}
	if !l.config.PlainTCP {
		l.queue.drain()
		return nil
	}
	go func() {
		defer l.queue.drain()
		for _, tcp := range l.tcpListeners() {
			tcp.EndPlainWaits()
		}
	}()
	return nil
}

// awaitDrained gives Accept a short time to return the connections that a net.Listener
// would have returned by now. A silent client has been kept from it for up to PlainWait,
// and closing would otherwise reset every one that connected in that time.
func (l *StreamListener[C]) awaitDrained() {
	for i := 0; i < gracePolls && !l.queue.isDrained(); i++ {
		time.Sleep(time.Millisecond)
	}
}

// closeTCPAndDrain closes the TCP socket, and then drains the listener. Another process may
// share the socket, and from here on gets the new clients that this one would reset. It does
// not wait, and reports whether this is its first call.
func (l *StreamListener[C]) closeTCPAndDrain() (first bool) {
	l.closeTCPOnce.Do(func() {
		first = true
		// The goroutine ends with the binder, if not sooner.
		l.handshakes.Go(func() {
			defer l.queue.drain()
			for _, tcp := range l.tcpListeners() {
				tcp.CloseTCP()
			}
		})
	})
	return first
}

// StopAccepting makes Accept fail, refuses new connections, and aborts those that have not
// been accepted. It keeps the port until Close, so that the accepted ones can replace their
// paths. It fails with net.ErrClosed after StopAccepting or Close.
func (l *StreamListener[C]) StopAccepting() error {
	if l.config.PlainTCP {
		_ = l.drainAndKeepPort() // it may have been called before
		l.awaitDrained()
	}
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
	if l.config.TCP.required {
		l.closeTCPAndDrain()
		l.awaitDrained() // a second Close waits too
	}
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
