package netinfo

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// readNeighbours lists the neighbours whose link address is known.
func readNeighbours() ([]neighbourEntry, error) {
	all, err := dump(func() ([]netlink.Neigh, error) { return netlink.NeighList(0, netlink.FAMILY_ALL) })
	var entries []neighbourEntry
	for _, n := range all {
		// Broadcast and multicast addresses have entries that no neighbour has answered for.
		if len(n.HardwareAddr) > 0 && n.State&unix.NUD_NOARP == 0 {
			entries = append(entries, neighbourEntry{neighbour{n.LinkIndex, toAddr(n.IP)}, n.HardwareAddr})
		}
	}
	return entries, err
}

func readSetting(s sysctl) int {
	text, _ := os.ReadFile(filepath.Join("/proc/sys/net/ipv4/conf", s.iface, s.name))
	value, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return value
}

// The attributes of a route query that package unix lacks.
const (
	rtaIPProto = 27
	rtaSport   = 28
	rtaDport   = 29
)

// nextHops returns all the hops of the routing table's entry for f, or none if there is no
// route. Package netlink cannot name a protocol or a port.
func nextHops(f flow) ([]hop, error) {
	to := f.to.Addr()
	header := &nl.RtMsg{RtMsg: unix.RtMsg{Family: unix.AF_INET6, Dst_len: uint8(to.BitLen()), Flags: unix.RTM_F_FIB_MATCH}}
	if to.Is4() {
		header.Family = unix.AF_INET
	}
	request := nl.NewNetlinkRequest(unix.RTM_GETROUTE, 0)
	request.AddData(header)
	add := func(kind int, value []byte) { request.AddData(nl.NewRtAttr(kind, value)) }
	add(unix.RTA_DST, to.AsSlice())
	if from := f.from.Addr(); from.IsValid() {
		header.Src_len = uint8(from.BitLen())
		add(unix.RTA_SRC, from.AsSlice())
	}
	if f.via != 0 {
		add(unix.RTA_OIF, nl.Uint32Attr(uint32(f.via)))
	}
	if f.protocol != 0 {
		add(rtaIPProto, []byte{f.protocol})
		add(rtaSport, binary.BigEndian.AppendUint16(nil, f.from.Port()))
		add(rtaDport, binary.BigEndian.AppendUint16(nil, f.to.Port()))
	}
	answers, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWROUTE)
	// These stand for no route, and for the types unreachable, prohibit and blackhole.
	noRoute := []error{unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EACCES, unix.EINVAL}
	if slices.ContainsFunc(noRoute, func(target error) bool { return errors.Is(err, target) }) {
		return nil, nil
	}
	if err != nil || len(answers) == 0 || len(answers[0]) < unix.SizeofRtMsg {
		return nil, err
	}
	hops, err := parseHops(answers[0][unix.SizeofRtMsg:], 0)
	for i := range hops {
		hops[i].bits = int(nl.DeserializeRtMsg(answers[0]).Dst_len)
	}
	return hops, err
}

// parseHops reads the attributes of a route, or those of one hop of a multipath route,
// which leaves by the given link. A hop with the link 0 is one that Linux did not describe.
func parseHops(data []byte, link int) ([]hop, error) {
	attrs, err := nl.ParseRouteAttr(data)
	only := hop{link: link}
	for _, a := range attrs {
		switch a.Attr.Type {
		case unix.RTA_OIF:
			only.link = int(binary.NativeEndian.Uint32(a.Value))
		case unix.RTA_GATEWAY:
			only.gateway = toAddr(a.Value)
		case unix.RTA_VIA:
			only.gateway, _ = netip.AddrFromSlice(a.Value[2:]) // after the address family
		case unix.RTA_MULTIPATH:
			return parseMultipath(a.Value)
		}
	}
	return []hop{only}, err
}

func parseMultipath(data []byte) ([]hop, error) {
	var all []hop
	for len(data) >= unix.SizeofRtNexthop {
		header := nl.DeserializeRtNexthop(data)
		size := int(header.RtNexthop.Len)
		if size < unix.SizeofRtNexthop || size > len(data) {
			return nil, syscall.EBADMSG
		}
		hops, err := parseHops(data[unix.SizeofRtNexthop:size], int(header.Ifindex))
		if err != nil {
			return nil, err
		}
		all = append(all, hops...)
		data = data[size:]
	}
	return all, nil
}
