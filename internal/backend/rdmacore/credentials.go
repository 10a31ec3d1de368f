//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The connection manager takes commands only from a thread that has the very credential
// object with which its file was opened (ucma_write). Setuid, Setgid and Setgroups give
// each thread a new object of its own. So afterwards an open file refuses every thread,
// and a new one refuses all but a few. A goroutine cannot choose its thread, so the only
// remedy is to say so, and to stop using devices.

var errCredentials = fmt.Errorf("%w: Linux refuses RDMA calls from a process that has changed its user or groups "+
	"(%w); drop privileges before the program starts", verbs.ErrNoDevice, syscall.EACCES)

// credentialsChanged is set once the connection manager has refused a thread.
var credentialsChanged atomic.Bool

// accessError describes EACCES from a call of librdmacm.
func (d *device) accessError(call string) error {
	// The other calls can also be refused by a route, or by a security module.
	hasOneCause := slices.Contains([]string{"rdma_create_id", "rdma_set_option", "rdma_bind_addr"}, call)
	if !hasOneCause && !credentialsChanged.Load() && !idsChanged() {
		return fmt.Errorf("%s: %w; a route or a security policy forbids it, or the process has changed its groups",
			call, syscall.EACCES)
	}
	d.handleChangedCredentials()
	return errCredentials
}

// idsChanged reports whether the user or the group differs from when the program started.
func idsChanged() bool {
	const atUID, atEUID, atGID, atEGID = 11, 12, 13, 14
	current := map[uintptr]int{atUID: unix.Getuid(), atEUID: unix.Geteuid(), atGID: unix.Getgid(), atEGID: unix.Getegid()}
	atStart, _ := unix.Auxv() // without it, no change is known
	return slices.ContainsFunc(atStart, func(entry [2]uintptr) bool {
		id, ok := current[entry[0]]
		return ok && uintptr(id) != entry[1]
	})
}

// handleChangedCredentials ends the device's listeners and handshakes, whose events can
// no longer be read. Open connections carry on as far as they can. It does not block.
func (d *device) handleChangedCredentials() {
	credentialsChanged.Store(true)
	d.mu.Lock()
	bindings, ids := d.bindingsLocked(), slices.Collect(maps.Values(d.ids))
	d.mu.Unlock()
	// The caller may hold the lock of a queue pair.
	go func() {
		for _, id := range ids {
			if !id.isEstablished() {
				id.end(errCredentials)
			}
		}
		for _, b := range bindings {
			b.end(unboundError{errCredentials})
		}
	}()
}

func (id *cmID) isEstablished() bool {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.phase == established
}
