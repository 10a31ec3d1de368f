package udplink

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// errUnsupported is nil on Linux.
var errUnsupported error

// A port implements softib.Port for one local address. Its main socket is bound to UDP
// port 4791, and receives everything.
//
// Only management packets are sent from the main socket, so that ICMP errors about them
// come back to it. Data is sent from other sockets, whose source ports choose its route.
type port struct {
	addr       netip.Addr
	scopeID    uint32 // the interface index of a link-local address, or 0
	bufferSize int
	useGRO     bool
	groupSize  int // how many sockets Enlarge makes of the main one
	info       softib.PortInfo
	adapter    Adapter // one that may take the address's packets, if there is any

	failures    cache.Cache[netip.Addr, failure]  // by peer
	closedPeers cache.Cache[netip.Addr, struct{}] // those whose own host has said "port unreachable"
	hasReceived atomic.Bool
	reportsECN  atomic.Bool // it changes only under mu

	main  socket
	watch watch
	// mayHaveErrors means that the main socket's error queue may not be empty.
	mayHaveErrors atomic.Bool
	closed        atomic.Bool
	enlargeAsked  atomic.Bool
	group         atomic.Pointer[group] // nil until the port has been enlarged
	receiver

	mu sync.Mutex // guards the fields below
	// sendSockets is keyed by the source port that was asked for. Key 0 holds the default
	// socket, whose port the kernel chose.
	sendSockets map[uint16]socket
	sender
}

func (n Network) open(addr netip.Addr) (softib.Port, error) {
	if addr.IsMulticast() {
		return nil, verbs.NoAddress("%v is not an address of this host", addr)
	}
	// The interface only informs. Whether the address can be used is for bind to decide.
	name, lookupErr := netinfo.InterfaceOf(addr)
	mtu, err := interfaceMTU(name)
	if err != nil {
		return nil, err
	}
	p := &port{
		addr:        addr,
		bufferSize:  min(cmp.Or(max(n.Buffer, 0), DefaultBuffer), math.MaxInt32),
		sendSockets: make(map[uint16]socket),
	}
	if n.AdapterOf != nil {
		p.adapter = n.AdapterOf(name, addr)
	}
	if addr.Is6() && addr.IsLinkLocalUnicast() {
		if lookupErr != nil {
			return nil, lookupErr // Such an address cannot be bound without its interface.
		}
		p.scopeID, err = interfaceIndex(name)
		if err != nil {
			return nil, err
		}
	}
	p.main, err = p.bindMain()
	if errors.Is(err, unix.EADDRNOTAVAIL) && errors.Is(lookupErr, verbs.ErrNoDevice) {
		return nil, lookupErr
	}
	if err != nil {
		return nil, err
	}
	fd := p.main.fd
	p.watch, err = newWatch()
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	if err := p.configure(fd, !n.NoOffload); err != nil {
		_ = p.Close()
		return nil, err
	}
	p.info.MTU = mtu
	p.info.Direct = true
	p.info.HiddenMTU = !addr.IsLoopback()
	return p, nil
}

// interfaceMTU returns the largest path MTU of the named interface. If that is unknown,
// the MTU of each route has to serve.
func interfaceMTU(name string) (int, error) {
	if name == "" {
		return ib.MaxMTU, nil
	}
	linkMTU, err := netinfo.LinkMTU(name)
	switch {
	case err != nil:
		return ib.MaxMTU, nil //nolint:nilerr // a look-up that fails vetoes nothing
	case pathMTU(linkMTU) == 0:
		return 0, fmt.Errorf("%w: the MTU of %s, %d, is too small for RoCE", verbs.ErrNoDevice, name, linkMTU)
	}
	return pathMTU(linkMTU), nil
}

// prepareToReceive sets the options of a socket that receives. It reports whether the
// kernel coalesces packets for it.
func (p *port) prepareToReceive(fd int, offload bool) (useGRO bool, err error) {
	err = errors.Join(
		setOption(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, p.bufferSize),
		p.askForICMPErrors(fd),
	)
	if err == nil && p.addr.Is6() {
		err = setOption(fd, unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1) // RoCE has no UDP checksum.
	}
	if p.reportsECN.Load() {
		p.askForECN(fd)
	}
	if offload {
		groErr := setOption(fd, unix.IPPROTO_UDP, unix.UDP_GRO, 1)
		useGRO = groErr == nil
	}
	return useGRO, err
}

// configure prepares the main socket fd for receiving, finds out which offloads work,
// and opens the default socket for sending.
func (p *port) configure(fd int, offload bool) error {
	useGRO, err := p.prepareToReceive(fd, offload)
	if err != nil {
		return err
	}
	if err := p.watch.set(unix.EPOLL_CTL_ADD, fd, 0, unix.EPOLLIN); err != nil {
		return err
	}
	granted, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	if err != nil {
		return os.NewSyscallError("getsockopt", err)
	}
	_, err = unix.GetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_SEGMENT)
	p.useGSO = offload && err == nil
	if p.useGSO {
		p.info.Batch = maxDatagram
	}
	p.useGRO = useGRO
	p.groupSize = min(2*DefaultBuffer/granted, maxGroupSockets) // Linux grants twice what it is asked for.
	p.initReceiver(useGRO)

	// Only part of the buffer holds payload. The kernel charges a packet that is not
	// coalesced about twice its size, and frees the space of packets that have been
	// read only a quarter of the buffer at a time.
	p.info.Capacity = granted / 8 * 3
	if useGRO {
		p.info.Capacity = granted / 8 * 5
	}
	// Linux never coalesces packets that have no UDP checksum, and RoCE devices set none.
	// Each KiB of them is charged about 2.25 KiB, of the three quarters that are sure to be free.
	p.info.UncoalescedCapacity = granted / 3

	s, err := p.bind(0)
	if err != nil {
		return err
	}
	p.sendSockets[0] = s
	return nil
}

func (p *port) Info() softib.PortInfo { return p.info }
func (p *port) Acquire() error        { return nil }
func (p *port) Release()              {}

func (p *port) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Swap(true) {
		return nil
	}
	for _, s := range p.sendSockets {
		_ = unix.Close(s.fd)
	}
	err := p.watch.file.Close() // This waits for the calls that are receiving.
	if g := p.group.Load(); g != nil {
		g.close()
	}
	_ = unix.Close(p.main.fd)
	return err
}
