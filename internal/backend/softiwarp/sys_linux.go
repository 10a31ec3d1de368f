package softiwarp

import (
	"encoding/binary"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"strconv"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	canInspect             = true
	canSetFlowLabel        = true
	canCountUnacknowledged = true
	// finLen is what our FIN adds to that count.
	finLen = 1
	// endOfRecord keeps later writes out of a write's last segment.
	endOfRecord = unix.MSG_EOR
)

func setCongestionControl(fd uintptr, name string) error {
	if err := unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, name); err != nil {
		return fmt.Errorf("set CongestionControl %.32q, which net.ipv4.tcp_allowed_congestion_control should list: %w", name, err)
	}
	return nil
}

// deferPortChoice has connect pick the source port, since bind would need one
// that no other destination uses. Without it, dialing works at a lower rate.
func deferPortChoice(fd uintptr) {
	_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1)
}

func limitRetransmission(fd uintptr, s schedule) error {
	// Resending without backoff while little is in flight finds the end of a
	// short outage sooner. Not every system that runs Linux programs has it.
	_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_THIN_LINEAR_TIMEOUTS, 1)
	return unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(min(s.retransmit.Milliseconds(), math.MaxInt32)))
}

func (s tcpState) inspect() (silence time.Duration, inFlight bool, err error) {
	err = withFD(s.raw, func(fd uintptr) error {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if err == nil {
			silence = time.Duration(min(info.Last_ack_recv, info.Last_data_recv)) * time.Millisecond
			inFlight = info.Unacked > 0 || info.Notsent_bytes > 0
		}
		return err
	})
	return silence, inFlight, err
}

// oddSegment returns the size of TCP's segments, unless it is a multiple of four
// and will stay one, or is unknown.
func (s tcpState) oddSegment() (size int) {
	_ = withFD(s.raw, func(fd uintptr) error {
		// At first half the peer's window may bound it, and later only the MTU.
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if err == nil && (info.Snd_mss|info.Pmtu)%4 != 0 {
			size = int(info.Snd_mss)
		}
		return err
	})
	return size
}

func (s tcpState) unacknowledged() (n int, err error) {
	err = withFD(s.raw, func(fd uintptr) error {
		count, err := unix.IoctlGetUint32(int(fd), unix.SIOCOUTQ)
		n = int(count)
		return err
	})
	return n, err
}

// saveSYNs keeps for classOfSYN the headers of what a listener accepts. Where
// it fails, the peer's class stays unknown.
func saveSYNs(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_SAVE_SYN, 1) }

// classOfSYN returns the class with the DSCP of the peer's SYN.
func classOfSYN(fd uintptr) qos.Class {
	var header [512]byte
	size := uint32(len(header))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.IPPROTO_TCP, unix.TCP_SAVED_SYN,
		uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 || size < 2 {
		return qos.DefaultClass
	}
	trafficClass := header[1]
	if header[0]>>4 == 6 {
		trafficClass = header[0]<<4 | header[1]>>4
	}
	for _, class := range [...]qos.Class{qos.LowLatency, qos.Bulk, qos.Background} {
		if class.DSCP() == trafficClass>>2 {
			return class
		}
	}
	class, _ := qos.NewClass(int(trafficClass>>2), 0) // six bits are in range
	return class
}

// connectWithLabel binds fd and starts to connect it with path's flow label,
// for which package net has no field. Its own connect then waits for this one.
func connectWithLabel(fd uintptr, path provider.Path) error {
	const flowLabelManager, flowInfoSend = 32, 33 // IPV6_FLOWLABEL_MGR, IPV6_FLOWINFO_SEND
	const shareWithAny, create = 255, 1
	if path.Local.IsValid() {
		if err := unix.Bind(int(fd), &unix.SockaddrInet6{Addr: path.Local.As16(), ZoneId: zoneIndex(path.Local)}); err != nil {
			return os.NewSyscallError("bind", err)
		}
	}
	remote := unix.RawSockaddrInet6{Family: unix.AF_INET6, Addr: path.Remote.Addr().As16(), Scope_id: zoneIndex(path.Remote.Addr())}
	label := binary.BigEndian.AppendUint32(nil, path.FlowLabel&(1<<20-1))
	remote.Flowinfo = binary.NativeEndian.Uint32(label)
	remote.Port = binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, path.Remote.Port()))

	// A struct in6_flowlabel_req. Linux wants the label leased only once some
	// program holds one exclusively, and then connect reports the lack.
	lease := make([]byte, 32)
	copy(lease, remote.Addr[:])
	copy(lease[16:], label)
	lease[21] = shareWithAny
	binary.NativeEndian.PutUint16(lease[22:], create)
	_ = unix.SetsockoptString(int(fd), unix.IPPROTO_IPV6, flowLabelManager, string(lease))

	if err := unix.SetsockoptInt(int(fd), unix.IPPROTO_IPV6, flowInfoSend, 1); err != nil {
		return os.NewSyscallError("setsockopt", err)
	}
	_, _, errno := unix.Syscall(unix.SYS_CONNECT, fd, uintptr(unsafe.Pointer(&remote)), unix.SizeofSockaddrInet6)
	if errno != 0 && errno != unix.EINPROGRESS {
		return fmt.Errorf("connect with flow label %#x: %w", path.FlowLabel, errno)
	}
	return nil
}

// zoneIndex returns the interface that addr's zone names, or zero.
func zoneIndex(addr netip.Addr) uint32 {
	if addr.Zone() == "" {
		return 0
	}
	if ifi, err := net.InterfaceByName(addr.Zone()); err == nil {
		return uint32(ifi.Index)
	}
	index, _ := strconv.ParseUint(addr.Zone(), 10, 32)
	return uint32(index)
}
