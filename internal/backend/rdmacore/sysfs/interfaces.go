package sysfs

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file infers from sysfs what only the connection manager knows for certain. It
// is for interfaces that have no address yet, and for a process that cannot ask.

// maxStacking bounds the search through VLANs, bonds and the like.
const maxStacking = 8

// Beneath returns those of ports that an interface belongs to or is stacked on.
// sysfs does not show a parent that is in another network namespace.
func (v *Inventory) Beneath(ports []Port, iface string) ([]Port, error) {
	r := v.newReader()
	found := r.beneath(ports, iface)
	return found, r.err
}

func (r *reader) beneath(ports []Port, iface string) []Port {
	// An IPoIB link address ends with the port's GID.
	const ipoibAddrLen, guidLen = 20, 8
	address := r.linkAddr(iface)
	stack := r.stack(iface, maxStacking)
	return slices.DeleteFunc(slices.Clone(ports), func(p Port) bool {
		if p.Network == InfiniBand {
			return len(address) != ipoibAddrLen || !bytes.HasSuffix(address, p.gid[guidLen:])
		}
		return !slices.Contains(stack, p.link) || r.isNamesake(p)
	})
}

func (r *reader) linkAddr(iface string) net.HardwareAddr {
	address, _ := net.ParseMAC(r.file("net", iface, "address"))
	return address
}

// stack returns iface, and the interfaces that are at most depth levels beneath it.
func (r *reader) stack(iface string, depth int) []string {
	names := []string{iface}
	if depth == 0 {
		return names
	}
	for _, entry := range r.dir("net/" + iface) {
		if lower, ok := strings.CutPrefix(entry, "lower_"); ok {
			names = append(names, r.stack(lower, depth-1)...)
		}
	}
	return names
}

// isNamesake reports whether the interface that is called p.link here is not the one
// that a RoCE port means, as a container's eth0 is not the host's. The default GID
// ends as the MAC address of the port's own interface does.
func (r *reader) isNamesake(p Port) bool {
	const macLen, sharedBytes = 6, 3
	if p.Network != RoCE {
		return false
	}
	mac := r.linkAddr(p.link)
	return len(mac) == macLen && !bytes.HasSuffix(p.gid[:], mac[macLen-sharedBytes:])
}

// Find returns the one of ports that carries an address of an interface. It may
// have to read whole GID tables.
func (v *Inventory) Find(ports []Port, iface string, addr netip.Addr) (_ Port, ok bool, _ error) {
	r := v.newReader()
	candidates := r.beneath(ports, iface)
	if len(candidates) == 1 && r.err == nil {
		return candidates[0], true, nil
	}
	// Of a bond's members, only those in use have the address as a GID. The GID is also
	// all that shows a macvlan, ipvlan or VLAN whose parent is in another namespace.
	searched := candidates
	if len(candidates) == 0 {
		searched = ports
	}
	if p, ok := r.findGID(searched, iface, addr); ok {
		return p, true, nil
	}
	if r.err != nil || len(candidates) == 0 {
		return Port{}, false, r.err
	}
	return candidates[0], true, nil
}

// findGID returns the RoCE port that has addr on iface in its GID table. The tables are
// read side by side, because they fill from the start and are mostly empty.
func (r *reader) findGID(ports []Port, iface string, addr netip.Addr) (Port, bool) {
	for index, more := 0, true; more && r.err == nil; index++ {
		more = false
		for _, p := range ports {
			if p.Network != RoCE {
				continue
			}
			gid := r.gid(p, index)
			more = more || gid.IsValid()
			if gid.As16() == addr.As16() && r.file(p.dir(), "gid_attrs/ndevs", strconv.Itoa(index)) == iface {
				return p, true
			}
		}
	}
	return Port{}, false
}

// RoCEDeviceOf returns the RoCE device that carries an address of an interface, or ""
// if there is none. driver is that of the hardware, such as "mlx5_core", and is empty
// for a software device. There is an error only if sysfs could not be read.
func (v *Inventory) RoCEDeviceOf(iface string, addr netip.Addr) (name, driver string, err error) {
	listing, err := v.List()
	if errors.Is(err, verbs.ErrNoDevice) {
		return "", "", nil
	}
	if err != nil {
		return "", "", err
	}
	ports := slices.DeleteFunc(slices.Clone(listing.Ports), func(p Port) bool { return p.Network != RoCE })
	port, ok, err := v.Find(ports, iface, addr)
	if err != nil {
		return "", "", err
	}
	if !ok {
		return "", "", listing.Err()
	}
	r := v.newReader()
	// Older kernels give rxe the parent of its interface.
	if r.file("infiniband", port.Device, "parent") == "" {
		driver = r.linkName("infiniband", port.Device, "device/driver")
	}
	return port.Device, driver, r.err
}
