// Package umad exchanges management datagrams (MADs) with a subnet administrator
// (SA) through rdma-core's libibumad, which it loads at run time. The kernel
// reassembles responses that take several packets.
//
// library.go loads libibumad and reads a port's state, and port.go sends and
// receives. Builds that cannot load a library get unsupported.go.
//
// A [Port] has three locks: sendMu, recvMu and infoMu. infoMu may be taken with
// recvMu held, and no others nest. openMu serialises [Open]. The package starts no
// goroutine, but a waiting Receive holds a thread.
package umad

import (
	"errors"
	"net/netip"
)

// ErrUnavailable is wrapped by every error from [Open].
var ErrUnavailable = errors.New("no access to management datagrams")

// PortInfo is what the subnet manager has told a local port.
type PortInfo struct {
	GID netip.Addr
	// LID is the first of the port's 2^LMC consecutive LIDs.
	LID uint16
	LMC uint8
	// Active means that the port is up and configured.
	Active bool

	managerLID, managerSL int
	// partition is the index of the default partition's key.
	partition int
}

// Owns reports whether lid is one of the port's.
func (i PortInfo) Owns(lid uint16) bool { return lid >= i.LID && int(lid-i.LID) < 1<<i.LMC }
