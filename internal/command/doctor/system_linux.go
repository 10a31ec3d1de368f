package doctor

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/internal/wire/iwpm"
)

// descriptorLimit returns how many files the process may have open, or zero if that is unknown.
func descriptorLimit() uint64 {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // a failure leaves it zero
	return limit.Cur
}

// largestSocketBuffer returns the largest receive buffer that a UDP socket gets.
func largestSocketBuffer() (int, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("cannot open a UDP socket: %w; let this process open sockets", err)
	}
	defer unix.Close(fd)
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, udplink.DefaultBuffer); err != nil {
		return 0, err
	}
	buffer, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	return buffer / 2, err // Linux reports twice what it granted
}

// udpPortUsers returns the addresses on which RoCE's port and the port mapper's are bound.
// It reads /proc, because binding a port to test it would briefly lock others out.
func udpPortUsers() (roce, mapper []netip.Addr, err error) {
	ipv4, err := os.ReadFile("/proc/net/udp")
	if err != nil {
		return nil, nil, err
	}
	ipv6, err := os.ReadFile("/proc/net/udp6")
	if err != nil && !errors.Is(err, fs.ErrNotExist) { // the host may have no IPv6
		return nil, nil, err
	}
	table := string(ipv4) + string(ipv6)
	return boundTo(table, ib.UDPPort), boundTo(table, iwpm.Port), nil
}

// boundTo returns the local addresses that have port in one of the kernel's
// tables of sockets, which print an address as 32-bit words.
func boundTo(table string, port uint16) (addrs []netip.Addr) {
	for line := range strings.Lines(table) {
		fields := strings.Fields(line)
		if len(fields) < 2 {
			continue
		}
		words, ok := strings.CutSuffix(fields[1], fmt.Sprintf(":%04X", port))
		b, err := hex.DecodeString(words)
		if !ok || err != nil {
			continue
		}
		for i := 0; i+4 <= len(b); i += 4 {
			binary.NativeEndian.PutUint32(b[i:], binary.BigEndian.Uint32(b[i:]))
		}
		if addr, ok := netip.AddrFromSlice(b); ok {
			addrs = append(addrs, addr.Unmap())
		}
	}
	return addrs
}
