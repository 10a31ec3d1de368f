package simfabric

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A stack is a host's network stack, from one start of the host to the next. It
// implements softib.Network, where its exported methods are described.
type stack struct {
	host     *Host
	provider *softib.Provider

	// mu guards watchers, and is held while they are called.
	mu       sync.Mutex
	watchers map[*func(verbs.Change)]struct{}
}

// boot gives the host a new stack, whose random numbers come from the fabric's
// seed.
func (h *Host) boot() {
	h.stack = &stack{host: h, watchers: map[*func(verbs.Change)]struct{}{}}
	var mu sync.Mutex
	random := rand.New(rand.NewPCG(h.f.cfg.Seed, h.f.newGUID()))
	h.stack.provider = softib.New(h.stack, softib.Config{Rand: func() uint64 {
		mu.Lock()
		defer mu.Unlock()
		return random.Uint64()
	}})
}

// halt fails all that is open on the host's stack, and closes its provider.
func (h *Host) halt() {
	for _, p := range h.ports {
		p.failSockets()
		p.queueChange(verbs.Change{Kind: verbs.DeviceChanged, Down: true})
	}
	h.queueChange(verbs.Change{Kind: verbs.DeviceChanged, Down: true, Final: true})
	old := h.stack.provider
	h.f.afterUnlock(func() { _ = old.Close() }) // Close only waits for goroutines, and cannot fail.
}

// ports returns the ports that the stack can use. There are none once the host has
// restarted or the fabric has closed.
func (s *stack) ports() []*Port {
	if s.host.stack != s || s.host.f.closed {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(s.host.ports), func(p *Port) bool { return !p.working() })
}

func (s *stack) Network() string           { return s.host.f.cfg.Kind.String() }
func (s *stack) Backend() provider.Backend { return provider.Simulated }

func (s *stack) Devices() (devices []provider.Device, err error) {
	h := s.host
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	for _, p := range s.ports() {
		devices = append(devices, provider.Device{
			Name: p.device.name, Port: p.number, Interface: p.iface, Addrs: slices.Clone(p.addrs),
			Up: p.link.carrier, MTU: p.link.mtu, Rate: p.link.rate, NUMANode: p.device.node,
		})
	}
	switch {
	case h.f.closed:
		err = fmt.Errorf("%w: the simulated fabric is closed", verbs.ErrNoDevice)
	case h.stack != s:
		err = fmt.Errorf("%w: the simulated host %s has restarted; call its Providers again", verbs.ErrNoDevice, h.name)
	case devices == nil:
		err = fmt.Errorf("%w: the simulated host %s has no port", verbs.ErrNoDevice, h.name)
	}
	return devices, err
}

func (s *stack) Open(addr netip.Addr) (softib.Port, error) {
	f := s.host.f
	f.mu.Lock()
	defer f.mu.Unlock()
	p := f.byAddr[addr]
	if !slices.Contains(s.ports(), p) {
		return nil, fmt.Errorf("%w has the address %v on the simulated host %s", verbs.ErrNoDevice, addr, s.host.name)
	}
	sock := &socket{
		f: f, port: p, addr: addr, wake: make(chan struct{}, 1), closed: make(chan struct{}),
		info: softib.PortInfo{MTU: p.link.mtu, Capacity: socketCapacity, GID: p.gid},
	}
	p.sockets = append(p.sockets, sock)
	return sock, nil
}

func (s *stack) Watch(notify func(verbs.Change)) (stop func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watchers[&notify] = struct{}{}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.watchers, &notify)
	}, nil
}

// notify calls the watchers. The caller must not hold Fabric.mu.
func (s *stack) notify(c verbs.Change) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for notify := range s.watchers {
		(*notify)(c)
	}
}
