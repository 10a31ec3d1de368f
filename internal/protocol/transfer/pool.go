package transfer

import (
	"errors"
	"net"
	"sync"

	"github.com/rdmaconn/rdmaconn/qos"
)

// A Pool is memory that is registered on every adapter of its node.
type Pool struct {
	node   *Node
	memory Memory
	numa   qos.NUMANode

	// leases has the leases that have not ended. owner.mu guards it.
	leases map[*Lease]struct{}
	// transfers counts the unfinished transfers, which closing interrupts.
	transfers sync.WaitGroup
	closing   chan struct{}
	// closed is closed once nothing touches the memory any longer.
	closed chan struct{}

	mu            sync.RWMutex
	isClosing     bool
	registrations map[*device]*registration
}

// Register makes a pool of m, and frees m if it fails.
func (n *Node) Register(m Memory) (*Pool, error) {
	p := &Pool{
		node:          n,
		memory:        m,
		leases:        make(map[*Lease]struct{}),
		closing:       make(chan struct{}),
		closed:        make(chan struct{}),
		registrations: make(map[*device]*registration),
	}
	p.numa = m.numaNode()
	if err := n.devices.addPool(p); err != nil {
		return nil, errors.Join(err, m.close())
	}
	return p, nil
}

// Len returns the pool's size.
func (p *Pool) Len() int { return len(p.memory.buf) }

// Bytes returns the pool's memory, or nil if the processor cannot reach that or the pool is closed.
func (p *Pool) Bytes() []byte {
	p.mu.RLock()
	defer p.mu.RUnlock()
	if !p.memory.mapped || p.isClosing {
		return nil
	}
	return p.memory.buf
}

// beginTransfer counts a transfer, unless the pool is closing.
func (p *Pool) beginTransfer() bool {
	p.mu.RLock()
	defer p.mu.RUnlock()
	if !p.isClosing {
		p.transfers.Add(1)
	}
	return !p.isClosing
}

// beginClose reports whether the caller is the first to close p.
func (p *Pool) beginClose() (first bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	first = !p.isClosing
	if first {
		p.isClosing = true
		close(p.closing)
	}
	return first
}

// registrationOn returns the pool's regions on d, which is nil for a software back end. Those
// need none, and the result is then nil.
func (p *Pool) registrationOn(d *device) (*registration, error) {
	switch {
	case d == nil && p.memory.mapped:
		return nil, nil //nolint:nilnil // as the comment says
	case d == nil:
		return nil, errNotMapped
	}
	p.mu.RLock()
	defer p.mu.RUnlock()
	r := p.registrations[d]
	if r == nil {
		return nil, d.removedError()
	}
	return r, r.err
}

// Close ends the pool's transfers, revokes its leases and deregisters it. A second Close fails,
// but it too returns only once nothing touches the memory.
func (p *Pool) Close() error {
	if p.beginClose() {
		return finishClosing(p.node, []*Pool{p})
	}
	<-p.closed
	return net.ErrClosed
}

// closePools closes the pools together, so that a frozen peer is waited for only once.
func closePools(n *Node, pools []*Pool) error {
	var first []*Pool
	for _, p := range pools {
		if p.beginClose() {
			first = append(first, p)
		}
	}
	err := finishClosing(n, first)
	for _, p := range pools {
		<-p.closed
	}
	return err
}

func finishClosing(n *Node, pools []*Pool) (err error) {
	n.owner.revoke(n.owner.leasesOf(pools)...)
	for _, p := range pools {
		p.transfers.Wait()
		err = errors.Join(err, n.devices.removePool(p), p.memory.close())
		close(p.closed)
	}
	return err
}
