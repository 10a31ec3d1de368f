package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/listen"
	"github.com/rdmaconn/rdmaconn/internal/protocol/datagram"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A PacketConfig holds the settings that only a [PacketConn] has. The zero value
// sends datagrams and makes no connections.
type PacketConfig struct {
	// MaxPeers bounds the table of peers. Beyond it, the least recently used is
	// evicted. It is at most 1048576; zero means 16384.
	MaxPeers int
	// OnEvent, if not nil, receives the events of peers in order, one at a time,
	// on a goroutine of its own. It may call the PacketConn.
	OnEvent func(PeerEvent)

	// Connect turns on connected mode, and says what to do in a shortage of
	// queue pairs or lockable memory.
	Connect ConnectPolicy
	// MaxConnections bounds connected mode's use of queue pairs. Reaching it
	// counts as a shortage. It is at most 65536; zero means 1024.
	MaxConnections int
	// MaxBackoff is the longest wait between attempts to recover from a shortage.
	// The first wait is about a second. It is from 10 ms to 24 h; zero means 4 minutes.
	MaxBackoff time.Duration
	// HoldDown is the least time between two recoveries of one peer. It is at most
	// MaxBackoff; zero means three quarters of that.
	HoldDown time.Duration
}

// A ConnectPolicy says whether a [PacketConn] uses a reliable connection to each
// peer that offers one, and what it does when either end is short of queue pairs
// or lockable memory. It governs what this end sends. Peers that offer no
// connection get datagrams under every policy.
type ConnectPolicy uint8

// The policies.
const (
	// NeverConnect neither makes nor accepts connections.
	NeverConnect ConnectPolicy = iota
	// ConnectOrFail fails writes with [ErrNoQueuePairs] or [ErrNoMemory] for as
	// long as the shortage lasts.
	ConnectOrFail
	// FallBackAndStay sends the peer datagrams until it is forgotten.
	FallBackAndStay
	// FallBackAndRecover sends the peer datagrams, and tries to connect again
	// with backoff.
	FallBackAndRecover
)

const (
	defaultMaxPeers       = 1 << 14
	maxMaxPeers           = 1 << 20
	defaultMaxConnections = 1 << 10
	maxMaxConnections     = 1 << 16
	defaultMaxBackoff     = 4 * time.Minute
)

// tableConfig fills in the defaults, and reports the settings that are out of range.
func (pc *PacketConfig) tableConfig(network string, o verbs.Options, maxWindow int) (datagram.Config, error) {
	cfg := datagram.Config{
		Options:        o,
		Network:        network,
		MaxWindow:      maxWindow,
		Policy:         datagram.Policy(pc.Connect),
		MaxPeers:       cmp.Or(pc.MaxPeers, defaultMaxPeers),
		MaxConnections: cmp.Or(pc.MaxConnections, defaultMaxConnections),
		MaxBackoff:     cmp.Or(pc.MaxBackoff, defaultMaxBackoff),
	}
	cfg.HoldDown = cmp.Or(pc.HoldDown, cfg.MaxBackoff/4*3)
	if onEvent := pc.OnEvent; onEvent != nil {
		cfg.Notify = func(e datagram.Event) {
			onEvent(PeerEvent{Kind: PeerEventKind(e.Kind), Peer: peerInfo(e.State), Cause: e.Cause})
		}
	}
	return cfg, errors.Join(
		verbs.CheckRange("Packet.MaxPeers", pc.MaxPeers, 1, maxMaxPeers),
		verbs.CheckRange("Packet.Connect", int(pc.Connect), 0, int(FallBackAndRecover)),
		verbs.CheckRange("Packet.MaxConnections", pc.MaxConnections, 1, maxMaxConnections),
		verbs.CheckRange("Packet.MaxBackoff", pc.MaxBackoff, verbs.MinFailureTimeout, verbs.MaxFailureTimeout),
		verbs.CheckRange("Packet.HoldDown", pc.HoldDown, 0, cfg.MaxBackoff),
	)
}

// ListenPacket binds address for datagrams on the named network: "ib", "roce", or
// "rdma" for both, with a 4 or a 6 at the end for one version of IP. "iwarp" and "shm"
// have no datagrams, and give an error that matches [errors.ErrUnsupported].
//
// Ports are separate from those of [Listen], as UDP's are from TCP's. Under "rdma", a
// host with no adapter needs [ListenConfig.SoftwareRoCE]. The result is a [*PacketConn].
func ListenPacket(network, address string) (net.PacketConn, error) {
	var lc ListenConfig
	return lc.ListenPacket(context.Background(), network, address)
}

// ListenPacket is [ListenPacket] with lc's settings, of which Backlog and
// Advertise have no effect. ctx bounds only the call. It follows devices and
// addresses as [ListenConfig.Listen] does.
func (lc *ListenConfig) ListenPacket(ctx context.Context, network, address string) (net.PacketConn, error) {
	tableConfig, err := lc.Packet.tableConfig(network, lc.options(), lc.MaxWindow)
	err = cmp.Or(err, checkSettings(lc.options(), lc.MaxWindow), checkDatagrams(network))
	if err != nil {
		return nil, opError("listen", network, nil, nil, err)
	}
	cfg, err := lc.resolve(ctx, network, address)
	if err != nil {
		return nil, lc.listenPacketError(network, netip.AddrPort{}, err)
	}
	table := datagram.New(tableConfig)
	binder, err := listen.Datagrams(cfg, table)
	if err != nil {
		_ = table.Close(func() {}) // this can fail only if there are connections
		return nil, lc.listenPacketError(network, cfg.Addr, err)
	}
	c := &PacketConn{
		table:    table,
		network:  network,
		local:    udpAddr(binder.Addr()),
		bindings: func() []Attempt { return publicAttempts(binder.Bindings()) },
		unbind:   binder.Close,
	}
	c.start()
	return c, nil
}

// start adds c to the process's sockets, and has it closed if it is dropped.
func (c *PacketConn) start() {
	c.record = &record{
		source: packetSource{c.table, c.bindings},
		local:  c.local,
		remote: c.remote,
		dialed: c.remote != nil,
	}
	process.add(c.record)
	c.closeWhenDropped()
}

// listenPacketError wraps err, and suggests software RoCE if that would have helped.
func (lc *ListenConfig) listenPacketError(network string, addr netip.AddrPort, err error) error {
	err = publicError(err)
	omitsExclusive := dial.Filter{Network: network}.Interconnect() == dial.AnyNetwork && !lc.asksForExclusive()
	if errors.Is(err, ErrNoDevice) && omitsExclusive && lc.Backend != provider.Adapter {
		err = fmt.Errorf("%w; for software RoCE, use the network roce or set SoftwareRoCE", err)
	}
	return opError("listen", network, nil, udpAddr(addr), err)
}

// checkDatagrams refuses "iwarp" and "shm" by name, so that the error is the same
// whichever providers and devices there are.
func checkDatagrams(network string) error {
	if base, _ := dial.SplitNetwork(network); base == "iwarp" || base == "shm" {
		return fmt.Errorf("%w; use ib, roce or rdma", datagram.NoDatagrams(base))
	}
	return nil
}

// DialPacket returns a [PacketConn] that exchanges datagrams with address alone.
// Networks are as for [ListenPacket]. Unlike a UDP dial, it fails if nothing
// listens there.
func DialPacket(network, address string) (*PacketConn, error) {
	var d Dialer
	return d.DialPacket(context.Background(), network, address)
}

// DialPacket is [DialPacket] with d's settings. ctx bounds only the call. Paths
// must be nil, since routing chooses the path of a datagram.
func (d *Dialer) DialPacket(ctx context.Context, network, address string) (*PacketConn, error) {
	cfg, err := d.Packet.tableConfig(network, d.options(), d.MaxWindow)
	if d.Paths != nil {
		err = fmt.Errorf("%w: datagrams cannot follow Dialer.Paths; choose a port with Source", errors.ErrUnsupported)
	}
	err = cmp.Or(err, checkDatagrams(network), d.validate())
	if err != nil {
		return nil, opError("dial", network, nil, nil, err)
	}
	open := func(ctx context.Context, p verbs.Provider, path provider.Path, _ verbs.Options) (*PacketConn, error) {
		return dialPacket(ctx, cfg, p, path)
	}
	dialConfig := d.config(network, address)
	dialConfig.ForgetWinner = true // what works for datagrams says nothing about streams
	dialConfig.Datagrams = true
	ctx, cancel := d.withDeadline(ctx)
	defer cancel()
	c, outcome, err := dial.InTurn(ctx, dialConfig, open)
	if err != nil {
		return nil, opError("dial", network, nil, udpAddr(outcome.Remote), publicError(err))
	}
	return c, nil
}

// dialPacket binds a free port on p, and checks that the peer listens at the far
// end of path.
func dialPacket(ctx context.Context, cfg datagram.Config, p verbs.Provider, path provider.Path) (*PacketConn, error) {
	cfg.Only = path.Remote
	table := datagram.New(cfg)
	// A path to one of this host's own addresses may have no source address.
	s, err := table.Bind(p, netip.AddrPortFrom(cmp.Or(path.Local, path.Remote.Addr()), 0))
	if err != nil {
		_ = table.Close(func() {}) // this can fail only if there are connections
		return nil, err
	}
	served := make(chan struct{})
	go func() {
		defer close(served)
		_ = s.Serve() // the table ends with the same error
	}()
	c := &PacketConn{
		table:    table,
		network:  cfg.Network,
		local:    udpAddr(s.Addr()),
		remote:   udpAddr(path.Remote),
		bindings: func() []Attempt { return []Attempt{{Provider: p, Addr: s.Addr(), Err: table.Err()}} },
		unbind: func() {
			s.Close()
			<-served
		},
	}
	remote := datagram.At(path.Remote)
	if _, err := table.Resolve(ctx, &remote); err != nil {
		_ = table.Close(c.unbind) // nothing has been written
		return nil, verbs.AtStage(StageConnect, err)
	}
	c.start()
	return c, nil
}
