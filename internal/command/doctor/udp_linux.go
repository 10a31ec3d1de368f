package doctor

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/netip"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// lookAtUDP returns the largest receive buffer that a socket gets, and the addresses on
// which RoCE's port is bound. It reads /proc, because binding the port to test it would
// briefly lock others out.
func lookAtUDP() (buffer int, users []netip.Addr, err error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, nil, fmt.Errorf("cannot open a UDP socket: %w; let this process open sockets", err)
	}
	defer unix.Close(fd)
	err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, udplink.DefaultBuffer)
	if err == nil {
		buffer, err = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	}
	for _, name := range []string{"/proc/net/udp", "/proc/net/udp6"} {
		table, _ := os.ReadFile(name) // the host may have no IPv6
		users = append(users, boundTo(string(table), ib.UDPPort)...)
	}
	return buffer / 2, users, err // Linux reports twice what it granted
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
