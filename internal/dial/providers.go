package dial

import (
	"fmt"
	"net"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// AnyNetwork is the network name that matches every provider.
const AnyNetwork = "rdma"

// A Filter chooses providers by network and back end.
type Filter struct {
	// Network is "ib", "roce", "iwarp" or AnyNetwork.
	Network string
	// Backend, if not empty, is the only kind of back end to admit.
	Backend provider.Backend
}

// Validate returns a [net.UnknownNetworkError] if f names no known network.
func (f Filter) Validate() error {
	switch f.Network {
	case AnyNetwork, "ib", "roce", "iwarp":
		return nil
	}
	return net.UnknownNetworkError(f.Network)
}

// Admits reports whether p passes the filter.
func (f Filter) Admits(p provider.Provider) bool {
	if f.Network != AnyNetwork && p.Network() != f.Network {
		return false
	}
	return f.Backend == "" || p.Backend() == f.Backend
}

// Apply returns the providers that f admits, in their given order. If one was not
// made by a provider package, foreign is its index. Otherwise foreign is -1.
func (f Filter) Apply(given []provider.Provider) (admitted []verbs.Provider, foreign int) {
	admitted = make([]verbs.Provider, 0, len(given))
	for i, g := range given {
		p, ok := g.(verbs.Provider)
		if !ok {
			return nil, i
		}
		if f.Admits(p) {
			admitted = append(admitted, p)
		}
	}
	return admitted, -1
}

// Select validates and applies f for a dialer or a listener. It returns at least
// one provider, or an error that says which setting is at fault.
func (f Filter) Select(given []provider.Provider) ([]verbs.Provider, error) {
	if err := f.Validate(); err != nil {
		return nil, fmt.Errorf("%w (want rdma, ib, roce or iwarp)", err)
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
