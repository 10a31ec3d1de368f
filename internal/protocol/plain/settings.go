package plain

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/rdmaconn/rdmaconn/internal/protocol/rawconn"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	// minProbes is the fewest keep-alive probes that a lost peer has missed.
	minProbes = 2
	// minTimeout is the shortest failure timeout, since TCP's keep-alive counts whole seconds.
	minTimeout = (1 + minProbes) * time.Second
	// maxProbeTime is below every system's limit on the times of keep-alive.
	maxProbeTime = 2 * time.Hour
	// netKeepalive is what package net takes a time of zero for.
	netKeepalive = 15 * time.Second
)

// settings are the options that are in force.
type settings struct {
	timeout      time.Duration
	classApplied bool
	unapplied    []string

	// firstProbes is the keep-alive that the socket has yet to be given, if startProbes has
	// not been used up.
	firstProbes net.KeepAliveConfig
	startProbes sync.Once

	probing    atomic.Bool
	probeAfter atomic.Int64 // a time.Duration
}

// keepalive returns the silence after which the peer is probed, or zero for never.
func (s *settings) keepalive() time.Duration {
	if !s.probing.Load() {
		return 0
	}
	return time.Duration(s.probeAfter.Load())
}

func (s *settings) noteUnapplied(name, why string) {
	s.unapplied = append(s.unapplied, name+" is not in force: "+why+".")
}

// apply sets the socket's options, and notes those that plain TCP cannot have.
func (c *Conn) apply(o verbs.Options) {
	s := &c.settings
	s.timeout = max(o.Timeout(), minTimeout)
	if err := c.planProbes(keepAliveConfig(s.timeout, o.Timers.Keepalive)); err != nil {
		s.noteUnapplied("FailureTimeout", err.Error())
	} else if s.timeout > o.Timeout() {
		s.noteUnapplied("FailureTimeout", fmt.Sprintf("plain TCP needs at least %v", minTimeout))
	}
	if err := c.setClass(o.Class); err != nil {
		s.noteUnapplied("Class", err.Error())
	} else {
		s.classApplied = true
	}
	if o.Timers.CM != (qos.CMTimers{}) {
		s.noteUnapplied("Timers.CM", "plain TCP has no connection manager")
	}
	if o.Timers.QP != (qos.QPTimers{}) {
		s.noteUnapplied("Timers.QP", "plain TCP has no queue pair")
	}
	if o.BusyPoll > 0 {
		s.noteUnapplied("BusyPoll", "plain TCP waits as package net does")
	}
}

// keepAliveConfig returns the probes with which TCP gives up on an idle peer within
// timeout, unless the user's keepalive leaves no time for that.
func keepAliveConfig(timeout, keepalive time.Duration) net.KeepAliveConfig {
	if keepalive < 0 {
		return net.KeepAliveConfig{Idle: -1, Interval: -1, Count: -1}
	}
	inSeconds := func(d time.Duration) time.Duration {
		return min(max(d.Truncate(time.Second), time.Second), maxProbeTime)
	}
	idle, interval := inSeconds(cmp.Or(keepalive, timeout*2/5)), inSeconds(timeout/10)
	count := max(int((timeout-idle)/interval), minProbes)
	return net.KeepAliveConfig{Enable: true, Idle: idle, Interval: interval, Count: count}
}

// planProbes turns keep-alive on at the watchdog's first check, which is before the first
// probe is due. That saves a short connection four system calls. It does so at once if there
// is no watchdog, or if the socket might refuse.
func (c *Conn) planProbes(config net.KeepAliveConfig) error {
	if _, isTCP := c.socket.(*net.TCPConn); !isTCP || !hasTCPState || !config.Enable {
		return c.SetKeepAliveConfig(config)
	}
	c.settings.firstProbes = config
	c.settings.record(config)
	return nil
}

// ensureProbes carries out the plan of planProbes, unless that has been done.
func (c *Conn) ensureProbes() {
	c.settings.startProbes.Do(func() {
		config := c.settings.firstProbes
		if !config.Enable {
			return
		}
		// Setting the idle time can send a probe at once, so the others are set before it.
		// These fail only if the connection is closed.
		_ = c.socket.SetKeepAliveConfig(net.KeepAliveConfig{Idle: -1, Interval: config.Interval, Count: config.Count})
		_ = c.socket.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: config.Idle, Interval: -1, Count: -1})
	})
}

func (c *Conn) setClass(class qos.Class) error {
	switch {
	case class.TrafficClass() == 0:
		return nil
	case c.socket == nil:
		return rawconn.ErrNoSocket
	case runtime.GOOS == "windows":
		return errors.New("this system does not let a program set the DSCP")
	case addrOf(c.socket.RemoteAddr()).Addr().Is4():
		return ipv4.NewConn(c.socket).SetTOS(int(class.TrafficClass()))
	}
	return ipv6.NewConn(c.socket).SetTrafficClass(int(class.TrafficClass()))
}

// SetKeepAlivePeriod is as for net.TCPConn.
func (c *Conn) SetKeepAlivePeriod(d time.Duration) error {
	on := c.settings.probing.Load()
	return c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: on, Idle: d, Interval: -1, Count: -1})
}

// SetKeepAliveConfig is as for net.TCPConn.
func (c *Conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	c.ensureProbes()
	if err := c.Configure(func(s Socket) error { return s.SetKeepAliveConfig(config) }); err != nil {
		return err
	}
	c.settings.record(config)
	return nil
}

func (s *settings) record(config net.KeepAliveConfig) {
	s.probing.Store(config.Enable)
	if config.Idle >= 0 {
		s.probeAfter.Store(int64(cmp.Or(config.Idle, netKeepalive)))
	}
}

// Info describes the connection. It gives no DetectionTime, because TCP's acks may come
// from a proxy.
func (c *Conn) Info() verbs.Info {
	local, remote := addrOf(c.LocalAddr()), addrOf(c.RemoteAddr())
	return verbs.Info{
		Local:            local,
		Remote:           remote,
		Path:             provider.Path{Provider: Provider{}, Local: local.Addr(), Remote: remote},
		Timers:           qos.Timers{Keepalive: c.settings.keepalive()},
		Lingers:          true,
		PeerMaySendFirst: true,
		ClassApplied:     c.settings.classApplied,
		Unapplied:        slices.Clone(c.settings.unapplied),
	}
}

// addrOf returns the zero AddrPort for anything but a TCP address.
func addrOf(a net.Addr) netip.AddrPort {
	tcp, _ := a.(*net.TCPAddr)
	addr := tcp.AddrPort()
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}
