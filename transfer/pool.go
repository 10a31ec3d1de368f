package transfer

import (
	"context"
	"net"
	"os"

	"github.com/rdmaconn/rdmaconn/internal/protocol/transfer"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Pool is memory that is registered on every device of its node, including those that are added
// later. It serves any number of leases, transfers and peers at once, and is safe for concurrent use.
type Pool struct {
	node   *Node
	engine *transfer.Pool
}

// Register makes a pool of mem, which is from Go's heap or from mmap, and has to stay mapped until the
// pool is closed. If it is read-only, the pool can be only the source of transfers.
//
// An adapter pins the memory, which counts against the process's limit on locked memory. If any
// adapter refuses, Register fails.
func (n *Node) Register(mem []byte) (*Pool, error) { return n.register(transfer.SliceMemory(mem)) }

// RegisterFile makes a pool of size bytes of f, from offset on. f is a memfd, a file of huge pages or
// a dmabuf, such as one that a GPU's driver has exported. It may be closed afterwards, but must not
// shrink until the pool is closed. RegisterFile needs Linux.
//
// A dmabuf that cannot be mapped is carried only by adapters.
func (n *Node) RegisterFile(f *os.File, offset, size int) (*Pool, error) {
	raw, err := f.SyscallConn()
	if err != nil {
		return nil, n.opError("register", err)
	}
	var memory transfer.Memory
	if closed := raw.Control(func(fd uintptr) { memory, err = transfer.FileMemory(fd, offset, size) }); closed != nil {
		err = os.ErrClosed
	}
	return n.register(memory, err)
}

func (n *Node) register(memory transfer.Memory, err error) (*Pool, error) {
	if err != nil {
		return nil, n.opError("register", err)
	}
	engine, err := n.engine.Register(memory)
	if err != nil {
		return nil, n.opError("register", err)
	}
	return &Pool{node: n, engine: engine}, nil
}

// Len returns the pool's size in bytes.
func (p *Pool) Len() int { return p.engine.Len() }

// Bytes returns the pool's memory, or nil if that is a dmabuf which cannot be mapped, or the pool is
// closed. Closing unmaps the memory of a file.
func (p *Pool) Bytes() []byte { return p.engine.Bytes() }

// Close ends the pool's transfers with [net.ErrClosed], revokes its leases and deregisters it. Once it
// has returned, nothing touches the memory.
func (p *Pool) Close() error { return p.node.opError("close", p.engine.Close()) }

// A Block is Len bytes that lie at the offset Local in this end's pool, and at the offset Remote in a
// lease. A lease's ranges count as laid end to end, and a block may span several.
type Block struct{ Local, Remote, Len int }

// Write copies blocks from p to the lease that ticket names, in any order. The package comment says
// what its result promises. It does not keep blocks, and allocates nothing once the lease is in use.
//
// A block outside the lease, or a lease without the right, gives conn.ErrAccess, and a block outside
// p gives [os.ErrInvalid]. Nothing is then written, and other transfers carry on.
//
// If ctx ends, Write returns once the blocks that are under way have landed or have been stopped.
// That takes a round trip or two, or about half a second if the owner cannot be reached.
func (p *Pool) Write(ctx context.Context, ticket Ticket, blocks ...Block) error {
	return p.transferError("write", ticket, transfer.Move(ctx, p.engine, ticket.engine, verbs.RemoteWrite, blocks))
}

// Read is like [Pool.Write], but copies blocks from the lease to p.
func (p *Pool) Read(ctx context.Context, ticket Ticket, blocks ...Block) error {
	return p.transferError("read", ticket, transfer.Move(ctx, p.engine, ticket.engine, verbs.RemoteRead, blocks))
}

func (p *Pool) transferError(op string, ticket Ticket, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: p.node.network, Addr: ticket.Addr(), Err: err}
}
