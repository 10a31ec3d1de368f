package rdmacore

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

// The interconnects, as Provider.Network names them.
const (
	InfiniBand = "ib"
	RoCE       = "roce"
	IWARP      = "iwarp"
)

var titles = map[string]string{InfiniBand: "InfiniBand", RoCE: "RoCE", IWARP: "iWARP"}

// A port is one port of an RDMA device.
type port struct {
	device  string
	num     int
	network string
	// link is the interface beneath an Ethernet port, if the kernel says.
	link string
	// guid is the low half of an InfiniBand port's GID, in hexadecimal.
	guid string
}

func (p port) dir() string { return fmt.Sprintf("infiniband/%s/ports/%d", p.device, p.num) }

// An inventory reads the host's ports from sysfs. That loads no library and
// opens no device, so asking costs a host without RDMA one system call.
type inventory struct {
	class fs.FS // /sys/class

	mu      sync.Mutex
	devices []string
	ports   []port
	// The ports were last read, and the devices last listed, at these times.
	read, listed time.Time
}

var host = &inventory{class: os.DirFS("/sys/class")}

// inventoryLife bounds how long a renamed interface, or a device that came back
// under its old name, goes unnoticed while nothing listens for such changes.
const inventoryLife = time.Second

// listingLife lets a burst of dials share one look at the devices.
const listingLife = 100 * time.Millisecond

var errNoDevices = fmt.Errorf("%w: this host has none (nothing is in /sys/class/infiniband)", verbs.ErrNoDevice)

// list returns the ports of every device. The caller must not change them.
func (v *inventory) list() ([]port, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.devices != nil && time.Since(v.listed) < listingLife {
		return v.ports, nil
	}
	devices := v.names("infiniband")
	if v.listed = time.Now(); len(devices) == 0 {
		v.devices = nil
		return nil, errNoDevices
	}
	if slices.Equal(devices, v.devices) && time.Since(v.read) < inventoryLife {
		return v.ports, nil
	}
	v.devices, v.ports, v.read = devices, nil, time.Now()
	for _, device := range devices {
		before := len(v.ports)
		for _, name := range v.names("infiniband/" + device + "/ports") {
			if num, err := strconv.Atoi(name); err == nil {
				v.ports = append(v.ports, v.describe(device, num))
			}
		}
		if len(v.ports) == before { // it is still being registered
			v.devices = nil
		}
	}
	return v.ports, nil
}

// forget makes the next list read everything again.
func (v *inventory) forget() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.devices = nil
}

func (v *inventory) describe(device string, num int) port {
	p := port{device: device, num: num, network: RoCE}
	switch {
	case strings.HasSuffix(v.text("infiniband", device, "node_type"), "RNIC"):
		p.network = IWARP
	case v.text(p.dir(), "link_layer") == "InfiniBand":
		p.network, p.guid = InfiniBand, guidOf(v.text(p.dir(), "gids/0"))
		return p
	}
	if p.link = v.text(p.dir(), "gid_attrs/ndevs/0"); p.link != "" {
		return p
	}
	// Some drivers name no interface there; it is a sibling on the bus.
	siblings := path.Join("infiniband", device, "device/net")
	for _, name := range v.names(siblings) {
		if v.text(siblings, name, "dev_port") == strconv.Itoa(num-1) {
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

// maxStacking bounds the walk through VLANs, bonds and the like.
const maxStacking = 8

// serves reports whether p carries the addresses of an interface: its own, or
// one that is stacked on it.
func (v *inventory) serves(p port, iface string) bool {
	if p.network == InfiniBand {
		return p.guid != "" && guidOf(v.text("net", iface, "address")) == p.guid
	}
	return p.link != "" && v.restsOn(iface, p.link, maxStacking)
}

func (v *inventory) restsOn(iface, link string, depth int) bool {
	if iface == link || depth == 0 {
		return iface == link
	}
	return slices.ContainsFunc(v.names("net/"+iface), func(name string) bool {
		lower, ok := strings.CutPrefix(name, "lower_")
		return ok && v.restsOn(lower, link, depth-1)
	})
}

// find returns the one of ports that serves an interface.
func (v *inventory) find(ports []port, iface string) (port, bool) {
	i := slices.IndexFunc(ports, func(p port) bool { return p.link == iface })
	if i < 0 {
		i = slices.IndexFunc(ports, func(p port) bool { return v.serves(p, iface) })
	}
	if i < 0 {
		return port{}, false
	}
	return ports[i], true
}

func (v *inventory) up(p port) bool { return strings.HasSuffix(v.text(p.dir(), "state"), "ACTIVE") }

// rate reads a port's speed from text such as "100 Gb/sec (4X EDR)".
func (v *inventory) rate(p port) qos.Rate {
	number, _, _ := strings.Cut(v.text(p.dir(), "rate"), " ")
	gbps, _ := strconv.ParseFloat(number, 64)
	return qos.Rate(gbps * float64(qos.Gbps))
}

// gids returns the distinct entries of a port's GID table, which may be sparse.
func (v *inventory) gids(p port) []netip.Addr {
	var gids []netip.Addr
	for _, name := range v.names(p.dir() + "/gids") {
		gid, err := netip.ParseAddr(v.text(p.dir(), "gids", name))
		if err == nil && [8]byte(gid.AsSlice()[8:]) != [8]byte{} && !slices.Contains(gids, gid) {
			gids = append(gids, gid)
		}
	}
	return gids
}

func (v *inventory) text(elem ...string) string {
	b, _ := fs.ReadFile(v.class, path.Join(elem...))
	return strings.TrimSpace(string(b))
}

func (v *inventory) names(dir string) []string {
	entries, _ := fs.ReadDir(v.class, dir)
	var names []string
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}
