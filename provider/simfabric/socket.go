package simfabric

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const (
	// socketCapacity is how many bytes a socket lets its connections have in
	// flight, all together.
	socketCapacity = 1 << 20
	// maxInbox is how many packets may wait in a socket. It holds socketCapacity
	// several times over, even at the smallest MTU.
	maxInbox = 4 * socketCapacity / ib.MinMTU
	// resolveTimeout is how long an unanswered address resolution takes to fail.
	resolveTimeout = 100 * time.Millisecond
)

// A socket is one address of a port, while its host is using it. It implements
// softib.Port, where its exported methods are described.
type socket struct {
	f    *Fabric
	port *Port
	addr netip.Addr
	info softib.PortInfo
	// wake wakes a Receive that is waiting.
	wake chan struct{}
	// closed is closed, through once, when the host calls Close.
	closed chan struct{}
	once   sync.Once

	// Fabric.mu guards the fields below.
	inbox []*packet // delivered, and not yet returned by Receive
	// lent holds the packets that Receive last returned, and arrivals is that
	// result. Both are reused by the next Receive.
	lent        []*packet
	arrivals    []softib.Arrival
	interrupted bool
	queuePairs  int
	err         error // why the socket has failed or closed
}

// socketFor returns the socket that has addr open, or nil.
func (p *Port) socketFor(addr netip.Addr) *socket {
	for _, s := range p.sockets {
		if s.addr == addr {
			return s
		}
	}
	return nil
}

// failSockets fails all the port's sockets, as if the device had been removed.
func (p *Port) failSockets() {
	for len(p.sockets) > 0 {
		p.sockets[0].remove()
	}
}

// remove fails the socket as if its device had been removed. The current call of
// Fabric.change waits for the host to close the socket before it runs any other
// callback, so that watchers never see a socket that has failed but is still open.
func (s *socket) remove() {
	s.fail(verbs.ErrDeviceRemoved)
	s.f.callbacks = slices.Insert(s.f.callbacks, 0, func() { <-s.closed })
}

// fail ends the socket and frees its queue pairs. Only the first error is kept.
func (s *socket) fail(err error) {
	if s.err != nil {
		return
	}
	s.err = err
	s.inbox = nil
	s.port.sockets = slices.DeleteFunc(s.port.sockets, func(other *socket) bool { return other == s })
	s.port.device.queuePairs -= s.queuePairs
	s.signal()
}

func (s *socket) signal() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

func (s *socket) Info() softib.PortInfo { return s.info }

func (s *socket) Close() error {
	s.f.locked(func() { s.fail(net.ErrClosed) })
	s.once.Do(func() { close(s.closed) })
	return nil
}

func (s *socket) Acquire() error {
	s.f.mu.Lock()
	defer s.f.mu.Unlock()
	d := s.port.device
	switch {
	case s.err != nil:
		return s.err
	case d.queuePairLimit >= 0 && d.queuePairs >= d.queuePairLimit:
		return fmt.Errorf("%w: %s allows %d", verbs.ErrNoQueuePairs, d.name, d.queuePairLimit)
	}
	d.queuePairs++
	s.queuePairs++
	return nil
}

func (s *socket) Release() {
	s.f.locked(func() {
		if s.err == nil {
			s.port.device.queuePairs--
			s.queuePairs--
		}
	})
}

func (s *socket) Send(to softib.Route, packets [][]byte) error {
	f := s.f
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.cfg.Kind == InfiniBand {
		// As in an adapter, the port supplies all of the source LID but its path bits.
		to.LocalLID = s.port.lid + f.pathBits(to.LocalLID)
	}
	now := f.now()
	filtered := f.filter.Load() != nil
	for i := 0; i < len(packets) && s.err == nil; i++ {
		f.send(&packet{data: packets[i], src: s.port, source: s.addr, route: to}, now)
		if filtered {
			// The filter's next call may cut the link, which must not affect this packet.
			f.advance(now)
		}
	}
	f.advance(now)
	return nil
}

func (s *socket) Receive(wait bool) ([]softib.Arrival, error) {
	f := s.f
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, p := range s.lent {
		f.free(p)
	}
	clear(s.lent)
	s.lent = s.lent[:0]
	s.arrivals = s.arrivals[:0]
	for wait && s.err == nil && len(s.inbox) == 0 {
		if s.interrupted {
			s.interrupted = false
			break
		}
		f.mu.Unlock()
		<-s.wake
		f.mu.Lock()
	}
	s.inbox, s.lent = s.lent, s.inbox
	for _, p := range s.lent {
		a := softib.Arrival{From: p.returnRoute(), Packet: p.data}
		if p.corrupt {
			a.Err = softib.ErrChecksum
		}
		s.arrivals = append(s.arrivals, a)
	}
	return s.arrivals, s.err
}

func (s *socket) Interrupt() {
	s.f.locked(func() { s.interrupted = true })
	s.signal()
}
