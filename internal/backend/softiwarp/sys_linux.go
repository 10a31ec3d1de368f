package softiwarp

import (
	"cmp"
	"fmt"
	"math"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/provider"
)

const (
	canSetFlowLabel = true
	// finLen is what this end's FIN adds to the count of unacknowledged bytes.
	finLen = 1
	// endOfRecord is the flag that keeps later writes out of a write's last segment.
	endOfRecord = unix.MSG_EOR
)

func setCongestionControl(fd uintptr, name string) error {
	if err := unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, name); err != nil {
		return fmt.Errorf("set CongestionControl %.32q, which net.ipv4.tcp_allowed_congestion_control should list: %w",
			name, err)
	}
	return nil
}

// deferPortChoice lets connect pick the source port, because bind would need one
// that no other destination uses. If it fails, dialing still works at a lower rate.
func deferPortChoice(fd uintptr) {
	_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1)
}

// evenSegments makes a socket that has yet to connect along path use a segment size that
// is a multiple of four, which layout.go needs. If it fails, some peers are served slower.
func evenSegments(fd uintptr, path provider.Path) {
	remote := path.Remote.Addr()
	if path.Interface == "" || remote.IsLoopback() || remote == path.Local {
		return
	}
	mtu, err := netinfo.LinkMTU(path.Interface)
	if err != nil || mtu%4 == 0 {
		return
	}
	headers := 20 + 20 // of IPv4 and TCP
	if remote.Is6() {
		headers += 20
	}
	_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, mtu&^3-headers)
}

// limitRetransmission makes TCP fail the connection once data has gone
// unacknowledged for limit.
func limitRetransmission(fd uintptr, limit time.Duration) error {
	// Retransmitting without backoff while little is in flight finds the end of a
	// short outage sooner. Not every system that runs Linux programs has the option.
	_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_THIN_LINEAR_TIMEOUTS, 1)
	return setUserTimeout(fd, limit)
}

func setUserTimeout(fd uintptr, limit time.Duration) error {
	millis := int(min(limit.Milliseconds(), math.MaxInt32))
	return unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, millis)
}

func (s tcpState) setLimit(limit time.Duration) {
	_ = withFD(s.raw, func(fd uintptr) error { return setUserTimeout(fd, limit) })
}

// limitBackoff needs Linux 6.15.
func (s tcpState) limitBackoff(limit time.Duration) {
	const shortest, longest = time.Second, 2 * time.Minute // what Linux accepts
	millis := int(min(max(limit, shortest), longest).Milliseconds())
	_ = withFD(s.raw, func(fd uintptr) error {
		return unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_RTO_MAX_MS, millis)
	})
}

// clock returns the timestamp that TCP would send now.
func (s tcpState) clock() (c tcpClock) {
	_ = withFD(s.raw, func(fd uintptr) error {
		value, err := unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_TIMESTAMP)
		c = tcpClock{value: uint32(value), known: err == nil}
		return err
	})
	return c
}

// A tcpQuery holds the answer to one question about a socket. Timers ask while data
// flows, so queries are pooled and their closures are made once.
type tcpQuery struct {
	info    unix.TCPInfo
	unacked uint32
	err     error

	readInfo, readUnacked func(fd uintptr)
}

var tcpQueries = sync.Pool{New: func() any {
	q := new(tcpQuery)
	q.readInfo = func(fd uintptr) { _, q.err = readTCPInfo(fd, &q.info) }
	q.readUnacked = func(fd uintptr) { q.unacked, q.err = unix.IoctlGetUint32(int(fd), unix.SIOCOUTQ) }
	return q
}}

// readTCPInfo fills info, and returns how many of its bytes the kernel knows. The rest are zero.
func readTCPInfo(fd uintptr, info *unix.TCPInfo) (uintptr, error) {
	*info = unix.TCPInfo{}
	size := uint32(unsafe.Sizeof(*info))
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, fd, unix.IPPROTO_TCP, unix.TCP_INFO,
		uintptr(unsafe.Pointer(info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return 0, errno
	}
	return uintptr(size), nil
}

func (s tcpState) tcpInfo() (tcpInfo, error) {
	const stateOpen = 0 // TCP_CA_Open: nothing is lost, or suspected to be
	q := tcpQueries.Get().(*tcpQuery)
	defer tcpQueries.Put(q)
	controlErr := s.raw.Control(q.readInfo)
	if err := cmp.Or(controlErr, q.err); err != nil {
		return tcpInfo{}, err
	}
	info := &q.info
	result := tcpInfo{
		silence:     time.Duration(min(info.Last_ack_recv, info.Last_data_recv)) * time.Millisecond,
		sinceData:   time.Duration(info.Last_data_recv) * time.Millisecond,
		sinceSent:   time.Duration(info.Last_data_sent) * time.Millisecond,
		resending:   info.Unacked > 0 && info.Ca_state != stateOpen,
		pacing:      info.Unacked == 0 && info.Notsent_bytes > 0 && info.Snd_wnd >= info.Snd_mss,
		backingOff:  info.Retransmits > 0 || info.Backoff > 0,
		bytesAcked:  info.Bytes_acked,
		segmentsIn:  info.Segs_in,
		outOfOrder:  info.Rcv_ooopack,
		segmentsOut: info.Segs_out,
		resent:      info.Total_retrans,
		inFlight:    info.Unacked > 0 || info.Notsent_bytes > 0,
		roundTrip:   time.Duration(info.Rtt) * time.Microsecond,
	}
	// The minimum starts at the largest value.
	result.minRoundTrip = time.Duration(min(info.Min_rtt, info.Rtt)) * time.Microsecond
	return result, nil
}

// segmentingOf returns how TCP will cut the next write to fd. It allocates nothing.
func segmentingOf(fd uintptr) segmenting {
	var info unix.TCPInfo
	size, err := readTCPInfo(fd, &info)
	if err != nil {
		return segmenting{}
	}
	// This may be too much, since not every segment in flight is full.
	queued := int(info.Unacked)*int(info.Snd_mss) + int(info.Notsent_bytes)
	// The size is at most half of the peer's largest window. If that limits it, it may
	// grow to what the MTU allows.
	mayGrow := info.Snd_mss >= info.Snd_wnd/2
	return segmenting{
		size:        int(info.Snd_mss),
		uneven:      info.Snd_mss%4 != 0 || (mayGrow && info.Pmtu%4 != 0),
		window:      int(info.Snd_wnd) - queued,
		windowKnown: size > unsafe.Offsetof(info.Snd_wnd) && info.Segs_in > 0, // since Linux 5.4
	}
}

func (s tcpState) unacked() (int, error) {
	q := tcpQueries.Get().(*tcpQuery)
	defer tcpQueries.Put(q)
	if err := s.raw.Control(q.readUnacked); err != nil {
		return 0, err
	}
	return int(q.unacked), q.err
}

// saveSYNs makes a listening socket keep the headers of each SYN for readSYN.
// If it fails, the peer's class and clock stay unknown.
func saveSYNs(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_SAVE_SYN, 1) }

// readSYN returns what the peer's SYN says. Linux gives its headers only once.
func readSYN(fd uintptr) savedSYN {
	var headers [512]byte
	size := uint32(len(headers))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.IPPROTO_TCP, unix.TCP_SAVED_SYN,
		uintptr(unsafe.Pointer(&headers)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return savedSYN{}
	}
	return parseSYN(headers[:size])
}

// setWakeThreshold sets how many bytes must have arrived before the socket wakes its poller.
// A read that does not block still returns fewer. It fails only on a closed socket, or on a
// system that has no such threshold.
func (s tcpState) setWakeThreshold(n int) {
	_ = s.raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVLOWAT, n) })
}
