package verbs

import (
	"net"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Steering says what chooses the interface by which a connection's packets leave.
type Steering uint8

// The kinds of steering.
const (
	// SteerNone is for a provider that does not use the host's interfaces.
	SteerNone Steering = iota
	// SteerSubnet means that packets go between the ports that hold the two addresses,
	// whatever IP's routes say.
	SteerSubnet
	// SteerRoute means that packets follow the route for their two addresses, or leave by
	// the interface that holds their source. That depends on the driver.
	SteerRoute
	// SteerBound means that packets follow the route, but a dialer whose path takes another
	// interface binds its socket to that.
	SteerBound
	// SteerHinted is like SteerBound, but the dialer names the interface in each packet.
	// IPv6 ignores that if another interface has a better route.
	SteerHinted
	// SteerAddress means that both ends name the interface that holds their address, with
	// the same exception for IPv6.
	SteerAddress
)

// An End is one host's part of a path, as that host sees it. Its components have the side
// qos.Local, and a limit with Return set is for the traffic that the host receives.
type End struct {
	// Components cover every port by which the path's packets may leave or arrive. They
	// include no port or device if one of those is unknown.
	Components []qos.Component
	Limits     []provider.Limit
	// Fixes would give each of the host's addresses on that network a port to itself.
	Fixes []Fix
}

// A Sighting is what a host knows of a peer that it reaches without a gateway. The peer
// cannot find these things out for itself.
type Sighting struct {
	// LinkAddr is where the host now sends the peer's packets, or nil.
	LinkAddr net.HardwareAddr
	// Subnets are the IPv4 subnets that are known to be on that Ethernet segment.
	Subnets []netip.Prefix
}

// A Fix is a change to a host's settings. A listener sends these and not commands, so
// that it cannot choose what an operator is asked to run.
type Fix struct {
	Kind      FixKind
	Interface string
	Prefix    netip.Prefix
	// Gateway is the unspecified address if one is needed and none is known.
	Gateway netip.Addr
	Table   uint32
}

// A FixKind says what a Fix changes, and which of its fields apply. The values are those
// of the probe's wire format.
type FixKind uint8

// The kinds of fix.
const (
	// FixARP makes Interface, which may be "all", use only its own addresses in ARP.
	FixARP FixKind = 1 + iota
	// FixRoute adds to Table a route to Prefix by Interface, and by Gateway if that is valid.
	FixRoute
	// FixRule makes packets from the address of Prefix use Table.
	FixRule
	// FixNeighbour makes the other host forget its link address for the address of Prefix.
	FixNeighbour
	// FixGateway makes the host forget its link address for Gateway, which serves Prefix.
	FixGateway
	// FixLongerRoutes makes packets from the address of Prefix keep the main table's routes
	// that are longer than Prefix.
	FixLongerRoutes
	// FixSubnetRule makes packets from the address of Prefix to its subnet use Table.
	FixSubnetRule
)
