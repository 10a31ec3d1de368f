package provider

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/rdmaconn/rdmaconn/qos"
)

// A Path is one way to reach a peer. It is a plain value that may be kept and
// dialed later.
type Path struct {
	// Provider opens connections on the path.
	Provider Provider
	// Device, Port and Interface name the local end, as in [Device].
	Device    string
	Port      int
	Interface string
	// Local is the source address.
	Local netip.Addr
	// Remote is the peer's address and port.
	Remote netip.AddrPort
	// FlowLabel, if not zero, is the 20-bit label by which switches choose
	// among routes of equal cost.
	FlowLabel uint32

	// NUMANode is the node that the local adapter is attached to.
	NUMANode qos.NUMANode

	// MTU is the largest payload of one packet, in bytes.
	MTU qos.Figure[int]
	// Bandwidth is the rate of the slowest known link, in either direction.
	Bandwidth qos.Figure[qos.Rate]
	// Latency is the round-trip time of a small message.
	Latency qos.Figure[time.Duration]
	// Reachable says whether the peer answers on this path.
	Reachable qos.Figure[bool]
	// Err says why the path is unreachable, if it is.
	Err error
	// Components are the ports, devices, switches, cables and labelled things that the
	// path is known to depend on, in either direction.
	Components []qos.Component
	// Limits are the known links that the path's traffic crosses. Paths that have one in
	// common share its rate.
	Limits []Limit
	// MiddleUnseen means that the links between the two ends' ports are not in Limits.
	// They may be slower, and other paths may share them.
	MiddleUnseen bool
	// Remedies are commands that correct the hosts' ARP and routing settings. There are some
	// if those settings let this path, or another on its network, cross further ports.
	Remedies []Remedy
	// Notes explain to a person what could not be learned about the path, and why.
	Notes []string
	// Target is the address that was given to package pathsel, if the path was listed
	// there.
	Target string
	// Listener identifies the listener that answered a probe on the path, so that paths
	// to different listeners are not combined. It is zero if none answered.
	Listener uint64
	// Need holds the requirements that pathsel.Select chose the path for, if it did.
	Need qos.Requirements

	// Ethernet holds the details of a RoCE or iWARP path, and is otherwise nil.
	Ethernet *EthernetPath
	// InfiniBand holds the details of an InfiniBand path, and is otherwise nil.
	InfiniBand *InfiniBandPath
}

// String names the path, as in "roce/adapter mlx5_0 10.0.1.1 -> 10.0.1.2:7471".
func (p Path) String() string {
	var b strings.Builder
	if p.Provider != nil {
		fmt.Fprintf(&b, "%s/%s ", p.Provider.Network(), p.Provider.Backend())
	}
	if p.Device != "" {
		b.WriteString(p.Device)
		if p.Port > 1 {
			fmt.Fprintf(&b, ":%d", p.Port)
		}
		b.WriteByte(' ')
	}
	if p.Local.IsValid() {
		b.WriteString(p.Local.String() + " ")
	}
	b.WriteString("-> " + p.Remote.String())
	if ib := p.InfiniBand; ib != nil {
		fmt.Fprintf(&b, " lid %d -> %d sl %d", ib.SourceLID, ib.DestinationLID, ib.ServiceLevel)
	}
	if p.FlowLabel != 0 {
		fmt.Fprintf(&b, " flow %#x", p.FlowLabel)
	}
	return b.String()
}

// A Remedy is a shell command for an operator to run as root.
type Remedy struct {
	// Side is qos.Local to run it on this host, and qos.Remote to run it on the peer.
	Side    qos.Side
	Command string
}

// A Limit is the rate at which one component carries a path's traffic in one direction.
type Limit struct {
	// Component is a port, a cable between switches, or a device, which stands for its
	// PCIe link. It is zero for a limit that the path has to itself.
	Component qos.Component
	// Return means that the limit is on the traffic from the peer. Otherwise it is on the
	// traffic to the peer.
	Return bool
	// From names the end at which the traffic enters a cable. Paths that enter it at
	// opposite ends do not share its rate. It is empty for other components.
	From string
	// Rate may be unknown. The component is then taken to be as fast as the path.
	Rate qos.Figure[qos.Rate]
}

// String returns text such as `local port "eth0" at 25Gbps (reported)`.
func (l Limit) String() string {
	name := l.Component.String()
	if l.Component == (qos.Component{}) {
		name = "a path's own rate"
	}
	if !l.Rate.Known() {
		return name
	}
	return fmt.Sprintf("%s at %v", name, l.Rate)
}

// EthernetPath holds the details of a path over IP and Ethernet.
type EthernetPath struct {
	// Gateway is the next hop, or the zero Addr if the peer is on the link.
	Gateway netip.Addr
	// VLAN is the VLAN ID, or zero.
	VLAN int
	// Ports are the physical interfaces beneath the path's interface.
	Ports []string
	// FlowLabels reports whether the path's packets can carry its FlowLabel.
	FlowLabels bool
}

// InfiniBandPath holds the details of a path through an InfiniBand subnet. Most are
// from a PathRecord, the description of a path that is given by the subnet
// administrator, the service that knows the subnet's routes.
type InfiniBandPath struct {
	// SourceGID and DestinationGID are the global identifiers of the two ports. They
	// have the form of IPv6 addresses.
	SourceGID, DestinationGID netip.Addr
	// SourceLID and DestinationLID are local identifiers, the addresses by which the
	// subnet's switches forward. A port may have several. DestinationLID picks the
	// forward route, and SourceLID the return route.
	SourceLID, DestinationLID uint16
	// PartitionKey (P_Key) names the partition, which is InfiniBand's form of a VLAN.
	PartitionKey uint16
	// ServiceLevel decides how switches queue the path's packets. The subnet's policy
	// chose it for QoSClass, the class that the path was listed for.
	ServiceLevel uint8
	QoSClass     uint16
	// TrafficClass and HopLimit go into the global route header, if any.
	TrafficClass, HopLimit uint8
	// MTU is in bytes.
	MTU int
	// Rate is the bandwidth of the forward route alone.
	Rate qos.Rate
	// PacketLifetime is the longest time that a packet may spend in the fabric, as an
	// exponent for [qos.Timeout]. It says nothing about latency.
	PacketLifetime uint8
	// Forward and Return list the switches on the way to the peer and back.
	// They are nil when the routes are unknown.
	Forward, Return []Hop
}

// A Hop is one switch on an InfiniBand route.
type Hop struct {
	// GUID and Name are the switch's unique identifier and its description.
	GUID uint64
	Name string
	// In and Out are the ports by which a packet enters and leaves.
	In, Out int
	// Rate is the speed of the link by which a packet leaves, or zero if unknown.
	Rate qos.Rate
}
