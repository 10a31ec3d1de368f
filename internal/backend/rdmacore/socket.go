//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// A kernelSocket is the sock_diag request for one of siw's TCP sockets.
type kernelSocket struct{ request []byte }

// tcpInfo is the attribute of the answer that holds a struct tcp_info.
const tcpInfo = 2

// findSocket returns nil if the kernel does not show the socket to this process.
func findSocket(local, remote netip.AddrPort) *kernelSocket {
	request := make([]byte, 56) // a struct inet_diag_req_v2
	request[0], request[1], request[2] = unix.AF_INET6, unix.IPPROTO_TCP, 1<<(tcpInfo-1)
	if local.Addr().Is4() {
		request[0] = unix.AF_INET
	}
	binary.BigEndian.PutUint16(request[8:], local.Port())
	binary.BigEndian.PutUint16(request[10:], remote.Port())
	copy(request[12:], local.Addr().AsSlice())
	copy(request[28:], remote.Addr().AsSlice())
	const noCookie = 1<<64 - 1
	binary.NativeEndian.PutUint64(request[48:], noCookie)

	s := &kernelSocket{request}
	if _, ok := s.state(); !ok {
		return nil
	}
	return s
}

// A socketState counts a socket's bytes.
type socketState struct {
	// written and acknowledged count from the start.
	written, acknowledged uint64
	unread                uint32
}

// state fails unless the connection is still established.
func (s *kernelSocket) state() (_ socketState, ok bool) {
	const (
		stateAt, unreadAt, queuedAt, headerLen = 1, 56, 60, 72 // in a struct inet_diag_msg
		established                            = 1
		acknowledgedAt                         = unsafe.Offsetof(unix.TCPInfo{}.Bytes_acked)
	)
	req := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, 0)
	req.AddRawData(s.request)
	replies, err := req.Execute(unix.NETLINK_SOCK_DIAG, nl.SOCK_DIAG_BY_FAMILY)
	if err != nil || len(replies) != 1 || len(replies[0]) < headerLen || replies[0][stateAt] != established {
		return socketState{}, false
	}
	reply, order := replies[0], binary.NativeEndian
	attributes, _ := nl.ParseRouteAttr(reply[headerLen:])
	for _, a := range attributes {
		if a.Attr.Type == tcpInfo && len(a.Value) >= int(acknowledgedAt)+8 {
			acknowledged := order.Uint64(a.Value[acknowledgedAt:])
			return socketState{acknowledged + uint64(order.Uint32(reply[queuedAt:])), acknowledged, order.Uint32(reply[unreadAt:])}, true
		}
	}
	return socketState{}, false
}
