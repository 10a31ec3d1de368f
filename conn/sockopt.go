package conn

import (
	"cmp"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/plain"
)

// This file has the options of a *net.TCPConn. Code that finds these methods often gives up
// on a connection if they fail. So a stream over RDMA accepts each call, and reports in
// Info.Unapplied what it does not do.

// socketOptions are the options that a stream over RDMA has been asked for.
type socketOptions struct {
	mu sync.Mutex
	// keepAliveOn and keepAliveOff are both false until the first call. probeAfter and
	// giveUpAfter are zero until they have been given.
	keepAliveOn, keepAliveOff bool
	probeAfter, giveUpAfter   time.Duration
	readBuffer, writeBuffer   bool
}

// These are package net's defaults for keep-alive.
const (
	netKeepAliveTime  = 15 * time.Second
	netKeepAliveCount = 9
)

// SetNoDelay is the method of [net.TCPConn] on a plain connection. Over RDMA it changes
// nothing, because a stream never waits to join a lone write with later ones. That is what
// true asks for, and false allows.
func (c *Conn) SetNoDelay(noDelay bool) error {
	if c.plain != nil {
		return c.configure(func(s plain.Socket) error { return s.SetNoDelay(noDelay) })
	}
	return c.recordOption(func(*socketOptions) {})
}

// SetKeepAlive is the method of [net.TCPConn] on a plain connection. Over RDMA it changes
// nothing: an idle peer is probed unless Timers.Keepalive was negative when the stream was
// opened. If that is not what keepalive asks for, [Info.Unapplied] says so.
func (c *Conn) SetKeepAlive(keepalive bool) error {
	return c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: keepalive, Idle: -1, Interval: -1, Count: -1})
}

// SetKeepAlivePeriod is the method of [net.TCPConn] on a plain connection. Over RDMA it
// changes nothing: Timers.Keepalive says when an idle peer is probed, by default well within
// FailureTimeout. If that is later than d, [Info.Unapplied] says so.
func (c *Conn) SetKeepAlivePeriod(d time.Duration) error {
	if c.plain != nil {
		return c.opError("set", c.plain.SetKeepAlivePeriod(d))
	}
	return c.recordOption(func(o *socketOptions) { o.setProbeAfter(d) })
}

// SetKeepAliveConfig is the method of [net.TCPConn] on a plain connection. Over RDMA it is
// like [Conn.SetKeepAlive] and [Conn.SetKeepAlivePeriod] together. [Info.Unapplied] also
// says if FailureTimeout is longer than the time in which config would give up on a peer.
func (c *Conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	if c.plain != nil {
		return c.opError("set", c.plain.SetKeepAliveConfig(config))
	}
	return c.recordOption(func(o *socketOptions) {
		o.keepAliveOn, o.keepAliveOff = config.Enable, !config.Enable
		o.setProbeAfter(config.Idle)
		if config.Interval >= 0 && config.Count >= 0 {
			count := time.Duration(cmp.Or(config.Count, netKeepAliveCount))
			o.giveUpAfter = o.probeAfter + count*cmp.Or(config.Interval, netKeepAliveTime)
		}
	})
}

// setProbeAfter reads d as package net does, where a negative time changes nothing.
func (o *socketOptions) setProbeAfter(d time.Duration) {
	if d >= 0 {
		o.probeAfter = cmp.Or(d, netKeepAliveTime)
	}
}

// SetReadBuffer is the method of [net.TCPConn] on a plain connection. Over RDMA it changes
// nothing, and [Info.Unapplied] says so: the window grows and shrinks with the traffic, up
// to the MaxWindow with which the stream was opened.
func (c *Conn) SetReadBuffer(bytes int) error {
	if c.plain != nil {
		return c.configure(func(s plain.Socket) error { return s.SetReadBuffer(bytes) })
	}
	return c.recordOption(func(o *socketOptions) { o.readBuffer = true })
}

// SetWriteBuffer is the method of [net.TCPConn] on a plain connection. Over RDMA it changes
// nothing, and [Info.Unapplied] says so: a write needs room in the peer's window.
func (c *Conn) SetWriteBuffer(bytes int) error {
	if c.plain != nil {
		return c.configure(func(s plain.Socket) error { return s.SetWriteBuffer(bytes) })
	}
	return c.recordOption(func(o *socketOptions) { o.writeBuffer = true })
}

// configure sets an option of a plain connection.
func (c *Conn) configure(set func(plain.Socket) error) error {
	return c.opError("set", c.plain.Configure(set))
}

// recordOption notes an option of a stream over RDMA.
func (c *Conn) recordOption(record func(*socketOptions)) error {
	if c.closing.isClosed() {
		return c.opError("set", net.ErrClosed)
	}
	c.options.mu.Lock()
	defer c.options.mu.Unlock()
	record(&c.options)
	return nil
}

// unapplied returns a sentence for each option that a stream with the given Info does not meet.
func (o *socketOptions) unapplied(info *Info) (notes []string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	note := func(setting, format string, args ...any) {
		notes = append(notes, setting+" is not in force: "+fmt.Sprintf(format, args...)+".")
	}
	switch probeAfter := info.Timers.Keepalive; {
	case probeAfter <= 0 && o.keepAliveOn:
		note("KeepAlive", "the stream was opened without probes")
	case probeAfter > 0 && o.keepAliveOff:
		note("KeepAlive", "only a negative Timers.Keepalive turns probes off")
	case o.probeAfter > 0 && probeAfter > o.probeAfter:
		note("KeepAlive", "the peer is probed after %v; set Timers.Keepalive", probeAfter)
	}
	if o.keepAliveOn && o.giveUpAfter > 0 && info.FailureTimeout > o.giveUpAfter {
		note("KeepAlive", "a silent peer is lost after %v; set FailureTimeout", info.FailureTimeout)
	}
	if o.readBuffer {
		note("SetReadBuffer", "the window follows the traffic; set MaxWindow to limit it")
	}
	if o.writeBuffer {
		note("SetWriteBuffer", "writes are limited by the peer's window; set MaxWindow there")
	}
	return notes
}
