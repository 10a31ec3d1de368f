package sysfs

import (
	"fmt"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/topology/pci"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Port is one port of an RDMA device.
type Port struct {
	Device string
	// Num counts from 1.
	Num int
	// Network is InfiniBand, RoCE or IWARP.
	Network string
	// Node names the device's file in /dev/infiniband, such as "uverbs0", or is empty
	// if sysfs shows none. It stays the same when the device is renamed.
	Node string
	// NodeGUID is how the connection manager names the device. A virtual function
	// may have none.
	NodeGUID uint64
	// Vendor and Part are the device's PCI numbers, or zero.
	Vendor, Part uint32
	// NoGID is set for a RoCE port that lacks even its default GID, and so carries no
	// address. RoCE is turned off there, or the port is the standby member of a bond.
	NoGID bool

	// link is the interface beneath an Ethernet port, if the kernel names one. It may
	// be in another network namespace.
	link string
	// gid is the first entry of the GID table.
	gid [16]byte
}

func (p Port) dir() string { return fmt.Sprintf("infiniband/%s/ports/%d", p.Device, p.Num) }

// readLink fills in what relates p to a network interface.
func (r *reader) readLink(p *Port) {
	p.gid = r.gid(*p, 0).As16()
	if p.Network == InfiniBand {
		return
	}
	p.link = r.file(p.dir(), "gid_attrs/ndevs/0")
	if p.link != "" {
		return
	}
	if p.Network == RoCE {
		p.NoGID = true
		return
	}
	// On older kernels an iWARP port's GID names no interface. The interface then
	// belongs to the same PCI device, and its dev_port counts from 0.
	siblings := path.Join("infiniband", p.Device, "device/net")
	for _, name := range r.dir(siblings) {
		if r.file(siblings, name, "dev_port") == strconv.Itoa(p.Num-1) {
			p.link = name
		}
	}
}

// Active reports whether a port is up and configured.
func (v *Inventory) Active(p Port) (bool, error) {
	r := v.newReader()
	active := strings.HasSuffix(r.file(p.dir(), "state"), "ACTIVE")
	return active, r.err
}

// Rate returns a port's speed, or zero if it is unknown.
func (v *Inventory) Rate(p Port) qos.Rate {
	// The file holds text such as "100 Gb/sec (4X EDR)".
	number, _, _ := strings.Cut(v.newReader().file(p.dir(), "rate"), " ")
	gbps, _ := strconv.ParseFloat(number, 64)
	return qos.Rate(gbps * float64(qos.Gbps))
}

// Attachment returns a device's PCIe rate and NUMA node, as far as they are known.
func (v *Inventory) Attachment(device string) pci.Attachment {
	return pci.Read(v.class, path.Join("infiniband", device, "device"))
}

// GIDs returns the distinct entries of a port's GID table.
func (v *Inventory) GIDs(p Port) ([]netip.Addr, error) {
	r := v.newReader()
	var gids []netip.Addr
	for index := 0; ; index++ {
		gid := r.gid(p, index)
		if !gid.IsValid() {
			return gids, r.err
		}
		unused := [8]byte(gid.AsSlice()[8:]) == [8]byte{}
		if !unused && !slices.Contains(gids, gid) {
			gids = append(gids, gid)
		}
	}
}

// gid returns one entry of a port's GID table, or the zero Addr past its end. The table
// may be sparse, and can have a thousand places.
func (r *reader) gid(p Port, index int) netip.Addr {
	gid, _ := netip.ParseAddr(r.file(p.dir(), "gids", strconv.Itoa(index)))
	return gid
}
