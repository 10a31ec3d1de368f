//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package adapters

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/ibfabric"
)

// SubnetRail is the rail whose device has the InfiniBand face, and whose interface
// stands for IPoIB's.
const SubnetRail = lab.RXE1

// The variables by which a test that has moved to a guest finds its subnet.
const (
	subnetVariable = "LAB_IB_SUBNET"
	guestVariable  = "LAB_IB_GUEST"
)

// A Subnet is a simulated InfiniBand subnet that a real OpenSM manages. In a process
// that has its options, guest N's device on [SubnetRail] has the face of port 1 of the
// subnet's host hN, under every profile. layer/infiniband.h says how.
//
//	subnet := adapters.StartSubnet(t)
//	if !lab.InGuest(t, 1, subnet.Options(t, 1)...) {
//		return
//	}
type Subnet struct {
	fabric ibfabric.Shared
}

// StartSubnet starts a subnet on the host. When the test runs again with the subnet's
// options, it returns the same one, and makes up that process's sysfs. So it must come
// before anything that looks for devices.
func StartSubnet(tb testing.TB) *Subnet {
	tb.Helper()
	if dir := os.Getenv(subnetVariable); dir != "" {
		s := &Subnet{ibfabric.Shared(dir)}
		guest, err := strconv.Atoi(os.Getenv(guestVariable))
		require.NoError(tb, err)
		s.mountSysfs(tb, guest)
		return s
	}
	s := &Subnet{ibfabric.Share(tb)}
	for guest := 1; guest <= subnetGuests; guest++ {
		s.plugIn(tb, guest)
	}
	return s
}

// subnetGuests is how many guests have a port.
const subnetGuests = 2

// path returns the name of one of the files that plugIn makes for a guest.
func (s *Subnet) path(guest int, name string) string {
	return filepath.Join(string(s.fabric), fmt.Sprint("guest", guest), name)
}

func (s *Subnet) read(tb testing.TB, guest int, name string) string {
	tb.Helper()
	text, err := os.ReadFile(s.path(guest, name))
	require.NoError(tb, err)
	return strings.TrimSpace(string(text))
}

// plugIn gives a guest its port: the files of sysfs as OpenSM has set them, and a relay.
func (s *Subnet) plugIn(tb testing.TB, guest int) {
	tb.Helper()
	host := fmt.Sprint("h", guest)
	require.NoError(tb, os.Symlink(s.fabric.Sysfs(tb, host), s.path(guest, "")))
	// An IPoIB link address is the number of a queue pair, and then the GID.
	address := fmt.Sprintf("% x", append([]byte{0, 0, 1, 0}, s.GID(tb, guest).AsSlice()...))
	for name, text := range map[string]string{
		"link_layer": "InfiniBand\n",
		"address":    strings.ReplaceAll(address, " ", ":") + "\n",
		"relay":      s.fabric.Relay(tb, host, lab.Host.Addr(SubnetRail)).String(),
		"routes":     "",
	} {
		require.NoError(tb, os.WriteFile(s.path(guest, name), []byte(text), 0o666))
	}
}

// mountSysfs lays a guest's files over those of its device. The process has a mount
// namespace of its own.
func (s *Subnet) mountSysfs(tb testing.TB, guest int) {
	tb.Helper()
	targets := map[string]string{"address": "/sys/class/net/" + SubnetRail.Interface()}
	for _, name := range []string{"link_layer", "gids/0", "lid", "lid_mask_count", "sm_lid", "sm_sl", "rate"} {
		targets[name] = "/sys/class/infiniband/" + SubnetRail.Device() + "/ports/1"
	}
	for name, dir := range targets {
		require.NoError(tb, unix.Mount(s.path(guest, name), filepath.Join(dir, name), "", unix.MS_BIND, ""), name)
	}
}

// Options returns the options that put a test in guest 1 or 2 on the subnet. They
// include [Layer].
func (s *Subnet) Options(tb testing.TB, guest int) []lab.Option {
	tb.Helper()
	var ports []string
	for _, n := range []int{guest, subnetGuests + 1 - guest} {
		m := lab.Numbered(n)
		ports = append(ports, fmt.Sprintf("::ffff:%v %v %v %d", m.Addr(SubnetRail), m.Addr6(SubnetRail),
			s.GID(tb, n), s.LID(tb, n)))
	}
	return []lab.Option{
		Layer(tb),
		lab.Wrap("unshare --mount"),
		lab.Env(subnetVariable, s.fabric),
		lab.Env(guestVariable, guest),
		lab.Env("LAB_IB_DEVICE", SubnetRail.Device()),
		lab.Env("LAB_IB_PORTS", strings.Join(ports, " ")),
		lab.Env("LAB_IB_MANAGER", number(tb, s.read(tb, guest, "sm_lid"))),
		lab.Env("LAB_IB_RELAY", s.read(tb, guest, "relay")),
		lab.Env("LAB_IB_LOG", s.path(guest, "routes")),
	}
}

// number parses a number in C's notation.
func number(tb testing.TB, text string) int {
	tb.Helper()
	n, err := strconv.ParseInt(text, 0, 0)
	require.NoError(tb, err)
	return int(n)
}

// GID returns the GID of a guest's port.
func (s *Subnet) GID(tb testing.TB, guest int) netip.Addr {
	tb.Helper()
	return netip.MustParseAddr(s.read(tb, guest, "gids/0"))
}

// LID returns the first of the four LIDs of a guest's port.
func (s *Subnet) LID(tb testing.TB, guest int) int {
	tb.Helper()
	return number(tb, s.read(tb, guest, "lid"))
}

// The kinds of [Route].
const (
	QueuePair = "queue pair"
	Handle    = "handle"
)

// A Route says how packets go. MTU and Rate are the codes that a PathRecord has.
type Route struct {
	SourceLID, DestinationLID, ServiceLevel int
	// MTU is zero for a handle.
	MTU, Rate int
	// GID is the destination in the global route header, if there is one.
	GID netip.Addr
}

// TakeRoutes returns the routes that a guest has given to its queue pairs or to its
// handles, oldest first. It then forgets those of both kinds.
func (s *Subnet) TakeRoutes(tb testing.TB, guest int, kind string) []Route {
	tb.Helper()
	var routes []Route
	for line := range strings.Lines(s.read(tb, guest, "routes")) {
		var entry struct {
			Kind string
			Route
		}
		require.NoError(tb, json.Unmarshal([]byte(line), &entry))
		if entry.Kind == kind {
			routes = append(routes, entry.Route)
		}
	}
	require.NoError(tb, os.Truncate(s.path(guest, "routes"), 0))
	return routes
}

// AskOpenSM returns the first path from one guest to another that saquery gets, given
// more of its flags. That shares no code with this module's client, or with the face.
func (s *Subnet) AskOpenSM(tb testing.TB, from, to int, flags string) Route {
	tb.Helper()
	record := s.fabric.Tool(tb, "saquery PathRecord --sgid %v --dgid %v --reversible 1 --numb_path 1 %s",
		s.GID(tb, from), s.GID(tb, to), flags)
	field := func(name string) int {
		match := regexp.MustCompile(`\s` + name + `\.+(\w+)`).FindStringSubmatch(record)
		require.NotNil(tb, match, "no %s in:\n%s", name, record)
		return number(tb, match[1])
	}
	const code = 0x3f // the bits above are the selector
	return Route{
		SourceLID:      field("slid"),
		DestinationLID: field("dlid"),
		ServiceLevel:   field("sl"),
		MTU:            field("mtu") & code,
		Rate:           field("rate") & code,
	}
}
