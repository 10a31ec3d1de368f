package dial

import (
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// AnyNetwork is the network name that matches every provider.
const AnyNetwork = "rdma"

// SplitNetwork splits a network's name, such as "roce4", into the name without its
// address family, and that family.
func SplitNetwork(network string) (base string, family verbs.Family) {
	for _, family := range []verbs.Family{verbs.IPv4, verbs.IPv6} {
		if base, ok := strings.CutSuffix(network, string(family)); ok {
			return base, family
		}
	}
	return network, verbs.AnyFamily
}

// StreamNetwork returns the network that a stream uses when the caller names network.
// If plain TCP will do, "tcp" stands for AnyNetwork, and keeps its address family.
func StreamNetwork(network string, plainTCP bool) string {
	if base, family := SplitNetwork(network); base == "tcp" && plainTCP {
		return AnyNetwork + string(family)
	}
	return network
}

// A Filter chooses providers by network and back end, and addresses by family.
type Filter struct {
	// Network is "ib", "roce", "iwarp", "shm" or AnyNetwork, and may end in an address family.
	Network string
	// Backend, if not empty, is the only kind of back end to admit.
	Backend provider.Backend

	// admitsTCP lets a provider that runs over TCP pass, for the first connection of an upgrade.
	admitsTCP bool
}

// Interconnect returns f.Network without its address family.
func (f Filter) Interconnect() string {
	base, _ := SplitNetwork(f.Network)
	return base
}

// Family returns the address family that f.Network names.
func (f Filter) Family() verbs.Family {
	_, family := SplitNetwork(f.Network)
	return family
}

// Validate returns a [net.UnknownNetworkError] if f names no known network.
func (f Filter) Validate() error {
	switch f.Interconnect() {
	case AnyNetwork, "ib", "roce", "iwarp", "shm":
		return nil
	}
	return net.UnknownNetworkError(f.Network)
}

// Admits reports whether p passes the filter.
func (f Filter) Admits(p provider.Provider) bool {
	if v, ok := p.(verbs.Provider); ok && f.admitsTCP && isOverTCP(v) {
		return true
	}
	if want := f.Interconnect(); want != AnyNetwork && p.Network() != want {
		return false
	}
	return f.Backend == "" || p.Backend() == f.Backend
}

// Apply returns the providers that f admits, in their given order. If one was not
// made by a provider package, foreign is its index. Otherwise foreign is -1.
//
// A local provider reaches no other host and has no datagrams, so it is left out if f admits
// any other. Of several, only the first counts.
func (f Filter) Apply(given []provider.Provider) (admitted []verbs.Provider, foreign int) {
	admitted = make([]verbs.Provider, 0, len(given))
	for i, g := range given {
		p, ok := g.(verbs.Provider)
		if !ok {
			return nil, i
		}
		if f.Admits(p) && !isLocal(p) {
			admitted = append(admitted, p)
		}
	}
	if local := f.firstLocal(given); local != nil && len(admitted) == 0 {
		admitted = append(admitted, local)
	}
	return admitted, -1
}

// Local returns the local provider that f admits but Apply leaves out, or nil.
func (f Filter) Local(given []provider.Provider) verbs.LocalProvider {
	isOther := func(p provider.Provider) bool { return p != nil && !isLocal(p) && f.Admits(p) }
	if !slices.ContainsFunc(given, isOther) {
		return nil
	}
	return f.firstLocal(given)
}

func (f Filter) firstLocal(given []provider.Provider) verbs.LocalProvider {
	for _, p := range given {
		if local, ok := p.(verbs.LocalProvider); ok && f.Admits(p) {
			return local
		}
	}
	return nil
}

// Select validates and applies f for a dialer or a listener. It returns at least
// one provider, or an error that says which setting is at fault.
func (f Filter) Select(given []provider.Provider) ([]verbs.Provider, error) {
	if err := f.Validate(); err != nil {
		err = fmt.Errorf("%w (want rdma, ib, roce, iwarp or shm)", err)
		if f.Interconnect() == "tcp" {
			err = fmt.Errorf("%w; for streams, set PlainTCP, or dial through Dialer.HTTPDialer", err)
		}
		return nil, err
	}
	admitted, foreign := f.Apply(given)
	switch {
	case foreign >= 0:
		//nolint:staticcheck // the message begins with a field's name
		return nil, fmt.Errorf("Providers[%d] is a %T, which no provider package returned", foreign, given[foreign])
	case len(admitted) > 0:
		return admitted, nil
	case f.Backend != "":
		return nil, fmt.Errorf("%w: no provider of network %q has the back end %q",
			verbs.ErrNoDevice, f.Network, f.Backend)
	}
	return nil, fmt.Errorf("%w: none of the providers given serves network %q", verbs.ErrNoDevice, f.Network)
}
