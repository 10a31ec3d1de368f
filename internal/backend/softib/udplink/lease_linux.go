package udplink

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// leaseFlowLabel lets the socket fd send with the IPv6 flow label of a route. If that
// fails, so does the next send. The lease ends with the socket.
//
// Linux wants a lease only once some program in the network namespace has had an exclusive
// one, and a host has few to give. So one is taken only after a send has failed.
func leaseFlowLabel(fd int, to *softib.Route) {
	const (
		manager      = 32 // IPV6_FLOWLABEL_MGR
		get, put     = 0, 1
		shareWithAny = 255
		create       = 1
	)
	var request [32]byte // a struct in6_flowlabel_req
	*(*[16]byte)(request[:]) = to.Addr.As16()
	binary.BigEndian.PutUint32(request[16:], to.FlowLabel&ib.MaxFlowLabel)
	request[21] = shareWithAny
	binary.NativeEndian.PutUint16(request[22:], create)
	do := func(action byte) error {
		request[20] = action
		return unix.SetsockoptString(fd, unix.IPPROTO_IPV6, manager, string(request[:]))
	}
	_ = do(put) // If the send failed for another reason, leases must not pile up.
	_ = do(get)
}
