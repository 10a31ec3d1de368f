package rdmacore

import (
	"fmt"
	"io/fs"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A madeUpHost is a /sys/class, and a kernel that puts every address on one port.
type madeUpHost struct {
	*locator
	// mu guards files and unreadable, in a test that has a goroutine which reads them.
	mu    sync.Mutex
	files fstest.MapFS
	// unreadable holds the error for each file that cannot be opened.
	unreadable map[string]error
	choice     kernelPort // zero if no port carries any address
	askErr     error
	choiceFrom time.Time
	asked      atomic.Int32
}

func newMadeUpHost() *madeUpHost {
	h := &madeUpHost{files: fstest.MapFS{}, unreadable: map[string]error{}}
	h.locator = &locator{sysfs: sysfs.New(h), ask: func(netip.Addr) (kernelPort, error) {
		h.asked.Add(1)
		if h.askErr == nil && (h.choice.num == 0 || time.Now().Before(h.choiceFrom)) {
			return kernelPort{}, syscall.ENODEV
		}
		return h.choice, h.askErr
	}}
	h.links = func() ([]provider.Device, error) {
		return []provider.Device{{Interface: "eth0", Addrs: []netip.Addr{testAddrOn("").addr}}}, nil
	}
	return h
}

func (h *madeUpHost) Open(name string) (fs.File, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.unreadable[name]; err != nil {
		return nil, &fs.PathError{Op: "open", Path: name, Err: err}
	}
	return h.files.Open(name)
}

func (h *madeUpHost) write(name, text string) {
	h.files[name] = &fstest.MapFile{Data: []byte(text + "\n")}
}

// addRoCE adds a device whose GID table holds entries such as "::ffff:10.0.0.1 eth0". An
// empty entry is an unused place.
func (h *madeUpHost) addRoCE(name string, guid uint64, entries ...string) {
	dir := "infiniband/" + name
	h.write(dir+"/node_type", "1: CA")
	h.write(dir+"/node_guid", fmt.Sprintf("0000:0000:0000:%04x", guid))
	h.write(dir+"/ports/1/link_layer", "Ethernet")
	for i, entry := range entries {
		gid, iface, used := strings.Cut(entry, " ")
		if used {
			h.write(fmt.Sprint(dir, "/ports/1/gid_attrs/ndevs/", i), iface)
		} else {
			gid = "::"
		}
		h.write(fmt.Sprint(dir, "/ports/1/gids/", i), gid)
	}
}

const (
	defaultGID = "fe80::202:c9ff:fe00:1"
	testGID    = "::ffff:10.0.0.1"
)

func testAddrOn(iface string) localAddr { return localAddr{netip.MustParseAddr("10.0.0.1"), iface} }

// deviceFor returns the name of the device that carries the test's address, and how long
// it took to find out.
func (h *madeUpHost) deviceFor(t *testing.T, iface string) (string, time.Duration) {
	t.Helper()
	h.invalidate()
	began := time.Now()
	at, err := h.find(t.Context(), testAddrOn(iface))
	require.NoError(t, err)
	return at.port.Device, time.Since(began)
}

func (h *madeUpHost) reasonFor(t *testing.T, iface string) string {
	t.Helper()
	ports, err := h.sysfs.Ports()
	require.NoError(t, err)
	return h.unserved(testAddrOn(iface), place{}, ports).Error()
}

func TestTheKernelChoosesThePort(t *testing.T) {
	h := newMadeUpHost()
	h.addRoCE("a", 1, defaultGID+" bond0", testGID+" bond0")
	h.addRoCE("b", 2, defaultGID+" bond0", testGID+" bond0")
	h.write("infiniband/b/device/numa_node", "1")
	h.choice = kernelPort{2, 1}
	for _, iface := range []string{"bond0", "net1"} {
		device, _ := h.deviceFor(t, iface)
		require.Equal(t, "b", device, iface)
	}

	ports, err := h.sysfs.Ports()
	require.NoError(t, err)
	addrs := []netip.Addr{testAddrOn("").addr}
	devices, err := h.matchLinks(ports, []provider.Device{{Interface: "bond0", Addrs: addrs}}, time.Now())
	require.NoError(t, err)
	require.Equal(t, []provider.Device{
		{Name: "a", Port: 1, Interface: "bond0"},
		{Name: "b", Port: 1, Interface: "bond0", Addrs: addrs, NUMANode: qos.NewNUMANode(1)},
	}, devices)
}

func TestGIDTablesDecideWhereTheKernelsAnswerDoesNot(t *testing.T) {
	for name, askErr := range map[string]error{"the devices share a GUID": nil, "it cannot be asked": syscall.EACCES} {
		h := newMadeUpHost()
		h.addRoCE("a", 7, defaultGID+" eth0", testGID+" another")
		h.addRoCE("b", 7, defaultGID+" eth1", "", "", testGID+" net1")
		h.choice, h.askErr = kernelPort{7, 1}, askErr
		device, _ := h.deviceFor(t, "net1")
		require.Equal(t, "b", device, name)
	}
}

func TestANewAddressIsGivenTimeToGetItsGID(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newMadeUpHost()
		h.addRoCE("a", 1, defaultGID+" eth0")
		h.choice, h.choiceFrom = kernelPort{1, 1}, time.Now().Add(gidPatience/2)
		device, _ := h.deviceFor(t, "eth0")
		require.Equal(t, "a", device)
	})
}

func TestAGIDThatNeverComesIsWaitedForOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newMadeUpHost()
		h.addRoCE("a", 1, defaultGID+" eth0")
		began := time.Now()
		var dials errgroup.Group
		for range 1000 {
			dials.Go(func() error {
				_, err := h.find(t.Context(), testAddrOn("eth0"))
				return err
			})
		}
		require.NoError(t, dials.Wait())
		require.Less(t, time.Since(began), 2*gidPatience)
		require.Less(t, h.asked.Load(), int32(20))

		time.Sleep(time.Hour)
		device, took := h.deviceFor(t, "eth0")
		require.Empty(t, device)
		require.Zero(t, took)
		require.Contains(t, h.reasonFor(t, "eth0"), "a has no GID for 10.0.0.1; its table may be full")
	})
}

func TestAPortWithNoGIDServesNothingAtOnce(t *testing.T) {
	h := newMadeUpHost()
	h.addRoCE("mlx5_0", 1, "", "")
	h.write("infiniband/mlx5_0/device/net/eth0/dev_port", "0")
	device, _ := h.deviceFor(t, "eth0")
	require.Empty(t, device)
	require.EqualValues(t, 1, h.asked.Load())
	require.Contains(t, h.reasonFor(t, "eth0"), "mlx5_0 has no GID at all, so RoCE is off")

	listing, err := h.sysfs.List()
	require.NoError(t, err)
	var d Diagnosis
	require.NoError(t, d.inspectPorts(h.locator, listing))
	require.Len(t, d.Ports, 1)
	require.Empty(t, d.Ports[0].Addrs)
	require.ErrorContains(t, d.Ports[0].Err, "enable_roce")
}

func TestAnErrorThatIsReadLateStaysTrue(t *testing.T) {
	h := newMadeUpHost()
	h.addRoCE("before", 1, defaultGID+" eth0", testGID+" eth0")
	h.choice = kernelPort{1, 1}
	ports, err := h.sysfs.Ports()
	require.NoError(t, err)
	unserved := h.unserved(localAddr{netip.MustParseAddr("10.9.0.1"), "eth9"}, place{}, ports)

	clear(h.files)
	h.addRoCE("after", 1, defaultGID+" eth0", testGID+" eth0")
	h.write("net/eth9/lower_eth0", "")
	h.invalidate()
	const want = "no RDMA device: 10.9.0.1 is on interface eth9, which has no RoCE port; " +
		"these addresses have one: 10.0.0.1 (after)"
	require.EqualError(t, unserved, want)
	clear(h.files)
	require.EqualError(t, unserved, want)
}

func TestDevicesWithoutAConnectionManagerAreNamed(t *testing.T) {
	h := newMadeUpHost()
	h.write("infiniband/efa_0/node_type", "7: unspecified")
	h.write("infiniband/efa_0/ports/1/link_layer", "Unknown")
	h.write("infiniband/usnic_0/node_type", "6: usNIC UDP")
	h.write("infiniband/usnic_0/ports/1/link_layer", "Ethernet")
	listing, err := h.sysfs.List()
	require.NoError(t, err)
	_, err = portsOn(listing, RoCE)
	require.ErrorIs(t, err, verbs.ErrHostHasNone)
	require.ErrorContains(t, err, "only efa_0 (EFA, which is not supported), usnic_0 (usNIC, which is not supported)")

	var d Diagnosis
	require.NoError(t, d.inspectPorts(h.locator, listing))
	require.Empty(t, d.Ports)
	require.Len(t, d.Unsupported, 2)
}

func TestFailingToLookIsNotAnAnswer(t *testing.T) {
	h := newMadeUpHost()
	h.addRoCE("a", 1, defaultGID+" eth0")
	h.addRoCE("b", 2, defaultGID+" eth1")
	h.choice = kernelPort{1, 1}
	requireFailure := func(errno error) {
		t.Helper()
		h.invalidate()
		_, err := h.find(t.Context(), testAddrOn("eth0"))
		require.ErrorIs(t, err, errno)
		require.NotErrorIs(t, err, verbs.ErrNoDevice)
	}

	h.askErr = syscall.EMFILE
	requireFailure(syscall.EMFILE)
	h.askErr = nil

	h.unreadable["infiniband/a/node_guid"] = syscall.EACCES
	requireFailure(syscall.EACCES)

	h.choice = kernelPort{2, 1}
	h.unreadable["net/eth1"] = syscall.EACCES
	device, _ := h.deviceFor(t, "eth1")
	require.Equal(t, "b", device, "what the kernel allows is not vetoed")
}
