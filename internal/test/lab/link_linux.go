package lab

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/base/timerfd"
)

// A Shape describes a link. Each direction has a rate, a queue and losses of its own.
type Shape struct {
	RoundTrip time.Duration
	// BitsPerSecond is the rate, or zero for as fast as the machine can go.
	BitsPerSecond int64
	// Queue is the longest that a packet waits for the rate. One that would wait
	// longer is dropped. Zero means 50 ms, or the time of 16 packets if that is longer.
	Queue time.Duration
	// LossPercent is how many packets are dropped at random.
	LossPercent float64
}

// A Link is a simulated network between two addresses of an isolated test. A relay
// in the test's process delays, queues and drops the packets between them. The
// senders' kernel sees none of that, as with a router that is a hop away.
type Link struct {
	// Near and Far are the two ends. Both are local addresses.
	Near, Far netip.Addr

	tb      testing.TB
	tuns    [2]*os.File // those of Near and of Far
	dropped atomic.Int64

	mu      sync.Mutex
	shape   Shape
	filters []*func(Packet) bool
}

// A Packet is what a filter sees of one IP packet.
type Packet struct {
	// From and To have the port 0 unless the protocol is TCP or UDP.
	From, To netip.AddrPort
	// Protocol is a number such as syscall.IPPROTO_TCP.
	Protocol int
	// Payload is what follows the TCP or UDP header. It is valid during the call.
	Payload []byte
}

const (
	linkMTU = 1500
	// Each packet that a tun device passes begins with a virtio header, which says
	// how to segment it and where its checksum goes.
	virtioHeaderLen = 10
	maxPacketLen    = virtioHeaderLen + 1<<16
	// maxPacketsInFlight bounds one direction of a link.
	maxPacketsInFlight = 1 << 16
)

// The kernel delivers to a local address by its first routing rule. A rule ahead of
// that one sends what this host originates through the tun devices.
const (
	rulesScript = `ip rule add pref 20 lookup local; ip rule delete pref 0; ip rule add pref 10 iif lo lookup 10
echo 0 >/proc/sys/net/ipv4/conf/all/rp_filter`
	endScript = `echo 1 >/proc/sys/net/ipv4/conf/%[1]s/accept_local; echo 0 >/proc/sys/net/ipv4/conf/%[1]s/rp_filter
echo 1 >/proc/sys/net/ipv6/conf/%[1]s/disable_ipv6
ip link set %[1]s mtu %[4]d txqueuelen 32000 up; ip addr add %[2]v/32 dev %[1]s
ip route add %[3]v dev %[1]s src %[2]v table 10`
)

var linkCount atomic.Int32

// NewLink makes a link with an MTU of 1500 and new IPv4 addresses, until the test
// ends. The test must have called [Isolate].
func NewLink(tb testing.TB, shape Shape) *Link {
	tb.Helper()
	require.True(tb, isolated(), "a link changes the routing rules, so the test must call Isolate first")
	n := byte(linkCount.Add(1))
	if n == 1 {
		Host.Run(tb, "set -e; "+rulesScript)
	}
	l := &Link{tb: tb, Near: netip.AddrFrom4([4]byte{198, 19, n, 1}), Far: netip.AddrFrom4([4]byte{198, 19, n, 2})}
	var relays sync.WaitGroup
	tb.Cleanup(relays.Wait)
	addrs := [2]netip.Addr{l.Near, l.Far}
	for i, end := range []string{"near", "far"} {
		name := fmt.Sprint(end, n)
		l.tuns[i] = openTun(tb, name)
		Host.Run(tb, "set -e; "+endScript, name, addrs[i], addrs[1-i], linkMTU)
	}
	l.Set(shape)
	for i, from := range l.tuns {
		inFlight := make(chan delayedPacket, maxPacketsInFlight)
		timer := timerfd.New()
		require.NotNil(tb, timer)
		relays.Go(func() { l.admit(from, inFlight) })
		relays.Go(func() { deliver(l.tuns[1-i], inFlight, timer) })
	}
	return l
}

func openTun(tb testing.TB, name string) *os.File {
	tb.Helper()
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	require.NoError(tb, err)
	request, err := unix.NewIfreq(name)
	require.NoError(tb, err)
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	require.NoError(tb, unix.IoctlIfreq(fd, unix.TUNSETIFF, request))
	tun := os.NewFile(uintptr(fd), name)
	tb.Cleanup(func() { _ = tun.Close() })
	return tun
}

// Set changes the link's shape. Packets that are on their way keep their times.
func (l *Link) Set(shape Shape) {
	l.tb.Helper()
	if shape.Queue == 0 {
		shape.Queue = max(50*time.Millisecond, shape.timeToSend(16*linkMTU))
	}
	// Batches of packets spare the relay most of its work. A queue and random loss
	// must act on single packets.
	offloads := unix.TUN_F_CSUM
	if shape.BitsPerSecond == 0 && shape.LossPercent == 0 {
		offloads |= unix.TUN_F_TSO4 | unix.TUN_F_USO4 | unix.TUN_F_USO6
	}
	for _, tun := range l.tuns {
		raw, err := tun.SyscallConn()
		require.NoError(l.tb, err)
		require.NoError(l.tb, raw.Control(func(fd uintptr) { err = unix.IoctlSetInt(int(fd), unix.TUNSETOFFLOAD, offloads) }))
		require.NoError(l.tb, err, "a link needs Linux 6.2 or later")
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.shape = shape
}

func (s Shape) timeToSend(bytes int) time.Duration {
	if s.BitsPerSecond == 0 {
		return 0
	}
	return time.Duration(bytes) * 8 * time.Second / time.Duration(s.BitsPerSecond)
}

// Drop silently discards the packets that match, until restore is called. Calls of
// match do not overlap. On a link with no rate and no loss, it may see a batch of
// one sender's packets as one.
func (l *Link) Drop(match func(Packet) bool) (restore func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.filters = append(l.filters, &match)
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.filters = slices.DeleteFunc(l.filters, func(f *func(Packet) bool) bool { return f == &match })
	}
}

// Cut silently discards all packets, until restore is called.
func (l *Link) Cut() (restore func()) { return l.Drop(func(Packet) bool { return true }) }

// Overflows returns how many packets have been dropped because a queue was full.
func (l *Link) Overflows() int64 { return l.dropped.Load() }

type delayedPacket struct {
	data *bufpool.Buffer
	due  time.Time
}

// admit reads packets, and passes on those that survive with their times of arrival.
func (l *Link) admit(from *os.File, inFlight chan<- delayedPacket) {
	defer close(inFlight)
	buf := make([]byte, maxPacketLen)
	var busyUntil time.Time
	for {
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		shape, lost := l.filter(buf[virtioHeaderLen:n])
		if lost {
			continue
		}
		now := time.Now()
		wait := max(busyUntil.Sub(now), 0)
		if wait > shape.Queue || len(inFlight) == cap(inFlight) {
			l.dropped.Add(1)
			continue
		}
		busyUntil = now.Add(wait + shape.timeToSend(n-virtioHeaderLen))
		data := bufpool.Get(n)
		copy(data.Bytes, buf)
		inFlight <- delayedPacket{data, busyUntil.Add(shape.RoundTrip / 2)}
	}
}

// filter returns the link's shape, and whether the packet is lost.
func (l *Link) filter(ip []byte) (shape Shape, lost bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, match := range l.filters {
		if (*match)(parsePacket(ip)) {
			return l.shape, true
		}
	}
	return l.shape, rand.Float64()*100 < l.shape.LossPercent
}

// parsePacket reads an IPv4 packet that the local kernel has made.
func parsePacket(ip []byte) Packet {
	p := Packet{Protocol: int(ip[9]), Payload: ip[ip[0]&0xf*4:]}
	var fromPort, toPort uint16
	firstFragment := binary.BigEndian.Uint16(ip[6:])&0x1fff == 0
	if firstFragment && (p.Protocol == unix.IPPROTO_TCP || p.Protocol == unix.IPPROTO_UDP) {
		fromPort, toPort = binary.BigEndian.Uint16(p.Payload), binary.BigEndian.Uint16(p.Payload[2:])
		headerLen := 8
		if p.Protocol == unix.IPPROTO_TCP {
			headerLen = int(p.Payload[12]>>4) * 4
		}
		p.Payload = p.Payload[headerLen:]
	}
	p.From = netip.AddrPortFrom(netip.AddrFrom4([4]byte(ip[12:])), fromPort)
	p.To = netip.AddrPortFrom(netip.AddrFrom4([4]byte(ip[16:])), toPort)
	return p
}

// deliver writes each packet when it is due. Go's own timers are too coarse for
// delays below a millisecond.
func deliver(to *os.File, inFlight <-chan delayedPacket, timer *timerfd.Timer) {
	defer timer.Stop()
	for p := range inFlight {
		if wait := time.Until(p.due); wait > 0 && timer.Reset(wait) {
			timer.Wait()
		}
		if _, err := to.Write(p.data.Bytes); err != nil {
			return // the test has ended
		}
		p.data.Release()
	}
}
