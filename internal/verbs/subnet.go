package verbs

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A PortAddr names a port of an InfiniBand subnet by its GID or, if that is not valid, by
// one of its LIDs.
type PortAddr struct {
	GID netip.Addr
	LID uint16
}

func (a PortAddr) String() string {
	if a.GID.IsValid() {
		return fmt.Sprint("GID ", a.GID)
	}
	return fmt.Sprint("LID ", a.LID)
}

// A PortLister is a provider that can list the paths to a port that has no IP address.
type PortLister interface {
	// PathsToPort asks the subnet administrator for the paths from each of this host's ports.
	// It sends nothing to the far port. The paths have no IP addresses, so they cannot be dialed.
	PathsToPort(ctx context.Context, to PortAddr, class qos.Class) ([]provider.Path, error)
}
