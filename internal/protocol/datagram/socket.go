package datagram

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Socket is a table's hold on one address of one provider.
type Socket struct {
	table    *Table
	provider verbs.Provider
	qp       verbs.DatagramQP
	listener verbs.Listener // for connected mode
	addr     netip.AddrPort
	iface    string
	own      advert // but for its lid
	// ready is set once the fields above are.
	ready atomic.Bool

	// ctx ends when the socket is of no more use, with the reason as its cause.
	ctx       context.Context
	fail      context.CancelCauseFunc
	stopWatch func()

	readers sync.WaitGroup
	crowded chan struct{}

	// Under the table's lock.
	closed bool
	// moves counts the changes that put every peer in doubt, and reroutes those
	// that traffic from a peer disproves.
	moves, reroutes uint32
	// nameless is the last such sender's address, kept to spare an allocation.
	nameless *Addr
}

// ErrNoDatagrams is the error of a provider that has none. It matches
// errors.ErrUnsupported, and verbs.ErrNoDevice so that other providers' come first.
var ErrNoDatagrams error = noDatagrams{}

type noDatagrams struct{}

func (noDatagrams) Error() string { return "iWARP has no datagrams" }

func (noDatagrams) Is(target error) bool {
	return target == errors.ErrUnsupported || target == verbs.ErrNoDevice
}

// Bind adds a socket, which the caller must Serve and Close.
func (t *Table) Bind(p verbs.Provider, addr netip.AddrPort) (*Socket, error) {
	dp, ok := p.(verbs.DatagramProvider)
	if !ok {
		return nil, ErrNoDatagrams
	}
	s := &Socket{table: t, provider: p, crowded: make(chan struct{}), stopWatch: func() {}}
	// The table repeats requests itself, so that it can back off.
	options := t.cfg.Options
	options.Timers.CM.ResponseTimeout = min(options.Timeout(), time.Hour)
	var err error
	s.qp, err = dp.ListenDatagram(addr, verbs.DatagramConfig{Options: options, Answer: s.answer})
	if errors.Is(err, errors.ErrUnsupported) && !errors.Is(err, verbs.ErrNoDevice) {
		return nil, ErrNoDatagrams
	}
	if err != nil {
		return nil, verbs.AtStage(verbs.StageBind, err)
	}
	s.addr = s.qp.Addr()
	s.iface = interfaceOf(p, s.addr.Addr())
	s.own = advert{port: s.addr.Port(), instance: 1 + rand.Uint32N(math.MaxUint32), qpn: s.qp.QPN(), mtu: uint16(s.qp.MTU())}
	if t.cfg.Policy != NeverConnect {
		if err := s.listen(); err != nil {
			s.qp.Close()
			return nil, verbs.AtStage(verbs.StageBind, err)
		}
		s.own.linkPort = s.listener.Addr().Port()
	}
	s.ctx, s.fail = context.WithCancelCause(t.ctx)
	// Without news of changes, probes still find them.
	if stop, err := p.Watch(s.changed); err == nil {
		s.stopWatch = stop
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sockets = append(t.sockets, s)
	s.ready.Store(true)
	return s, nil
}

// listen takes any port for connections but the socket's own number, which is
// left to a stream listener.
func (s *Socket) listen() (err error) {
	anyPort, cfg := netip.AddrPortFrom(s.addr.Addr(), 0), verbs.ListenConfig{Options: s.table.linkOptions()}
	if s.listener, err = s.provider.Listen(anyPort, cfg); err == nil && s.listener.Addr().Port() == s.addr.Port() {
		defer s.listener.Close()
		s.listener, err = s.provider.Listen(anyPort, cfg)
	}
	return err
}

// interfaceOf returns the name of the interface that has addr, or "".
func interfaceOf(p verbs.Provider, addr netip.Addr) string {
	devices, _ := p.Devices() // without the name, every interface's changes count
	for _, d := range devices {
		if slices.ContainsFunc(d.Addrs, func(a netip.Addr) bool { return a == addr || a.IsLoopback() && addr.IsLoopback() }) {
			return d.Interface
		}
	}
	return ""
}

// Addr returns the address and port that are bound.
func (s *Socket) Addr() netip.AddrPort { return s.addr }

func (s *Socket) advert() advert {
	a := s.own
	a.lid = s.qp.LID()
	return a
}

// name returns the address of the peer that has a port at ip.
func (s *Socket) name(ip netip.Addr, port uint16) netip.AddrPort {
	if ip.Is6() && ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(s.addr.Addr().Zone())
	}
	return netip.AddrPortFrom(ip.Unmap(), port)
}

// answer decides a SIDR request.
func (s *Socket) answer(from netip.AddrPort, data []byte) (reply []byte, accept bool) {
	if !s.ready.Load() {
		return nil, false
	}
	a, ours := parseAdvert(data)
	remote := s.name(from.Addr(), a.port)
	if !s.table.Admits(remote) {
		return nil, false
	}
	if ours {
		s.table.introduce(s, remote, a)
	}
	return s.advert().marshal(), true
}

// Admits reports whether the table speaks to remote.
func (t *Table) Admits(remote netip.AddrPort) bool {
	return !t.cfg.Only.IsValid() || remote == t.cfg.Only
}

// changed invalidates entries. Each finds that out when it is next written to.
func (s *Socket) changed(c verbs.Change) {
	if c.Interface != "" && s.iface != "" && c.Interface != s.iface {
		return
	}
	t := s.table
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case c.Kind == verbs.PathChanged:
		s.reroutes++
	case c.Kind == verbs.NeighbourChanged && c.Addr.IsValid():
		if h := t.hosts[c.Addr.WithZone("")]; h != nil {
			h.moves++
		}
	case c.Kind != verbs.AddressChanged || !c.Addr.IsValid() || c.Addr == s.addr.Addr():
		s.moves++
	}
}

// Serve receives until the socket is closed or fails, and returns why.
func (s *Socket) Serve() error {
	t := s.table
	var serving sync.WaitGroup
	if s.listener != nil {
		serving.Go(s.accept)
	}
	if t.claim(s, s.alone) {
		select {
		case <-s.ctx.Done():
		case <-s.crowded:
		}
		t.yield(s)
	}
	stop := context.AfterFunc(s.ctx, func() { _ = s.qp.SetReadDeadline(longAgo) })
	defer stop()
	s.pump()
	serving.Wait()
	err := context.Cause(s.ctx)
	if t.cfg.Only.IsValid() {
		t.end(err)
	}
	return err
}

// alone reports whether all that the table receives comes from the queue pair of
// s. Readers then wait in it themselves, which saves a hand-off.
func (s *Socket) alone() bool {
	s.table.mu.Lock()
	defer s.table.mu.Unlock()
	return s.listener == nil && len(s.table.sockets) == 1
}

// explain returns what err, from the queue pair, means to the table's caller,
// and ends the socket if it is final.
func (s *Socket) explain(err error) error {
	if errors.Is(err, net.ErrClosed) {
		if ended := s.table.Err(); ended != nil {
			return ended
		}
		err = fmt.Errorf("%w: %v is no longer served", verbs.ErrDeviceRemoved, s.addr.Addr())
	}
	if errors.Is(err, verbs.ErrDeviceRemoved) {
		s.fail(err)
	}
	return err
}

// Close frees the socket. Its peers are resolved again through another.
func (s *Socket) Close() error {
	t := s.table
	t.mu.Lock()
	s.closed = true
	t.sockets = slices.DeleteFunc(slices.Clone(t.sockets), func(other *Socket) bool { return other == s })
	t.evacuate(s)
	t.mu.Unlock()
	_ = s.explain(net.ErrClosed)
	s.stopWatch()
	if s.listener != nil {
		s.listener.Close()
	}
	return s.qp.Close()
}

// route returns the one of sockets that reaches remote: that of the system's
// choice of source address if there is one, and otherwise any that can.
func route(ctx context.Context, sockets []*Socket, remote netip.AddrPort) (*Socket, error) {
	if len(sockets) == 1 {
		return sockets[0], nil
	}
	var usable *Socket
	for _, s := range sockets {
		local, ip := s.addr.Addr(), remote.Addr()
		if local.Is4() != ip.Is4() || local.IsLoopback() != ip.IsLoopback() || ip.Zone() != local.Zone() {
			continue
		}
		q := verbs.Query{Remote: remote, Class: s.table.cfg.Class}
		if path, err := s.provider.Route(ctx, q); err == nil && path.Local == local {
			return s, nil
		}
		if q.Local = local; usable == nil {
			if _, err := s.provider.Route(ctx, q); err == nil {
				usable = s
			}
		}
	}
	if usable == nil {
		return nil, fmt.Errorf("%w: none of the %d addresses that are bound leads to %v", verbs.ErrNoDevice, len(sockets), remote.Addr())
	}
	return usable, nil
}
