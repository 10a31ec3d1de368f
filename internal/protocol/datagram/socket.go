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

// A Socket is a table's binding to one address of one provider.
type Socket struct {
	table    *Table
	provider verbs.Provider
	qp       verbs.DatagramQP
	listener verbs.Listener // accepts links, and is nil without connected mode
	addr     netip.AddrPort
	iface    string // the interface that has addr, or "" if that is unknown
	own      advert // without the LID, which can change
	// ready is set once the fields above are. A SIDR request can arrive before that.
	ready atomic.Bool

	// ctx ends when the socket fails or is closed, with the reason as its cause.
	ctx       context.Context
	fail      context.CancelCauseFunc
	stopWatch func()

	// readers counts the goroutines that are reading directly from qp.
	readers sync.WaitGroup
	// anotherSocket is closed when a second socket is served, which ends direct reads.
	anotherSocket chan struct{}

	// Table.mu guards the fields below.
	closed bool
	// changes counts the changes to the network that concern all of the socket's peers.
	changes changeCounts
	// lastPortless is the address of the last portless sender, kept to save an allocation.
	lastPortless *Addr
}

// NoDatagrams returns the error for a network that has no datagrams. It matches
// errors.ErrUnsupported. It also matches verbs.ErrNoDevice, so that the errors of
// other providers are reported in preference to it.
func NoDatagrams(network string) error { return noDatagramsError{network} }

type noDatagramsError struct{ network string }

func (e noDatagramsError) Error() string {
	if e.network == "shm" {
		return "shared memory has no datagrams"
	}
	return "iWARP has no datagrams"
}

func (noDatagramsError) Is(target error) bool {
	return target == errors.ErrUnsupported || target == verbs.ErrNoDevice
}

// Bind adds a socket, which the caller must Serve and Close.
func (t *Table) Bind(p verbs.Provider, addr netip.AddrPort) (*Socket, error) {
	s := &Socket{table: t, provider: p, anotherSocket: make(chan struct{}), stopWatch: func() {}}
	if err := s.openQP(addr); err != nil {
		return nil, err
	}
	s.addr = s.qp.Addr()
	s.iface = interfaceOf(p, s.addr.Addr())
	s.own = advert{
		port:     s.addr.Port(),
		instance: 1 + rand.Uint32N(math.MaxUint32),
		qpn:      s.qp.QPN(),
		mtu:      uint16(s.qp.MTU()),
	}
	if t.cfg.Policy != NeverConnect {
		listener, err := s.listenForLinks()
		if err != nil {
			s.qp.Close()
			return nil, verbs.AtStage(verbs.StageBind, err)
		}
		s.listener = listener
		s.own.linkPort = listener.Addr().Port()
	}
	s.ctx, s.fail = context.WithCancelCause(t.ctx)
	// If the provider cannot report changes, probes still find them, only later.
	if stop, err := p.Watch(s.networkChanged); err == nil {
		s.stopWatch = stop
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	t.sockets = append(t.sockets, s)
	s.ready.Store(true)
	return s, nil
}

// openQP sets s.qp to a datagram queue pair that is bound to addr.
func (s *Socket) openQP(addr netip.AddrPort) error {
	p, ok := s.provider.(verbs.DatagramProvider)
	if !ok {
		return NoDatagrams(s.provider.Network())
	}
	// The table repeats SIDR requests itself, so that it can back off. A long response
	// timeout keeps the back end from repeating them too.
	options := s.table.cfg.Options
	options.Timers.CM.ResponseTimeout = min(options.Timeout(), time.Hour)
	qp, err := p.ListenDatagram(addr, verbs.DatagramConfig{Options: options, Answer: s.answerRequest})
	if errors.Is(err, errors.ErrUnsupported) && !errors.Is(err, verbs.ErrNoDevice) {
		return NoDatagrams(s.provider.Network())
	}
	if err != nil {
		return verbs.AtStage(verbs.StageBind, err)
	}
	s.qp = qp
	return nil
}

// listenForLinks listens on any port whose number is not the socket's own. That
// number is left free for the application's stream listener.
func (s *Socket) listenForLinks() (verbs.Listener, error) {
	anyPort := netip.AddrPortFrom(s.addr.Addr(), 0)
	cfg := verbs.ListenConfig{Options: s.table.linkOptions()}
	first, err := s.provider.Listen(anyPort, cfg)
	if err != nil || first.Addr().Port() != s.addr.Port() {
		return first, err
	}
	defer first.Close() // until then it keeps the second listener off that port
	return s.provider.Listen(anyPort, cfg)
}

// interfaceOf returns the name of the interface that has addr, or "".
func interfaceOf(p verbs.Provider, addr netip.Addr) string {
	matches := func(a netip.Addr) bool { return a == addr || (a.IsLoopback() && addr.IsLoopback()) }
	devices, _ := p.Devices() // without the name, the changes of every interface count
	for _, d := range devices {
		if slices.ContainsFunc(d.Addrs, matches) {
			return d.Interface
		}
	}
	return ""
}

// Addr returns the address and port that are bound.
func (s *Socket) Addr() netip.AddrPort { return s.addr }

// advert returns what the socket says about itself in SIDR.
func (s *Socket) advert() advert {
	a := s.own
	a.lid = s.qp.LID()
	return a
}

// networkChanged counts a change. Each peer that it concerns is probed by the next
// write to that peer.
func (s *Socket) networkChanged(c verbs.Change) {
	if c.Interface != "" && s.iface != "" && c.Interface != s.iface {
		return
	}
	t := s.table
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case c.Kind == verbs.PathChanged:
		s.changes.routes++
	case c.Kind == verbs.NeighbourChanged && c.Addr.IsValid():
		if h := t.hosts[c.Addr.WithZone("")]; h != nil {
			h.moves++
		}
	case c.Kind == verbs.AddressChanged && c.Addr.IsValid() && c.Addr != s.addr.Addr():
		// Another address of the interface does not concern this socket.
	default:
		s.changes.moves++
	}
}

// Serve receives until the socket is closed or fails, and returns why.
func (s *Socket) Serve() error {
	t := s.table
	var accepting sync.WaitGroup
	if s.listener != nil {
		accepting.Go(s.acceptLinks)
	}
	direct := t.gate.startDirectReads(s)
	if direct {
		select {
		case <-s.ctx.Done():
		case <-s.anotherSocket:
		}
		t.gate.stopDirectReads(s)
	}
	stop := context.AfterFunc(s.ctx, func() { _ = s.qp.SetReadDeadline(longAgo) })
	defer stop()
	s.receiveIntoInbox()
	accepting.Wait()

	err := context.Cause(s.ctx)
	if t.cfg.Only.IsValid() {
		t.cancel(err)
	}
	return err
}

// isOnlySource reports whether all that the table receives comes from the queue
// pair of s. It takes Table.mu.
func (s *Socket) isOnlySource() bool {
	s.table.mu.Lock()
	defer s.table.mu.Unlock()
	return s.listener == nil && len(s.table.sockets) == 1
}

// handleError converts an error of the back end to the one that the table's caller
// gets. If the device or the address has gone, it also ends the socket.
func (s *Socket) handleError(err error) error {
	if errors.Is(err, net.ErrClosed) {
		if tableErr := s.table.Err(); tableErr != nil {
			return tableErr
		}
		err = fmt.Errorf("%w: %v is no longer served", verbs.ErrDeviceRemoved, s.addr.Addr())
	}
	if errors.Is(err, verbs.ErrDeviceRemoved) {
		s.fail(err)
	}
	return err
}

// Close frees the socket. Its peers are resolved again through another socket.
func (s *Socket) Close() error {
	t := s.table
	t.mu.Lock()
	s.closed = true
	t.sockets = slices.DeleteFunc(slices.Clone(t.sockets), func(other *Socket) bool { return other == s })
	t.detachPeersLocked(s)
	t.mu.Unlock()

	_ = s.handleError(net.ErrClosed) // this ends s.ctx, unless the table's end already has
	s.stopWatch()
	if s.listener != nil {
		s.listener.Close()
	}
	return s.qp.Close()
}

// chooseSocket returns the socket through which to reach remote. It prefers the one
// with the source address that the system would choose, and otherwise takes the
// first that has a route.
func chooseSocket(ctx context.Context, sockets []*Socket, remote netip.AddrPort) (*Socket, error) {
	if len(sockets) == 1 {
		return sockets[0], nil
	}
	ip := remote.Addr()
	var usable *Socket
	for _, s := range sockets {
		local := s.addr.Addr()
		if local.Is4() != ip.Is4() || local.IsLoopback() != ip.IsLoopback() || local.Zone() != ip.Zone() {
			continue
		}
		query := verbs.Query{Remote: remote, Class: s.table.cfg.Class}
		path, err := s.provider.Route(ctx, query)
		if err == nil && path.Local == local {
			return s, nil
		}
		if usable != nil {
			continue
		}
		query.Local = local
		if _, err := s.provider.Route(ctx, query); err == nil {
			usable = s
		}
	}
	if usable == nil {
		return nil, fmt.Errorf("%w: none of the %d addresses that are bound leads to %v",
			verbs.ErrNoDevice, len(sockets), ip)
	}
	return usable, nil
}
