package transfer

import (
	"context"
	"fmt"
	"os"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/transfer"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Range is Len bytes of a pool, from Offset on.
type Range struct{ Offset, Len int }

// A Lease lends ranges of a pool to whoever has its ticket, for any number of transfers, until it is
// revoked. It is safe for concurrent use.
type Lease struct {
	node   *Node
	engine *transfer.Lease
}

// Lease lends ranges of p, with the rights conn.RemoteRead, conn.RemoteWrite or both. It registers no
// memory and sends nothing. The caller has to revoke the lease, or close the pool.
//
// Leases may overlap. A byte is the owner's alone once all that cover it have been revoked.
func (p *Pool) Lease(rights conn.Rights, ranges ...Range) (*Lease, error) {
	access, err := accessOf(rights)
	if err != nil {
		return nil, p.node.opError("lease", err)
	}
	self, err := p.node.target()
	if err != nil {
		return nil, p.node.opError("lease", err)
	}
	engine, err := transfer.NewLease(p.engine, self, access, ranges)
	if err != nil {
		return nil, p.node.opError("lease", err)
	}
	return &Lease{node: p.node, engine: engine}, nil
}

// rightsByAccess lists the rights that a lease can have.
var rightsByAccess = map[verbs.Access]conn.Rights{
	verbs.RemoteRead:                     conn.RemoteRead,
	verbs.RemoteWrite:                    conn.RemoteWrite,
	verbs.RemoteRead | verbs.RemoteWrite: conn.RemoteRead | conn.RemoteWrite,
}

func accessOf(rights conn.Rights) (verbs.Access, error) {
	for access, r := range rightsByAccess {
		if r == rights {
			return access, nil
		}
	}
	return 0, fmt.Errorf("%w: rights %#x are not RemoteRead, RemoteWrite or both", os.ErrInvalid, uint8(rights))
}

// Ticket returns the lease's ticket.
func (l *Lease) Ticket() Ticket { return Ticket{l.engine.Ticket()} }

// A Notice tells the owner of a lease that a transfer has finished, and that all of its bytes are in
// place.
type Notice struct {
	// Op is conn.OpWrite or conn.OpRead.
	Op conn.Op
	// Len is the sum of the lengths of the transfer's blocks. It is -1 if 4,096 earlier notices were
	// still waiting for [Lease.Wait] when this one came.
	Len int
}

// Wait returns the next notice. There is exactly one for each Write or Read that succeeds, and it is
// there before that call returns. An owner that has no use for notices need not call Wait.
//
// Notices outlast the lease. After the last, Wait fails with [ErrRevoked].
func (l *Lease) Wait(ctx context.Context) (Notice, error) {
	n, err := l.engine.Wait(ctx)
	switch {
	case err != nil:
		return Notice{}, l.node.opError("wait", err)
	case n.Right == verbs.RemoteRead:
		return Notice{Op: conn.OpRead, Len: n.Len}, nil
	}
	return Notice{Op: conn.OpWrite, Len: n.Len}, nil
}

// Revoke takes the ranges back. Once it has returned, no peer reads or changes them, and unfinished
// transfers fail with [ErrRevoked]. It is safe to call Revoke again. No back end makes it fail at
// present.
//
// It waits for each peer that has used the ticket to stop. A peer has 50 ms to answer, or four round
// trips if that is longer, and three times as long to stop. Otherwise Revoke closes its rails. That
// peer's other transfers go on once it answers.
func (l *Lease) Revoke() error {
	l.engine.Revoke()
	return nil
}
