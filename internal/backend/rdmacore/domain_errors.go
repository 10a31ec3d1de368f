//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"os"
	"slices"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/base/memcheck"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file explains why a protection domain or a region could not be had.

// A causeError has a text of its own, and matches errors whose text would mislead.
type causeError struct {
	text    string
	matches []error
}

func (e *causeError) Error() string        { return e.text }
func (e *causeError) Is(target error) bool { return slices.Contains(e.matches, target) }

// removedDomainError is for a domain whose device has gone, and may be back under the
// same name. To the device that is there now, the domain is a foreign one.
func removedDomainError(device string) error {
	return &causeError{
		text: fmt.Sprintf("the protection domain ended when %s was removed; make a new one, "+
			"and register its memory again", device),
		matches: []error{verbs.ErrDeviceRemoved, syscall.ENODEV, verbs.ErrForeignDomain},
	}
}

// domainError explains a failure of ibv_alloc_pd.
func (d *device) domainError(errno syscall.Errno) error {
	// When they have no number left, cxgb4 and rxe give EINVAL, and irdma EOVERFLOW.
	// The call has no argument that could be invalid.
	if errno == syscall.EINVAL || errno == syscall.EOVERFLOW {
		errno = syscall.ENOSPC
	}
	return d.creationError("protection domain", errno, 0)
}

// registrationError explains a failure of ibv_reg_mr.
func (d *device) registrationError(buf []byte, access verbs.Access, errno syscall.Errno) error {
	if d.removed() {
		return verbs.ErrDeviceRemoved
	}
	page := uintptr(os.Getpagesize())
	offset := ffi.AddressOf(&buf[0]) % page
	pinned := int64((offset + uintptr(len(buf)) + page - 1) / page * page)
	limit := memoryLimit()
	// EPERM means that the limit is zero.
	if limit > 0 && (errno == syscall.ENOMEM || errno == syscall.EPERM) {
		if used := memoryUsed(); used+pinned > limit {
			return &verbs.MemoryLimitError{Limit: limit, Used: used, Need: pinned}
		}
	}
	shortage := func(causes string) error {
		return &causeError{
			text:    fmt.Sprintf("%s cannot register %d bytes: %s", d.name, len(buf), causes),
			matches: []error{verbs.ErrNoQueuePairs},
		}
	}
	largest := d.quirks.maxRegionPages * int(page)
	switch {
	case errno == syscall.EFAULT:
		return faultError(buf, access)
	case errno == syscall.EOPNOTSUPP:
		return fmt.Errorf("%s cannot pin this kind of memory, such as a file mapped with DAX: %w", d.name, errno)
	case errno == syscall.ENOMEM && largest > 0 && pinned > int64(largest):
		return &verbs.SizeError{What: "a region on " + d.name, Size: len(buf), Limit: largest - int(offset)}
	case errno == syscall.ENOMEM && limit > 0: // other regions may have been freed since
		return shortage("memory, ulimit -l or the device's keys ran out")
	case errno == syscall.ENOMEM:
		return shortage("memory or the device's keys ran out")
	case errno == syscall.EINVAL: // irdma and cxgb4 for the size, and rxe for the keys
		return shortage("that is more than one region holds, or the device's keys ran out")
	case errno == syscall.EOVERFLOW: // irdma
		errno = syscall.ENOSPC
	}
	return d.creationError(fmt.Sprintf("memory region of %d bytes", len(buf)), errno, 0)
}

// faultError explains why the kernel would not pin buf. It matches syscall.EFAULT.
func faultError(buf []byte, access verbs.Access) error {
	check := memcheck.Readable
	if access&(verbs.LocalWrite|verbs.RemoteWrite) != 0 {
		check = memcheck.Writable
	}
	if err := check(buf); err != nil {
		return err
	}
	return fmt.Errorf("the kernel does not pin this memory, which may be a device's or a writable mapping "+
		"of a file on disk: %w", syscall.EFAULT)
}
