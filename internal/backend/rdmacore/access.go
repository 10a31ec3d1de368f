//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// errBuild is nil, because this build supports adapters.
var errBuild error

// accessChecked is set once checkAccess has succeeded.
var accessChecked atomic.Bool

// checkAccess loads the libraries, and returns what keeps this process from
// using the kernel's devices, if anything does.
func checkAccess() error {
	if credentialsChanged.Load() {
		return errCredentials
	}
	if accessChecked.Load() {
		return nil
	}
	for _, library := range ffi.Load() {
		if library.Err != nil {
			return library.Err
		}
	}
	err := checkCMNode()
	accessChecked.Store(err == nil)
	return err
}

// checkSpareDescriptors returns EMFILE or ENFILE unless a few descriptors are free, which
// is fewer than a device needs. rdma-core takes a file that it cannot open for one that
// is not there, and looks for its drivers only once.
func checkSpareDescriptors(device string) error {
	const spare = 4
	for range spare {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		if verbs.DescriptorShortage(err) != nil {
			return fmt.Errorf("%w: cannot open %s", err, device)
		}
		if err == nil {
			defer unix.Close(fd)
		}
	}
	return nil
}

// checkNode returns why a device file cannot be used. module is the kernel module
// that creates it.
func checkNode(name, module string) error {
	fd, err := unix.Open(name, unix.O_RDWR|unix.O_CLOEXEC, 0)
	switch err {
	case nil:
		return unix.Close(fd)
	case unix.ENOENT:
		return fmt.Errorf("%w: %s is missing; run modprobe %s, or give the container /dev/infiniband",
			verbs.ErrNoDevice, name, module)
	case unix.EACCES:
		return fmt.Errorf("%w: cannot use %s: %w; let this user read and write it", verbs.ErrNoDevice, name, err)
	case unix.EPERM: // from the devices cgroup, or from ib_uverbs_open
		return fmt.Errorf("%w: cannot use %s: %w; allow the device in the container or unit, "+
			"or move it to this network namespace", verbs.ErrNoDevice, name, err)
	case unix.ENXIO, unix.ENODEV:
		return fmt.Errorf("%w: %s belongs to no device; make the file again, or restart the container",
			verbs.ErrNoDevice, name)
	}
	return fmt.Errorf("%w: cannot open %s", err, name)
}

func checkCMNode() error { return checkNode(cmNode, "rdma_ucm") }

// checkVerbsNode checks the file by which a device is opened. node is as in sysfs.Port.
func checkVerbsNode(device, node string) Finding {
	if node == "" {
		err := fmt.Errorf("%w: /sys/class/infiniband_verbs shows no file for %s; run modprobe ib_uverbs",
			verbs.ErrNoDevice, device)
		return Finding{Name: device, Err: err}
	}
	name := "/dev/infiniband/" + node
	return Finding{Name: name, Err: checkNode(name, "ib_uverbs")}
}

// inspectAccess fills in the libraries, the device files and the memory figures.
func (d *Diagnosis) inspectAccess(ports []sysfs.Port) {
	for _, library := range ffi.Load() {
		d.Libraries = append(d.Libraries, Finding{library.Name, verbs.ExplainShortage(library.Err)})
	}
	d.Nodes = []Finding{{Name: cmNode, Err: checkCMNode()}}
	for i, p := range ports {
		if i == 0 || ports[i-1].Device != p.Device {
			d.Nodes = append(d.Nodes, checkVerbsNode(p.Device, p.Node))
		}
	}
	d.MemoryLimit, d.MemoryUsed = memoryLimit(), memoryUsed()
}
