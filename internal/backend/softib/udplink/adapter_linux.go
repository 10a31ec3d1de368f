package udplink

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const adapterRemedy = "use the adapter through rdma-core, or iWARP"

// checkAdapter fails if an adapter is known to take the answers of remote. Packets
// within this host never pass the adapter.
func (p *port) checkAdapter(remote netip.Addr) error {
	if !p.adapter.TakesPort {
		return nil
	}
	if _, err := netinfo.InterfaceOf(remote); !errors.Is(err, verbs.ErrNoDevice) {
		return nil
	}
	return fmt.Errorf("%w: the adapter %s takes UDP port %d of %v; %s",
		verbs.ErrNoDevice, p.adapter.Name, ib.UDPPort, p.addr, adapterRemedy)
}
