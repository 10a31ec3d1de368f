package plain

import (
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"slices"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// bare returns err without the *net.OpError that package net puts around it.
func bare(err error) error {
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost is removed
		return op.Err
	}
	return err
}

// TCP ends a connection with one of these. After a timeout it reports the last complaint
// of the network, if there was one.
var (
	lossErrnos = []syscall.Errno{
		syscall.ECONNRESET, syscall.ECONNABORTED, syscall.ECONNREFUSED, syscall.ETIMEDOUT,
		syscall.EHOSTUNREACH, syscall.EHOSTDOWN, syscall.ENETUNREACH, syscall.ENETDOWN, syscall.ENETRESET,
	}
	// These are WSAENETRESET, WSAECONNABORTED, WSAECONNRESET and WSAETIMEDOUT.
	windowsLossErrnos = []syscall.Errno{10052, 10053, 10054, 10060}
)

// lossErrno returns the errno in err, and whether it means that the peer is lost.
func lossErrno(err error) (syscall.Errno, bool) {
	errno, _ := errors.AsType[syscall.Errno](err)
	if runtime.GOOS == "windows" {
		return errno, slices.Contains(windowsLossErrnos, errno)
	}
	return errno, slices.Contains(lossErrnos, errno)
}

// loss returns why the peer is lost, or nil.
func (c *Conn) loss() error {
	if err := c.lost.Load(); err != nil {
		return *err
	}
	return nil
}

// markLost records the first cause. TCP reports a failure to one call only, and then
// shows the others what looks like an orderly end.
func (c *Conn) markLost(cause string) {
	// The cause is text, because callers take a wrapped ETIMEDOUT for a temporary error.
	err := fmt.Errorf("%w: %s", verbs.ErrPeerLost, cause)
	c.lost.CompareAndSwap(nil, &err)
}

// ended returns the error of a connection that is closed or lost, or nil.
func (c *Conn) ended() error {
	if c.closed.Load() {
		return net.ErrClosed
	}
	return c.loss()
}

// translate turns an error of the wrapped connection into that of a stream.
func (c *Conn) translate(err error) error {
	if err == nil {
		return nil
	}
	errno, lost := lossErrno(err)
	if lost {
		c.markLost(errno.Error())
	}
	if err == io.EOF || (lost && !errno.Timeout()) || (errno == syscall.EPIPE && !c.writeShutdown.Load()) {
		c.notePeerEnded()
	}
	if ended := c.ended(); ended != nil {
		return ended
	}
	return bare(err)
}

// OnUnanswered has f called, at most once, if a call finds that the peer has closed or
// reset the connection before any of its bytes were read.
func (c *Conn) OnUnanswered(f func()) { c.onUnanswered.Store(&f) }

func (c *Conn) notePeerEnded() {
	f := c.onUnanswered.Swap(nil)
	if f != nil && c.received.Load() == 0 && !c.closed.Load() {
		(*f)()
	}
}

func (c *Conn) readError(err error) error {
	if err == io.EOF {
		c.awaitFailingWrite()
	}
	return c.translate(err)
}

// awaitFailingWrite waits for a Write that may have been given the socket's error, and
// has yet to record it. No Write blocks on a socket that is disconnected.
func (c *Conn) awaitFailingWrite() {
	if !c.writing.TryLock() {
		if state, err := c.tcpState(); err != nil || !state.disconnected {
			return
		}
		c.writing.Lock()
	}
	c.writing.Unlock()
}
