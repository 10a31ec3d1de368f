//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"errors"
	"fmt"
	"io/fs"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// errBuild is nil, because this build supports adapters.
var errBuild error

// cmNode is the connection manager's device file.
const cmNode = "/dev/infiniband/rdma_cm"

// accessChecked is set once checkAccess has succeeded.
var accessChecked atomic.Bool

// checkAccess loads the libraries, and returns what keeps this process from
// using the kernel's devices, if anything does.
func checkAccess() error {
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

// checkNode returns why a device file cannot be used. module is the kernel module
// that creates it.
func checkNode(name, module string) error {
	err := unix.Faccessat(unix.AT_FDCWD, name, unix.R_OK|unix.W_OK, unix.AT_EACCESS)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w: %s is missing; run modprobe %s, or give the container /dev/infiniband",
			verbs.ErrNoDevice, name, module)
	}
	return fmt.Errorf("%w: cannot use %s: %w", verbs.ErrNoDevice, name, err)
}

func checkCMNode() error { return checkNode(cmNode, "rdma_ucm") }

// checkVerbsNode checks the file by which a device is opened.
func checkVerbsNode(device string) Finding {
	node, ok := sysfs.Host.VerbsNode(device)
	if !ok {
		err := fmt.Errorf("%w: %s has no file in /dev/infiniband; run modprobe ib_uverbs", verbs.ErrNoDevice, device)
		return Finding{Name: device, Err: err}
	}
	name := "/dev/infiniband/" + node
	return Finding{Name: name, Err: checkNode(name, "ib_uverbs")}
}

// inspectAccess fills in the libraries, the device files and the memory figures.
func (d *Diagnosis) inspectAccess() {
	for _, library := range ffi.Load() {
		d.Libraries = append(d.Libraries, Finding(library))
	}
	d.Nodes = []Finding{{Name: cmNode, Err: checkCMNode()}}
	for _, device := range sysfs.Host.Devices() {
		d.Nodes = append(d.Nodes, checkVerbsNode(device))
	}
	d.MemoryLimit, d.MemoryUsed = memoryLimit(), memoryUsed()
}
