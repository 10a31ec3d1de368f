package conn

import (
	"cmp"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/qos"
)

// A keepAlive holds the fields KeepAlive and KeepAliveConfig of a Dialer or a ListenConfig.
type keepAlive struct {
	period     time.Duration
	config     net.KeepAliveConfig
	hasControl bool
}

func (d *Dialer) keepAlive() keepAlive {
	return keepAlive{d.KeepAlive, d.KeepAliveConfig, d.Control != nil || d.ControlContext != nil}
}

func (lc *ListenConfig) keepAlive() keepAlive {
	return keepAlive{lc.KeepAlive, lc.KeepAliveConfig, lc.Control != nil}
}

// wanted combines the fields as package net does. ok is false if they ask for nothing, which
// leaves the probes that FailureTimeout needs.
func (k keepAlive) wanted() (config net.KeepAliveConfig, ok bool) {
	switch {
	case k.config.Enable:
		return k.config, true
	case k.period > 0:
		return net.KeepAliveConfig{Enable: true, Idle: k.period}, true
	case k.period < 0 && !k.hasControl:
		// Beside a Control, a negative period is how a program such as gRPC keeps package net
		// from overwriting the probes that the function has turned on.
		return net.KeepAliveConfig{Idle: -1, Interval: -1, Count: -1}, true
	}
	return net.KeepAliveConfig{}, false
}

// hasten returns t with its Keepalive set, if k asks for earlier probes than a back end would
// derive from failureTimeout. Later ones would break the bound that failureTimeout sets.
func (k keepAlive) hasten(t qos.Timers, failureTimeout time.Duration) qos.Timers {
	config, _ := k.wanted()
	idle := cmp.Or(config.Idle, netKeepAliveTime)
	// Software iWARP derives the longest time.
	latest := cmp.Or(failureTimeout, qos.DefaultFailureTimeout) / 5 * 2
	if !config.Enable || t.Keepalive != 0 || idle < 0 || idle >= latest {
		return t
	}
	// TCP counts whole seconds, so a program that gives a few nanoseconds gets no flood of probes.
	if rounded := (idle + time.Second - 1).Truncate(time.Second); rounded < latest {
		t.Keepalive = rounded
	}
	return t
}

// apply sets the option of a new plain connection. Over RDMA it only makes Info.Unapplied
// report what is not met.
func (k keepAlive) apply(c *Conn) {
	if config, ok := k.wanted(); ok {
		_ = c.SetKeepAliveConfig(config) // as in package net, a connection is of use without it
	}
}
