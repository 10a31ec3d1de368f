//go:build linux && (cgo || rdmadevice)

package umad

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
)

// A library holds libibumad's functions. They fail with a negative errno.
type library struct {
	getPort     func(device string, port int32, info *cPort) int32
	releasePort func(info *cPort) int32
	openPort    func(device string, port int32) int32
	closePort   func(fd int32) int32
	register    func(fd, class, version int32, rmppVersion uint8, methods *[2]uint64) int32
	size        func() uintptr
	setAddr     func(buf *byte, lid, qpn, sl int32, qkey uint32) int32
	setPKey     func(buf *byte, index int32) int32
	send        func(fd, agent int32, buf *byte, length, timeoutMS, retries int32) int32
	poll        func(fd, timeoutMS int32) int32
	recv        func(fd int32, buf *byte, length *int32, timeoutMS int32) int32
}

// cPort is umad_port_t.
type cPort struct {
	_                     [20]byte
	_                     int32
	lid, lmc, smLID, smSL uint32
	state                 uint32
	_, _, _               uint32
	gid                   [16]byte
	numPKeys              uint32
	pkeys                 *uint16
	_                     [20]byte
}

// Offsets in ib_user_mad_t, which comes before each MAD.
const (
	statusOffset = 4
	lidOffset    = 28
)

var load = sync.OnceValues(func() (*library, error) {
	handle, err := purego.Dlopen("libibumad.so.3", purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return nil, fmt.Errorf("%w: %w; install libibumad3 (Debian) or libibumad (Red Hat)", ErrUnavailable, err)
	}
	l := new(library)
	for name, f := range map[string]any{
		"umad_get_port": &l.getPort, "umad_release_port": &l.releasePort,
		"umad_open_port": &l.openPort, "umad_close_port": &l.closePort,
		"umad_register": &l.register, "umad_size": &l.size,
		"umad_set_addr": &l.setAddr, "umad_set_pkey": &l.setPKey,
		"umad_send": &l.send, "umad_poll": &l.poll, "umad_recv": &l.recv,
	} {
		addr, err := purego.Dlsym(handle, name)
		if err != nil {
			return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
		}
		purego.RegisterFunc(f, addr)
	}
	return l, nil
})

// Stat describes a port of a device such as "mlx5_0". It reads sysfs, so it needs
// no privilege and sends nothing.
func Stat(device string, port int) (PortInfo, error) {
	l, err := load()
	if err != nil {
		return PortInfo{}, err
	}
	// libibumad would pick a device or a port of its own.
	if device == "" || port < 1 {
		return PortInfo{}, fmt.Errorf("%w: %q port %d does not name a port", ErrUnavailable, device, port)
	}
	c := new(cPort)
	if status := l.getPort(device, int32(port), c); status < 0 {
		return PortInfo{}, fmt.Errorf("%w: reading %q port %d: %w", ErrUnavailable, device, port, syscall.Errno(-status))
	}
	defer l.releasePort(c)

	const active, fullMember, limitedMember = 4, 0xffff, 0x7fff
	keys := unsafe.Slice(c.pkeys, c.numPKeys)
	partition := slices.Index(keys, fullMember)
	if partition < 0 {
		partition = max(0, slices.Index(keys, limitedMember))
	}
	return PortInfo{
		GID: netip.AddrFrom16(c.gid), LID: uint16(c.lid), LMC: uint8(c.lmc), Active: c.state == active,
		managerLID: int(c.smLID), managerSL: int(c.smSL), partition: partition,
	}, nil
}
