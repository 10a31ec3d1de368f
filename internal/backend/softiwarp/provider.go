// Package softiwarp is iWARP in software: RDMAP, DDP and MPA over the system's
// TCP, as a verbs.Provider.
//
// A queue pair has no goroutine of its own. PostSend writes to the socket, and
// Poll and Wait read from it. A goroutine exists only while the socket is behind
// with output, or is being closed with output undelivered.
package softiwarp

import (
	"context"
	"fmt"
	"math"
	"runtime"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/base/sealed"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/provider"
)

const (
	maxQueueDepth = 1 << 16
	maxSegments   = 32
	maxInline     = 4 << 20
	maxMessage    = math.MaxInt32
	// maxReadDepth and maxPrivateData are siw's limits, so that what works here
	// works there.
	maxReadDepth   = 128
	maxPrivateData = 251

	// maxOverhead is the most that an FPDU adds to its payload.
	maxOverhead = mpa.LengthLen + ddp.UntaggedLen + 3 + mpa.CRCLen

	minFPDU = 128
	maxFPDU = mpa.LengthLen + mpa.MaxULPDU + 2 + mpa.CRCLen
)

// Config configures a Provider. Package iwarp documents the exported fields.
type Config struct {
	DisableCRC        bool
	MPARevision       int
	MaxFPDU           int
	CongestionControl string

	// portable selects, on any system, the socket and the timers that need
	// nothing of Linux.
	portable bool
}

func (c Config) validate() error {
	switch {
	case c.MPARevision < 0 || c.MPARevision > 2:
		return fmt.Errorf("iwarp: MPARevision is %d, and must be 1 or 2", c.MPARevision)
	case c.MaxFPDU != 0 && c.MaxFPDU < minFPDU:
		return fmt.Errorf("iwarp: MaxFPDU is %d, and must be at least %d", c.MaxFPDU, minFPDU)
	case c.CongestionControl != "" && runtime.GOOS != "linux":
		return fmt.Errorf("iwarp: CongestionControl cannot be set on %s", runtime.GOOS)
	}
	return nil
}

// inspects reports whether the watchdog can ask TCP about the peer.
func (c Config) inspects() bool { return canInspect && !c.portable }

// maxPayload returns the most payload in one FPDU, whichever its header.
func (c Config) maxPayload() int {
	size := maxFPDU
	if c.MaxFPDU != 0 {
		size = min(c.MaxFPDU, size)
	}
	n := size&^3 - mpa.FPDULen(ddp.UntaggedLen)
	if n >= largePayload {
		return n &^ 63 // so that copies begin on cache lines
	}
	return n
}

// A Provider implements verbs.Provider. It has no state, so two with the same
// Config are equal.
type Provider struct {
	sealed.Seal
	config Config
}

var _ verbs.Provider = Provider{}

// New returns a Provider. A bad Config fails its every use.
func New(c Config) Provider { return Provider{config: c} }

// Network implements provider.Provider.
func (Provider) Network() string { return "iwarp" }

// Backend implements provider.Provider.
func (Provider) Backend() provider.Backend { return provider.Software }

// Devices implements provider.Provider.
func (p Provider) Devices() ([]provider.Device, error) {
	if err := p.config.validate(); err != nil {
		return nil, err
	}
	devices, err := netinfo.Devices()
	devices = slices.Clone(devices)
	for i := range devices {
		devices[i].MTU = p.payloadOf(devices[i].MTU, false)
	}
	return devices, err
}

// payloadOf returns the payload of a Write that fills an IP packet of mtu bytes.
func (p Provider) payloadOf(mtu int, ipv6 bool) int {
	const tcpHeader, ipv4Header, ipv6Header = 32, 20, 40 // with timestamps
	mtu -= tcpHeader + mpa.FPDULen(ddp.TaggedLen) + ipv4Header
	if ipv6 {
		mtu -= ipv6Header - ipv4Header
	}
	return max(min(mtu, p.config.maxPayload()), 0)
}

// Traits implements verbs.Provider.
func (Provider) Traits() verbs.Traits {
	return verbs.Traits{
		Wildcard:       true,
		MaxConnectData: maxPrivateData, MaxAcceptData: maxPrivateData, MaxRejectData: maxPrivateData,
	}
}

// Route implements verbs.Provider.
func (p Provider) Route(ctx context.Context, q verbs.Query) (provider.Path, error) {
	if err := ctx.Err(); err != nil {
		return provider.Path{}, err
	}
	return netinfo.Route(p, q)
}

// Paths implements verbs.Provider.
func (p Provider) Paths(ctx context.Context, q verbs.Query) ([]provider.Path, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	paths, err := netinfo.Paths(p, q)
	for i := range paths {
		if mtu := &paths[i].MTU; mtu.Known() {
			mtu.Value = p.payloadOf(mtu.Value, q.Remote.Addr().Is6())
		}
	}
	return paths, err
}

// Watch implements verbs.Provider.
func (Provider) Watch(notify func(verbs.Change)) (stop func(), err error) {
	return netinfo.Watch(notify)
}
