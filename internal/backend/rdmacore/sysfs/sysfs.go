// Package sysfs lists the host's RDMA devices and ports by reading /sys/class.
// It loads no library and opens no device, so it works in every build, and a
// host without RDMA needs no descriptor to learn that.
//
// A file that is not there is an answer. Any other failure to read one is returned
// as an error that does not match verbs.ErrNoDevice, and is never cached.
//
// # Files
//
//   - sysfs.go lists the devices, and port.go reads a port's attributes.
//   - interfaces.go infers which port carries an interface's addresses.
//   - read.go reads files and directories.
//
// An [Inventory] has one lock, which guards what it has cached. The package
// starts no goroutine.
package sysfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The interconnects that a Port can belong to.
const (
	InfiniBand = "ib"
	RoCE       = "roce"
	IWARP      = "iwarp"
)

const (
	// portsMaxAge bounds how long a renamed interface or device, or a device that came
	// back under its old name, goes unnoticed while nothing watches for such changes.
	portsMaxAge = time.Second
	// devicesMaxAge lets a burst of dials share one listing of the devices.
	devicesMaxAge = 100 * time.Millisecond
)

// A Listing is what sysfs showed at one moment. Its slices must not be changed.
type Listing struct {
	Ports []Port
	// Skipped are the devices that have no entry in Ports.
	Skipped []Skipped
}

// A Skipped is a device that this library cannot use, or could not read about.
type Skipped struct {
	Device string
	// Kind names a device that is neither InfiniBand, RoCE nor iWARP, such as
	// "EFA". It is empty if Err is set.
	Kind string
	// Err says why the device's attributes could not be read.
	Err error
}

// Err returns why a device could not be read about, or nil if all could.
func (l Listing) Err() error {
	for _, s := range l.Skipped {
		if s.Err != nil {
			return s.Err
		}
	}
	return nil
}

// An Inventory reads ports from a sysfs tree, and caches the list briefly. It is
// safe for concurrent use.
type Inventory struct {
	class fs.FS // /sys/class

	mu sync.Mutex
	// devices are the names that listing was read for, or nil if it is invalid.
	devices []string
	listing Listing
	// none is why the host has no device, or nil unless the last listing showed that.
	none          error
	devicesListed time.Time
	portsRead     time.Time
	names         map[string]cachedName // by the device's file
}

// A cachedName is an answer of NameOf.
type cachedName struct {
	name string
	read time.Time
}

// New returns the inventory of a tree that is laid out as /sys/class is.
func New(class fs.FS) *Inventory { return &Inventory{class: class, names: map[string]cachedName{}} }

// Host is the inventory of this host.
var Host = New(os.DirFS("/sys/class"))

var (
	errNoDevices = fmt.Errorf("%w: this host has none (nothing is in /sys/class/infiniband)", verbs.ErrHostHasNone)
	// ErrNotMounted is for a host without sysfs. libibverbs cannot open a device there either.
	ErrNotMounted = fmt.Errorf("%w: /sys is not mounted, so none can be found; mount it", verbs.ErrHostHasNone)
)

// Devices returns the names of the devices. They are not cached.
func (v *Inventory) Devices() ([]string, error) { return v.list("infiniband") }

// Nodes returns the names of the devices' files in /dev/infiniband, such as
// "uverbs0". They are not cached.
func (v *Inventory) Nodes() ([]string, error) {
	names, err := v.list("infiniband_verbs")
	return slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, "uverbs") }), err
}

// NameOf returns the present name of the device that has a file in /dev/infiniband, or
// "" if that is unknown. Each connection asks, so the name is cached as the ports are.
func (v *Inventory) NameOf(node string) string {
	v.mu.Lock()
	defer v.mu.Unlock()
	if cached, ok := v.names[node]; ok && time.Since(cached.read) < portsMaxAge {
		return cached.name
	}
	name := v.newReader().file("infiniband_verbs", node, "ibdev")
	if name != "" {
		v.names[node] = cachedName{name, time.Now()}
	}
	return name
}

// list returns the names in a class. It needs no descriptor if there is no such class.
func (v *Inventory) list(class string) ([]string, error) {
	if v.lacks(class) {
		return nil, nil
	}
	r := v.newReader()
	names := r.dir(class)
	return names, r.err
}

func (v *Inventory) lacks(name string) bool {
	_, err := fs.Stat(v.class, name)
	return errors.Is(err, fs.ErrNotExist)
}

// Ports returns the ports of [Inventory.List].
func (v *Inventory) Ports() ([]Port, error) {
	l, err := v.List()
	return l.Ports, err
}

// List returns every device. If there is none, the error is verbs.ErrNoDevice.
func (v *Inventory) List() (Listing, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	switch recent := time.Since(v.devicesListed) < devicesMaxAge; {
	case recent && v.none != nil:
		return Listing{}, v.none
	case recent && v.devices != nil:
		return v.listing, nil
	}
	previous := v.devices
	v.devices, v.none = nil, nil
	devices, err := v.Devices()
	if err != nil {
		return Listing{}, err
	}
	v.devicesListed = time.Now()
	if len(devices) == 0 {
		v.none = errNoDevices
		if v.lacks(".") {
			v.none = ErrNotMounted
		}
		return Listing{}, v.none
	}
	if slices.Equal(devices, previous) && time.Since(v.portsRead) < portsMaxAge {
		v.devices = devices
		return v.listing, nil
	}

	clear(v.names) // so that no name is older than the listing
	listing, complete, err := v.read(devices)
	if complete {
		v.devices, v.listing, v.portsRead = devices, listing, time.Now()
	}
	return listing, err
}

// Invalidate makes the next calls of List and NameOf read everything again.
func (v *Inventory) Invalidate() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.devices, v.none = nil, nil
	clear(v.names)
}

// read describes devices. complete is false if reading again might show more.
func (v *Inventory) read(devices []string) (l Listing, complete bool, err error) {
	// libibverbs can find a device by its name alone, so only a shortage is fatal here.
	nodes, err := v.nodesByDevice()
	if verbs.DescriptorShortage(err) != nil {
		return Listing{}, false, err
	}
	complete = err == nil
	for _, device := range devices {
		r := v.newReader()
		ports, kind := r.device(device, nodes[device])
		switch {
		case verbs.DescriptorShortage(r.err) != nil:
			return Listing{}, false, r.err
		case r.err != nil:
			l.Skipped = append(l.Skipped, Skipped{Device: device, Err: r.err})
			complete = false
		case len(ports) > 0:
			l.Ports = append(l.Ports, ports...)
		case kind != "":
			l.Skipped = append(l.Skipped, Skipped{Device: device, Kind: kind})
		default: // the kernel is still registering the device
			complete = false
		}
	}
	return l, complete, nil
}

// nodesByDevice maps the name of each device to that of its file in /dev/infiniband.
func (v *Inventory) nodesByDevice() (map[string]string, error) {
	names, err := v.Nodes()
	if err != nil {
		return nil, err
	}
	r := v.newReader()
	nodes := make(map[string]string, len(names))
	for _, node := range names {
		nodes[r.file("infiniband_verbs", node, "ibdev")] = node
	}
	return nodes, r.err
}

// device returns a device's ports. If its kind is why it has none, it names the kind.
func (r *reader) device(name, node string) (ports []Port, kind string) {
	dir := "infiniband/" + name
	// The file holds text such as "1: CA".
	_, nodeType, _ := strings.Cut(r.file(dir, "node_type"), ": ")
	switch {
	case strings.HasPrefix(nodeType, "usNIC"):
		return nil, "usNIC"
	case nodeType == "unspecified": // no other driver says so
		return nil, "EFA"
	}
	common := Port{
		Device:   name,
		Node:     node,
		NodeGUID: parseHex(r.file(dir, "node_guid")),
		Vendor:   uint32(parseHex(r.file(dir, "device/vendor"))),
		Part:     uint32(parseHex(r.file(dir, "device/device"))),
	}
	for _, entry := range r.dir(dir + "/ports") {
		num, err := strconv.Atoi(entry)
		if err != nil {
			continue
		}
		p := common
		p.Num = num
		switch layer := r.file(p.dir(), "link_layer"); {
		case nodeType == "RNIC":
			p.Network = IWARP
		case layer == "InfiniBand":
			p.Network = InfiniBand
		case layer == "Ethernet":
			p.Network = RoCE
		case layer == "": // the kernel is still registering the port
			continue
		default:
			kind = "unknown link layer"
			continue
		}
		r.readLink(&p)
		ports = append(ports, p)
	}
	return ports, kind
}

// parseHex parses text such as "0x15b3" or "0002:c903:0000:0001". Other text gives zero.
func parseHex(text string) uint64 {
	digits := strings.ReplaceAll(strings.TrimPrefix(text, "0x"), ":", "")
	n, _ := strconv.ParseUint(digits, 16, 64)
	return n
}
