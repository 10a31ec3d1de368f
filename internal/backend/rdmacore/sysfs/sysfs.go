// Package sysfs lists the host's RDMA devices and ports by reading /sys/class.
// It loads no library and opens no device, so it works in every build and costs
// a host without RDMA one system call.
//
// An [Inventory] has one lock, which guards its cached list of ports. The
// package starts no goroutine.
package sysfs

import (
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The interconnects that a Port can belong to.
const (
	InfiniBand = "ib"
	RoCE       = "roce"
	IWARP      = "iwarp"
)

const (
	// portsMaxAge bounds how long a renamed interface, or a device that came back
	// under its old name, goes unnoticed while nothing watches for such changes.
	portsMaxAge = time.Second
	// devicesMaxAge lets a burst of dials share one listing of the devices.
	devicesMaxAge = 100 * time.Millisecond
	// maxStacking bounds the search through VLANs, bonds and the like.
	maxStacking = 8
)

// A Port is one port of an RDMA device.
type Port struct {
	Device string
	// Num counts from 1.
	Num int
	// Network is InfiniBand, RoCE or IWARP.
	Network string

	// link is the interface beneath an Ethernet port, if the kernel names one.
	link string
	// guid is the low half of an InfiniBand port's GID, in hexadecimal.
	guid string
}

func (p Port) dir() string { return fmt.Sprintf("infiniband/%s/ports/%d", p.Device, p.Num) }

// An Inventory reads ports from a sysfs tree, and caches the list briefly. It is
// safe for concurrent use.
type Inventory struct {
	class fs.FS // /sys/class

	mu sync.Mutex
	// devices are the names that ports was read for, or nil if ports is invalid.
	devices       []string
	ports         []Port
	devicesListed time.Time
	portsRead     time.Time
}

// Host is the inventory of this host.
var Host = &Inventory{class: os.DirFS("/sys/class")}

var errNoDevices = fmt.Errorf("%w: this host has none (nothing is in /sys/class/infiniband)", verbs.ErrNoDevice)

// Devices returns the names of the devices. They are not cached.
func (v *Inventory) Devices() []string { return v.readDir("infiniband") }

// Ports returns the ports of every device, or an error if there is no device.
// The caller must not change the slice.
func (v *Inventory) Ports() ([]Port, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.devices != nil && time.Since(v.devicesListed) < devicesMaxAge {
		return v.ports, nil
	}
	devices := v.Devices()
	v.devicesListed = time.Now()
	if len(devices) == 0 {
		v.devices = nil
		return nil, errNoDevices
	}
	if slices.Equal(devices, v.devices) && time.Since(v.portsRead) < portsMaxAge {
		return v.ports, nil
	}

	v.devices, v.ports, v.portsRead = devices, nil, time.Now()
	for _, device := range devices {
		ports := v.readPorts(device)
		if len(ports) == 0 {
			// The kernel is still registering the device, so the list is not cached.
			v.devices = nil
		}
		v.ports = append(v.ports, ports...)
	}
	return v.ports, nil
}

// Invalidate makes the next call of Ports read everything again.
func (v *Inventory) Invalidate() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.devices = nil
}

func (v *Inventory) readPorts(device string) []Port {
	var ports []Port
	for _, name := range v.readDir("infiniband/" + device + "/ports") {
		if num, err := strconv.Atoi(name); err == nil {
			ports = append(ports, v.readPort(device, num))
		}
	}
	return ports
}

func (v *Inventory) readPort(device string, num int) Port {
	p := Port{Device: device, Num: num, Network: RoCE}
	switch {
	case strings.HasSuffix(v.readFile("infiniband", device, "node_type"), "RNIC"):
		p.Network = IWARP
	case v.readFile(p.dir(), "link_layer") == "InfiniBand":
		p.Network = InfiniBand
		p.guid = guidOf(v.readFile(p.dir(), "gids/0"))
		return p
	}
	p.link = v.readFile(p.dir(), "gid_attrs/ndevs/0")
	if p.link != "" {
		return p
	}
	// Some drivers name no interface in the GID table. The interface then belongs
	// to the same PCI device, and its dev_port counts from 0.
	siblings := path.Join("infiniband", device, "device/net")
	for _, name := range v.readDir(siblings) {
		if v.readFile(siblings, name, "dev_port") == strconv.Itoa(num-1) {
			p.link = name
		}
	}
	return p
}

// guidOf returns the last eight bytes of a GID or an IPoIB link address.
func guidOf(address string) string {
	digits := strings.ReplaceAll(address, ":", "")
	if len(digits) < 32 {
		return ""
	}
	return digits[len(digits)-16:]
}

// Serves reports whether p carries the addresses of an interface, which is true
// of the port's own interface and of any that is stacked on it.
func (v *Inventory) Serves(p Port, iface string) bool {
	if p.Network == InfiniBand {
		return p.guid != "" && guidOf(v.readFile("net", iface, "address")) == p.guid
	}
	return p.link != "" && v.stackedOn(iface, p.link, maxStacking)
}

// stackedOn reports whether iface is link, or is at most depth levels above it.
func (v *Inventory) stackedOn(iface, link string, depth int) bool {
	if iface == link {
		return true
	}
	if depth == 0 {
		return false
	}
	return slices.ContainsFunc(v.readDir("net/"+iface), func(name string) bool {
		lower, ok := strings.CutPrefix(name, "lower_")
		return ok && v.stackedOn(lower, link, depth-1)
	})
}

// Find returns the one of ports that serves an interface. It prefers a port
// whose own interface that is.
func (v *Inventory) Find(ports []Port, iface string) (Port, bool) {
	i := slices.IndexFunc(ports, func(p Port) bool { return p.link == iface })
	if i < 0 {
		i = slices.IndexFunc(ports, func(p Port) bool { return v.Serves(p, iface) })
	}
	if i < 0 {
		return Port{}, false
	}
	return ports[i], true
}

// Active reports whether a port is up and configured.
func (v *Inventory) Active(p Port) bool {
	return strings.HasSuffix(v.readFile(p.dir(), "state"), "ACTIVE")
}

// Rate returns a port's speed, or zero if it is unknown.
func (v *Inventory) Rate(p Port) qos.Rate {
	// The file holds text such as "100 Gb/sec (4X EDR)".
	number, _, _ := strings.Cut(v.readFile(p.dir(), "rate"), " ")
	gbps, _ := strconv.ParseFloat(number, 64)
	return qos.Rate(gbps * float64(qos.Gbps))
}

// GIDs returns the distinct entries of a port's GID table, which may be sparse.
func (v *Inventory) GIDs(p Port) []netip.Addr {
	var gids []netip.Addr
	for _, name := range v.readDir(p.dir() + "/gids") {
		gid, err := netip.ParseAddr(v.readFile(p.dir(), "gids", name))
		if err != nil {
			continue
		}
		unused := [8]byte(gid.AsSlice()[8:]) == [8]byte{}
		if !unused && !slices.Contains(gids, gid) {
			gids = append(gids, gid)
		}
	}
	return gids
}

// VerbsNode returns the name of the file in /dev/infiniband by which a device is
// opened, such as "uverbs0".
func (v *Inventory) VerbsNode(device string) (string, bool) {
	for _, node := range v.readDir("infiniband_verbs") {
		if v.readFile("infiniband_verbs", node, "ibdev") == device {
			return node, true
		}
	}
	return "", false
}

// readFile returns a file's text, or "" if it cannot be read.
func (v *Inventory) readFile(elem ...string) string {
	b, _ := fs.ReadFile(v.class, path.Join(elem...))
	return strings.TrimSpace(string(b))
}

// readDir returns the names in a directory, or none if it cannot be read.
func (v *Inventory) readDir(dir string) []string {
	entries, _ := fs.ReadDir(v.class, dir)
	var names []string
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}
