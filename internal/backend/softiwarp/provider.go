package softiwarp

import (
	"context"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/sealed"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A Provider implements verbs.Provider. It has no state, so two with the same
// Config are equal.
type Provider struct {
	sealed.Seal
	softmem.Opener
	config Config
}

var _ verbs.Provider = Provider{}

// New returns a Provider. If c is not valid, each use of the Provider fails.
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
		devices[i].MTU = p.payloadPerPacket(devices[i].MTU, false)
	}
	return devices, err
}

// payloadPerPacket returns the size of the Write that fills an IP packet of mtu bytes.
func (p Provider) payloadPerPacket(mtu int, ipv6 bool) int {
	const (
		tcpHeader  = 32 // with the timestamp option
		ipv4Header = 20
		ipv6Header = 40
	)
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
		OverTCP:        true,
		Steering:       verbs.SteerBound,
		MaxConnectData: maxPrivateData,
		MaxAcceptData:  maxPrivateData,
		MaxRejectData:  maxPrivateData,
	}
}

// Route implements verbs.Provider. If the system does not describe a route, the path
// has only the addresses of q.
func (p Provider) Route(ctx context.Context, q verbs.Query) (provider.Path, error) {
	if err := ctx.Err(); err != nil {
		return provider.Path{}, err
	}
	// If TCP cannot connect either, its own error says why.
	return netinfo.RouteOrSocket(p, q, func() (netip.Addr, bool) { return q.Local, !isMissingAddr(q.Local) })
}

// Paths implements verbs.Provider.
func (p Provider) Paths(ctx context.Context, q verbs.Query) ([]provider.Path, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	paths, err := netinfo.Paths(p, q)
	for i := range paths {
		if mtu := &paths[i].MTU; mtu.Known() {
			mtu.Value = p.payloadPerPacket(mtu.Value, q.Remote.Addr().Is6())
		}
	}
	return paths, err
}

// Watch implements verbs.Provider.
func (Provider) Watch(notify func(verbs.Change)) (stop func(), err error) {
	return netinfo.Watch(notify)
}
