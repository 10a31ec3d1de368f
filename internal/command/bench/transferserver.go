package bench

import (
	"errors"
	"fmt"
	"io"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// maxLeases bounds the leases of one client.
const maxLeases = 8

// A clientPool is the memory that a server lends to one client.
type clientPool struct {
	pool   *transfer.Pool // nil until the first lease
	leases int
}

// serveLease answers a request for pages of size bytes.
func (s *Server) serveLease(w io.Writer, p *clientPool, size int) error {
	if s.Node == nil {
		return errors.New("this server has no transfers")
	}
	lease, err := p.lease(s.Node, size)
	if err != nil {
		return errors.Join(err, writeText(w, refusalPrefix+err.Error()))
	}
	return writeText(w, lease.Ticket().String())
}

func (p *clientPool) lease(listen func() (*transfer.Node, error), size int) (*transfer.Lease, error) {
	if p.leases == maxLeases {
		return nil, fmt.Errorf("a client may have %d leases", maxLeases)
	}
	if p.pool == nil {
		node, err := listen()
		if err != nil {
			return nil, err
		}
		p.pool, err = node.Register(make([]byte, poolSize))
		if err != nil {
			return nil, err
		}
	}
	p.leases++
	return p.pool.Lease(conn.RemoteRead|conn.RemoteWrite, scatter(size)...)
}

func (p *clientPool) close() {
	if p.pool != nil {
		_ = p.pool.Close() // its node may have closed it
	}
}
