package sysfs

import (
	"errors"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

func file(text string) *fstest.MapFile { return &fstest.MapFile{Data: []byte(text + "\n")} }

// fakeTree returns a /sys/class with the kinds of adapter that the lab lacks.
func fakeTree() fstest.MapFS {
	class := fstest.MapFS{}
	for name, text := range map[string]string{
		"infiniband/mlx5_0/node_type":                 "1: CA",
		"infiniband/mlx5_0/ports/1/link_layer":        "InfiniBand",
		"infiniband/mlx5_0/ports/1/rate":              "100 Gb/sec (4X EDR)",
		"infiniband/mlx5_0/ports/1/gids/0":            "fe80:0000:0000:0000:0002:c903:0000:0001",
		"infiniband/mlx5_0/ports/1/gids/1":            "fe80:0000:0000:0000:0000:0000:0000:0000",
		"infiniband/mlx5_0/ports/2/link_layer":        "Ethernet",
		"infiniband/mlx5_0/ports/2/gid_attrs/ndevs/0": "eth0",
		"infiniband/mlx5_0/ports/2/gids/0":            "fe80:0000:0000:0000:0202:c9ff:fe00:0002",
		"infiniband/mlx5_0/device/vendor":             "0x15b3",
		"infiniband/mlx5_0/device/device":             "0x101d",
		"infiniband/mlx5_0/device/current_link_speed": "8.0 GT/s PCIe",
		"infiniband/mlx5_0/device/current_link_width": "8",
		"infiniband/mlx5_0/device/numa_node":          "0",
		"infiniband/cxgb4_0/node_type":                "4: RNIC",
		"infiniband/cxgb4_0/ports/2/link_layer":       "Ethernet",
		"infiniband/cxgb4_0/device/net/eth1/dev_port": "0",
		"infiniband/cxgb4_0/device/net/eth2/dev_port": "1",
		"net/ib0.8001/address":                        "00:00:10:87:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:01",
		"net/bond0/lower_eth0":                        "",
		"net/bond0.7/lower_bond0":                     "",
		"net/loop/lower_loop":                         "",
		"infiniband/mlx5_0/ports/1/gids/2":            "fe80:0000:0000:0000:0002:c903:0000:0001",
		"infiniband/mlx5_0/ports/1/state":             "4: ACTIVE",
		"infiniband/mlx5_0/ports/2/state":             "1: DOWN",
		"infiniband_verbs/uverbs0/ibdev":              "other",
		"infiniband_verbs/uverbs1/ibdev":              "mlx5_0",
	} {
		class[name] = file(text)
	}
	return class
}

func find(t *testing.T, v *Inventory, iface, addr string) (Port, bool) {
	t.Helper()
	ports, err := v.Ports()
	require.NoError(t, err)
	port, ok, err := v.Find(ports, iface, netip.MustParseAddr(addr))
	require.NoError(t, err)
	return port, ok
}

func TestInventory(t *testing.T) {
	v := New(fakeTree())
	for iface, want := range map[string]string{
		"ib0.8001": InfiniBand, "eth0": RoCE, "bond0.7": RoCE, "eth2": IWARP, "eth1": "", "loop": "",
	} {
		found, ok := find(t, v, iface, "10.0.0.1")
		require.Equal(t, want, found.Network, iface)
		require.Equal(t, want != "", ok, iface)
	}
	ib, _ := find(t, v, "ib0.8001", "10.0.0.1")
	require.Equal(t, "uverbs1", ib.Node)
	require.Equal(t, "mlx5_0", v.NameOf(ib.Node))
	require.Equal(t, []uint32{0x15b3, 0x101d}, []uint32{ib.Vendor, ib.Part})
	require.Equal(t, 100*qos.Gbps, v.Rate(ib))
	require.EqualValues(t, 63, v.Attachment(ib.Device).Rate.Value/qos.Gbps)
	require.Equal(t, qos.NewNUMANode(0), v.Attachment(ib.Device).Node)
	require.Zero(t, v.Attachment("cxgb4_0"))
	gids, err := v.GIDs(ib)
	require.NoError(t, err)
	require.Equal(t, []netip.Addr{netip.MustParseAddr("fe80::2:c903:0:1")}, gids)
	active, err := v.Active(ib)
	require.NoError(t, err)
	require.True(t, active)

	roce, _ := find(t, v, "eth0", "10.0.0.1")
	active, err = v.Active(roce)
	require.NoError(t, err)
	require.False(t, active)
	require.Zero(t, v.Rate(roce))
	iwarp, _ := find(t, v, "eth2", "10.0.0.1")
	require.Empty(t, iwarp.Node)

	_, err = New(fstest.MapFS{}).Ports()
	require.ErrorIs(t, err, verbs.ErrNoDevice)
}

func TestAnAbsenceOfDevicesIsCachedBriefly(t *testing.T) {
	for name, refresh := range map[string]func(*Inventory){
		"time":       func(*Inventory) { time.Sleep(devicesMaxAge) },
		"Invalidate": (*Inventory).Invalidate,
	} {
		synctest.Test(t, func(t *testing.T) {
			class := fstest.MapFS{}
			v := New(class)
			_, err := v.List()
			require.ErrorIs(t, err, verbs.ErrHostHasNone)

			maps.Copy(class, fakeTree())
			_, err = v.List()
			require.ErrorIs(t, err, verbs.ErrHostHasNone)
			refresh(v)
			ports, err := v.Ports()
			require.NoError(t, err, name)
			require.NotEmpty(t, ports, name)
		})
	}
}

func TestNamesAreCachedBriefly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const node, nameFile = "uverbs7", "infiniband_verbs/uverbs7/ibdev"
		class := fakeTree()
		v := New(class)
		require.Empty(t, v.NameOf(node))
		class[nameFile] = file("first")
		require.Equal(t, "first", v.NameOf(node))

		class[nameFile] = file("second")
		require.Equal(t, "first", v.NameOf(node))
		time.Sleep(portsMaxAge)
		require.Equal(t, "second", v.NameOf(node))

		class[nameFile] = file("third")
		v.Invalidate()
		require.Equal(t, "third", v.NameOf(node))

		class[nameFile] = file("fourth")
		_, err := v.List()
		require.NoError(t, err)
		require.Equal(t, "fourth", v.NameOf(node))
	})
}

func TestPortsAreCachedBriefly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		class := fakeTree()
		v := New(class)
		served := func(iface string) bool {
			_, ok := find(t, v, iface, "10.0.0.1")
			return ok
		}
		const link = "infiniband/new0/ports/1/gid_attrs/ndevs/0"
		require.False(t, served("added"))

		class["infiniband/new0/ports/1/link_layer"] = file("Ethernet")
		class[link] = file("added")
		require.False(t, served("added"))
		time.Sleep(devicesMaxAge)
		require.True(t, served("added"))

		class[link] = file("renamed")
		time.Sleep(devicesMaxAge)
		require.False(t, served("renamed"), "the same devices are not read again so soon")
		time.Sleep(portsMaxAge)
		require.True(t, served("renamed"))

		class[link] = file("again")
		v.Invalidate()
		require.True(t, served("again"))

		class["infiniband/new1/node_type"] = file("1: CA")
		v.Invalidate()
		require.False(t, served("late"))
		class["infiniband/new1/ports/1/link_layer"] = file("Ethernet")
		class["infiniband/new1/ports/1/gid_attrs/ndevs/0"] = file("late")
		require.True(t, served("late"), "a device without ports is not cached")
	})
}

// A failingFS fails the nth file that is opened.
type failingFS struct {
	files     fs.FS
	n, opened int
	err       error
}

func (f *failingFS) Open(name string) (fs.File, error) {
	f.opened++
	if f.opened == f.n {
		return nil, &fs.PathError{Op: "open", Path: name, Err: f.err}
	}
	return f.files.Open(name)
}

// Stat needs no descriptor.
func (f *failingFS) Stat(name string) (fs.FileInfo, error) { return fs.Stat(f.files, name) }

func TestNoFailedReadIsTakenForAnAnswer(t *testing.T) {
	type answers struct {
		listing Listing
		port    Port
		gids    []netip.Addr
		active  bool
	}
	ask := func(v *Inventory) (a answers, err error) {
		var errs [4]error
		a.listing, errs[0] = v.List()
		if errs[0] != nil {
			return a, errs[0]
		}
		a.port, _, errs[1] = v.Find(a.listing.Ports, "bond0.7", netip.MustParseAddr("10.0.0.1"))
		a.gids, errs[2] = v.GIDs(a.port)
		a.active, errs[3] = v.Active(a.port)
		return a, errors.Join(errs[:]...)
	}
	counter := &failingFS{files: fakeTree()}
	want, err := ask(New(counter))
	require.NoError(t, err)
	require.Greater(t, counter.opened, 20)

	for n := 1; n <= counter.opened; n++ {
		v := New(&failingFS{files: fakeTree(), n: n, err: syscall.EMFILE})
		_, err := ask(v)
		require.ErrorIs(t, err, syscall.EMFILE, n)
		require.NotErrorIs(t, err, verbs.ErrNoDevice, n)
		got, err := ask(v)
		require.NoError(t, err, n)
		require.Equal(t, want, got, "after failure %d", n)
	}
}

func TestRoCEDeviceOf(t *testing.T) {
	const port = "infiniband/mlx5_0/ports/2/"
	class := fakeTree()
	class["infiniband/mlx5_0/device/driver"] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte("../drivers/mlx5_core")}
	class[port+"gids/1"] = file("::")
	class[port+"gids/2"] = file("::ffff:10.0.0.9")
	class[port+"gid_attrs/ndevs/2"] = file("net1")
	deviceOf := func(iface, addr string) string {
		name, driver, err := New(class).RoCEDeviceOf(iface, netip.MustParseAddr(addr))
		require.NoError(t, err)
		return name + " " + driver
	}
	require.Equal(t, "mlx5_0 mlx5_core", deviceOf("bond0.7", "10.0.0.1"))
	require.Equal(t, "mlx5_0 mlx5_core", deviceOf("net1", "10.0.0.9"), "a macvlan in a container")
	require.Equal(t, " ", deviceOf("net1", "10.0.0.1"), "another container's interface has the name")
	require.Equal(t, " ", deviceOf("eth2", "10.0.0.1"), "iWARP")

	class["net/eth0/address"] = file("00:02:c9:00:00:02")
	require.Equal(t, "mlx5_0 mlx5_core", deviceOf("eth0", "10.0.0.1"))
	class["net/eth0/address"] = file("02:42:ac:11:00:05")
	require.Equal(t, " ", deviceOf("eth0", "10.0.0.1"), "a container's eth0 is not the host's")

	name, _, err := New(fstest.MapFS{}).RoCEDeviceOf("eth0", netip.MustParseAddr("10.0.0.1"))
	require.NoError(t, err)
	require.Empty(t, name)
}

func TestAMissingSysfsIsNamed(t *testing.T) {
	_, err := New(os.DirFS(filepath.Join(t.TempDir(), "class"))).List()
	require.ErrorContains(t, err, "/sys is not mounted")
}
