package rdmacore

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
)

// This file speaks to the kernel's connection manager directly, in the format of
// <rdma/rdma_user_cm.h>. librdmacm would open the device that the kernel names, and
// never close it.

// cmNode is the connection manager's device file.
const cmNode = "/dev/infiniband/rdma_cm"

// The commands, and the sizes of their answers.
const (
	cmdCreateID = 0
	cmdBindIP   = 2
	cmdQuery    = 19

	createIDAnswerSize = 4
	queryAnswerSize    = 272 // without the members that later kernels added
)

// askKernelForPort binds a temporary identifier to addr, and returns the port on which
// the kernel put it. The error is ENODEV if no port carries the address.
func askKernelForPort(addr netip.Addr) (kernelPort, error) {
	sockaddr, err := encodeSockaddr(addr)
	if err != nil {
		return kernelPort{}, err
	}
	// Only the credentials that opened the file may write to it, and threads can differ.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	fd, err := unix.Open(cmNode, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return kernelPort{}, fmt.Errorf("%w: cannot open %s", err, cmNode)
	}
	defer unix.Close(fd) // which destroys the identifier

	answer := new([queryAnswerSize]byte)
	var pinner runtime.Pinner
	pinner.Pin(answer)
	defer pinner.Unpin()
	answerAt := uint64(uintptr(unsafe.Pointer(answer)))

	// No IP service uses this port space, so the identifier takes nobody's port.
	const portSpaceIB, reliableConnected = 0x013f, 2
	create := createIDCommand{Answer: answerAt, PortSpace: portSpaceIB, QPType: reliableConnected}
	if err := sendCommand(fd, cmdCreateID, create, createIDAnswerSize); err != nil {
		return kernelPort{}, err
	}
	id := binary.NativeEndian.Uint32(answer[:])
	if err := sendCommand(fd, cmdBindIP, bindIPCommand{Addr: sockaddr, ID: id}, 0); err != nil {
		return kernelPort{}, err
	}
	if err := sendCommand(fd, cmdQuery, queryCommand{Answer: answerAt, ID: id}, queryAnswerSize); err != nil {
		return kernelPort{}, err
	}
	port := kernelPort{nodeGUID: binary.BigEndian.Uint64(answer[:]), num: int(answer[8])}
	if port.num == 0 { // the kernel took the address for a wildcard
		return kernelPort{}, unix.ENODEV
	}
	return port, nil
}

type createIDCommand struct {
	_, Answer uint64
	PortSpace uint16
	QPType    uint8
	_         [5]byte
}

type bindIPCommand struct {
	_    uint64
	Addr [unix.SizeofSockaddrInet6]byte
	ID   uint32
}

// A queryCommand asks for an identifier's addresses and port, which is option 0.
type queryCommand struct {
	Answer uint64
	ID     uint32
	_      uint32
}

func sendCommand[T createIDCommand | bindIPCommand | queryCommand](fd int, number uint32, body T, answer uint16) error {
	order := binary.NativeEndian
	message := order.AppendUint32(nil, number)
	message = order.AppendUint16(message, uint16(binary.Size(body)))
	message = order.AppendUint16(message, answer)
	message, err := binary.Append(message, order, body)
	if err == nil {
		_, err = unix.Write(fd, message)
	}
	return err
}

// encodeSockaddr returns addr, with port 0, as a struct sockaddr_in or sockaddr_in6.
func encodeSockaddr(addr netip.Addr) (sa [unix.SizeofSockaddrInet6]byte, err error) {
	if addr.Is4() {
		binary.NativeEndian.PutUint16(sa[:], unix.AF_INET)
		copy(sa[4:], addr.AsSlice())
		return sa, nil
	}
	binary.NativeEndian.PutUint16(sa[:], unix.AF_INET6)
	copy(sa[8:], addr.AsSlice())
	if addr.Zone() == "" {
		return sa, nil
	}
	index, err := netinfo.Index(addr.Zone())
	binary.NativeEndian.PutUint32(sa[24:], uint32(index))
	return sa, err
}
