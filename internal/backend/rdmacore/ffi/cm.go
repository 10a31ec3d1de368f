//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package ffi

import (
	"encoding/binary"
	"net/netip"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
)

// These are the functions of librdmacm.

// CreateEventChannel calls rdma_create_event_channel.
func CreateEventChannel() (*EventChannel, syscall.Errno) {
	channel, errno := lib.createEventChannel.create()
	return At[EventChannel](channel), errno
}

// DestroyEventChannel calls rdma_destroy_event_channel.
func DestroyEventChannel(channel *EventChannel) {
	lib.destroyEventChannel.callUnlimited(AddressOf(channel))
}

// GetCMEvent calls rdma_get_cm_event. The error is EAGAIN if there is no event.
func GetCMEvent(channel *EventChannel, e **CMEvent) syscall.Errno {
	return lib.getCMEvent.callErrnoUnlimited(AddressOf(channel), uintptr(unsafe.Pointer(e)))
}

// AckCMEvent calls rdma_ack_cm_event, which frees e.
func AckCMEvent(e *CMEvent) { lib.ackCMEvent.callUnlimited(AddressOf(e)) }

// PrivateData returns the event's private data, which is valid until [AckCMEvent].
func (e *CMEvent) PrivateData() []byte { return unsafe.Slice(e.Data, e.DataLen) }

// CreateID calls rdma_create_id.
func CreateID(channel *EventChannel, portSpace uintptr) (*CMID, syscall.Errno) {
	id := new(*CMID)
	errno := lib.createID.callErrno(AddressOf(channel), uintptr(unsafe.Pointer(id)), 0, portSpace)
	return *id, errno
}

// DestroyID calls rdma_destroy_id, which waits until the events of id have been
// acknowledged.
func DestroyID(id *CMID) { DestroyIDLimited(id, cmCalls) }

// DestroyIDLimited is DestroyID with a slot of l, for a call that may take long.
func DestroyIDLimited(id *CMID, l Limiter) {
	l.acquire()
	defer l.Release()
	lib.destroyID.callUnlimited(AddressOf(id))
}

// SetOption calls rdma_set_option.
func SetOption[T uint8 | PathData](id *CMID, level, name uintptr, value *T) syscall.Errno {
	return lib.setOption.callErrno(AddressOf(id), level, name, uintptr(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

// BindAddr calls rdma_bind_addr.
func BindAddr(id *CMID, addr *Sockaddr) syscall.Errno {
	return lib.bindAddr.callErrno(AddressOf(id), uintptr(unsafe.Pointer(addr)))
}

// Listen calls rdma_listen.
func Listen(id *CMID, backlog int) syscall.Errno {
	return lib.listen.callErrnoWith(lookupCalls, AddressOf(id), uintptr(backlog))
}

// ResolveAddr calls rdma_resolve_addr.
func ResolveAddr(id *CMID, from, to *Sockaddr, timeout time.Duration) syscall.Errno {
	return lib.resolveAddr.callErrno(
		AddressOf(id), uintptr(unsafe.Pointer(from)), uintptr(unsafe.Pointer(to)), milliseconds(timeout))
}

// ResolveRoute calls rdma_resolve_route.
func ResolveRoute(id *CMID, timeout time.Duration) syscall.Errno {
	return lib.resolveRoute.callErrno(AddressOf(id), milliseconds(timeout))
}

func milliseconds(timeout time.Duration) uintptr { return uintptr(max(timeout.Milliseconds(), 1)) }

// InitQPAttr calls rdma_init_qp_attr. It fills in attr for the move to
// attr.State, and returns the mask for [ModifyQP].
func InitQPAttr(id *CMID, attr *QPAttr) (int32, syscall.Errno) {
	mask := new(int32)
	errno := lib.initQPAttr.callErrno(AddressOf(id), uintptr(unsafe.Pointer(attr)), uintptr(unsafe.Pointer(mask)))
	return *mask, errno
}

// A ConnParam is a struct rdma_conn_param, followed by its private data. It
// points into itself, so it must not be copied.
type ConnParam struct {
	connParam
	buf [255]byte
}

// NewConnParam returns the parameters for a queue pair, with a copy of
// privateData. It is not inlined, so that its result is on the heap, where the
// address of the private data cannot change.
//
//go:noinline
func NewConnParam(qpn uint32, privateData []byte) *ConnParam {
	p := &ConnParam{connParam: connParam{QPN: qpn, FlowControl: 1}}
	p.Data = AddressOf(&p.buf)
	p.DataLen = uint8(copy(p.buf[:], privateData))
	return p
}

// Connect calls rdma_connect.
func Connect(id *CMID, p *ConnParam) syscall.Errno {
	return lib.connect.callErrno(AddressOf(id), uintptr(unsafe.Pointer(p)))
}

// ConnectUnlimited is Connect without taking a slot, for a call that may take
// long. The caller bounds such calls with a Limiter of its own.
func ConnectUnlimited(id *CMID, p *ConnParam) syscall.Errno {
	return lib.connect.callErrnoUnlimited(AddressOf(id), uintptr(unsafe.Pointer(p)))
}

// Establish calls rdma_establish.
func Establish(id *CMID) syscall.Errno { return lib.establish.callErrno(AddressOf(id)) }

// Accept calls rdma_accept.
func Accept(id *CMID, p *ConnParam) syscall.Errno {
	return lib.accept.callErrno(AddressOf(id), uintptr(unsafe.Pointer(p)))
}

// Reject calls rdma_reject. It fails only if the peer has gone, which needs no report.
func Reject(id *CMID, privateData []byte) {
	p := NewConnParam(0, privateData)
	_ = lib.reject.callWith(cmCalls, AddressOf(id), uintptr(unsafe.Pointer(&p.buf)), uintptr(p.DataLen))
}

// NotifyEstablished calls rdma_notify, to say that data has arrived before the
// handshake's last message.
func NotifyEstablished(id *CMID) { _ = lib.notify.callWith(cmCalls, AddressOf(id), AsyncCommEstablish) }

// Disconnect calls rdma_disconnect.
func Disconnect(id *CMID) { _ = lib.disconnect.call(AddressOf(id)) }

// NewSockaddr returns addr as a struct sockaddr_in or sockaddr_in6.
func NewSockaddr(addr netip.AddrPort) *Sockaddr {
	sa := new(Sockaddr)
	ip := addr.Addr()
	binary.BigEndian.PutUint16(sa[2:], addr.Port())
	if ip.Is4() {
		binary.NativeEndian.PutUint16(sa[:], unix.AF_INET)
		copy(sa[4:], ip.AsSlice())
		return sa
	}
	binary.NativeEndian.PutUint16(sa[:], unix.AF_INET6)
	copy(sa[8:], ip.AsSlice())
	if zone := ip.Zone(); zone != "" {
		index, _ := strconv.Atoi(zone)
		if named, err := netinfo.Index(zone); err == nil {
			index = named
		}
		binary.NativeEndian.PutUint32(sa[24:], uint32(index))
	}
	return sa
}

// AddrPort returns the address without a zone.
func (sa *Sockaddr) AddrPort() netip.AddrPort {
	ip := netip.AddrFrom4([4]byte(sa[4:]))
	if binary.NativeEndian.Uint16(sa[:]) == unix.AF_INET6 {
		ip = netip.AddrFrom16([16]byte(sa[8:])).Unmap()
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(sa[2:]))
}
