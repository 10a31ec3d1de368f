//go:build lab

// Package iwpmd runs rdma-core's iWARP port mapper in a guest of the lab.
package iwpmd

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// A Daemon is a running iwpmd.
type Daemon struct {
	pid uint32 // which is also its netlink address
}

// Start runs iwpmd in guest until the test ends. From then on, the guest's kernel asks a
// peer's mapper before siw connects to it.
func Start(tb testing.TB, guest lab.Machine) Daemon {
	tb.Helper()
	cache := cmp.Or(os.Getenv("RDMALAB_CACHE"), "/var/cache/rdmalab")
	// It has greeted the kernel by the time that it has three threads and is asleep.
	p := guest.Start(tb, `%s/rdma-core/usr/sbin/iwpmd --systemd & `+
		`until [[ $(<"/proc/$!/status") == *sleeping*Threads:?3* ]]; do kill -0 $! || exit; sleep 0.05; done; `+
		`echo "started $!"; wait`, lab.Quote(cache))
	pid, err := strconv.ParseUint(p.WaitFor(`started (\d+)`)[1], 10, 32)
	require.NoError(tb, err)
	return Daemon{uint32(pid)}
}

// Map makes iwpmd answer that the listener on addr has the mapped port. It stands in for
// an adapter's driver, since siw's ports are never mapped, and sends the message by which
// the kernel restores a mapping after iwpmd has restarted. It has to run in the guest.
func (d Daemon) Map(tb testing.TB, addr netip.AddrPort, mapped uint16) {
	tb.Helper()
	// These numbers are from rdma/rdma_netlink.h.
	const (
		mapInfo                          = 2<<10 + 6 // RDMA_NL_IWCM, RDMA_NL_IWPM_MAPINFO
		localAttr, mappedAttr, flagsAttr = 1, 2, 3
		noPortMap                        = 1 // iwpmd is not to bind the mapped port itself
	)
	request := nl.NewNetlinkRequest(mapInfo, 0)
	request.AddData(nl.NewRtAttr(localAttr, sockaddr(addr.Addr(), addr.Port())))
	request.AddData(nl.NewRtAttr(mappedAttr, sockaddr(addr.Addr(), mapped)))
	request.AddData(nl.NewRtAttr(flagsAttr, nl.Uint32Attr(noPortMap)))
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_RDMA)
	require.NoError(tb, err)
	defer unix.Close(fd)
	daemon := &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Pid: d.pid}
	require.NoError(tb, unix.Sendto(fd, request.Serialize(), 0, daemon))
}

// sockaddr returns a struct sockaddr_storage.
func sockaddr(addr netip.Addr, port uint16) []byte {
	family, addrAt := uint16(unix.AF_INET), 4
	if addr.Is6() {
		family, addrAt = unix.AF_INET6, 8
	}
	b := make([]byte, 128)
	binary.NativeEndian.PutUint16(b, family)
	binary.BigEndian.PutUint16(b[2:], port)
	copy(b[addrAt:], addr.AsSlice())
	return b
}
