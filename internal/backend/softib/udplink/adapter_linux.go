package udplink

import (
	"fmt"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const adapterRemedy = "use the adapter through rdma-core, or iWARP"

// checkAdapter fails if an adapter is known to take the packets of addr. Otherwise it
// returns the name of one that may, or "".
func (n Network) checkAdapter(iface string, addr netip.Addr) (string, error) {
	if n.AdapterOf == nil {
		return "", nil
	}
	adapter := n.AdapterOf(iface, addr)
	if adapter.TakesPort {
		return "", fmt.Errorf("%w: %w: the adapter %s takes UDP port %d of %v; %s",
			verbs.ErrNoDevice, softib.ErrTaken, adapter.Name, ib.UDPPort, addr, adapterRemedy)
	}
	return adapter.Name, nil
}
