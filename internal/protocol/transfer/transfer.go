package transfer

import (
	"context"
	"fmt"
	"math"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Block is Len bytes that are at Local in this end's pool, and at Remote in the lease.
type Block struct{ Local, Remote, Len int }

// A span is some bytes of a transfer, which begin offset bytes into one of its blocks.
type span struct {
	block, offset, bytes int
	// resent means that the bytes have been on a rail before.
	resent bool
}

// A transfer is one call of Move. peer.mu guards it from when it is submitted until it has finished.
type transfer struct {
	pool   *Pool
	right  verbs.Access
	blocks []Block // none is empty
	// size is the sum of the blocks' lengths, and reach the end of the furthest in the lease.
	size, reach int
	// finished gets a value once result is set.
	finished chan struct{}
	result   error

	id    uint64
	grant *grant
	// index is the transfer's place in grant.transfers.
	index int
	// previous and next link the transfers that have something to post.
	previous, next *transfer

	// unsent has the spans that are on no rail, the next one last.
	unsent      []span
	unsentBytes int
	// posted counts the slices on rails that are open at this end, and unfenced the slices of a Write
	// on rails that are not, but whose other end may be.
	posted, unfenced int
	// reported means that the owner has been told of the end, and has yet to answer.
	reported bool
	// failure is why nothing more is posted. gaveUp means that the owner is no longer waited for.
	failure error
	gaveUp  bool
}

// Move reads or writes blocks, as right says, and returns once it no longer touches p.
func Move[B ~struct{ Local, Remote, Len int }](
	ctx context.Context, p *Pool, ticket Ticket, right verbs.Access, blocks []B,
) error {
	n := p.node
	defer n.queued.Add(-int64(len(blocks)))
	if n.queued.Add(int64(len(blocks))) > maxQueued {
		return overLimit("blocks in unfinished transfers", maxQueued)
	}
	t, _ := n.spare.Get().(*transfer)
	if t == nil {
		t = &transfer{finished: make(chan struct{}, 1)}
	}
	defer n.recycle(t)
	t.pool, t.right = p, right
	if err := t.checkRights(&ticket); err != nil {
		return err
	}
	for i, b := range blocks {
		if err := t.add(i, Block(b), ticket.Size); err != nil {
			return err
		}
	}
	return t.run(ctx, &ticket)
}

// recycle keeps t for reuse, unless slices that wait for a fence still refer to it.
func (n *Node) recycle(t *transfer) {
	if !t.gaveUp {
		*t = transfer{finished: t.finished, blocks: t.blocks[:0], unsent: t.unsent[:0]}
		n.spare.Put(t)
	}
}

func (t *transfer) checkRights(ticket *Ticket) error {
	switch {
	case ticket.Rights == 0:
		return invalid("the ticket is empty")
	case t.right == verbs.RemoteRead && !t.pool.memory.writable:
		return errReadOnly
	}
	return t.checkLease(ticket.Rights, ticket.Size)
}

// checkLease returns why a lease with the given rights and size does not allow t, or nil.
func (t *transfer) checkLease(rights verbs.Access, size int) error {
	switch {
	case rights&t.right == 0 && t.right == verbs.RemoteRead:
		return fmt.Errorf("%w: the lease does not allow reading", verbs.ErrAccess)
	case rights&t.right == 0:
		return fmt.Errorf("%w: the lease does not allow writing", verbs.ErrAccess)
	case t.reach > size:
		return fmt.Errorf("%w: a block ends at %d in a lease of %d bytes", verbs.ErrAccess, t.reach, size)
	}
	return nil
}

// add checks the caller's block i, and adds it to t.
func (t *transfer) add(i int, b Block, leaseSize int) error {
	switch {
	case !fits(b.Local, b.Len, t.pool.Len()) || b.Len > math.MaxInt-t.size:
		return invalid("block %d, of %d bytes at %d, is outside a pool of %d", i, b.Len, b.Local, t.pool.Len())
	case !fits(b.Remote, b.Len, leaseSize):
		return fmt.Errorf("%w: block %d, of %d bytes at %d, is outside a lease of %d",
			verbs.ErrAccess, i, b.Len, b.Remote, leaseSize)
	}
	t.size += b.Len
	t.reach = max(t.reach, b.Remote+b.Len)
	last := len(t.blocks) - 1
	switch {
	case b.Len == 0:
	case last >= 0 && t.blocks[last].adjoins(b):
		t.blocks[last].Len += b.Len
	default:
		t.blocks = append(t.blocks, b)
	}
	return nil
}

func (b Block) adjoins(next Block) bool {
	return b.Local+b.Len == next.Local && b.Remote+b.Len == next.Remote
}

// run submits t, and waits for its outcome.
func (t *transfer) run(ctx context.Context, ticket *Ticket) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if !t.pool.beginTransfer() {
		return net.ErrClosed
	}
	defer t.pool.transfers.Done()
	p, err := t.pool.node.submit(t, ticket)
	if err != nil {
		return err
	}
	select {
	case <-t.finished:
	case <-ctx.Done():
		p.cancelTransfer(t, ctx.Err())
	case <-t.pool.closing:
		p.cancelTransfer(t, net.ErrClosed)
	}
	return t.result
}

// cancelTransfer stops t, and waits until it has finished. What has been posted cannot be taken
// back, so it first waits for that to complete. It then closes the rails that still have any of it,
// and waits for their fences. In the end it stops waiting for the owner.
func (p *peer) cancelTransfer(t *transfer, cause error) {
	steps := []func(){
		func() { p.stopLocked(t, cause) },
		func() { p.abandonRailsOfLocked(t) },
		func() { p.giveUpLocked(t, cause) },
	}
	for _, step := range steps {
		p.mu.Lock()
		if p.transfers[t.id] == t {
			step()
		}
		grace := cancelGrace + graceRoundTrips*p.roundTripLocked()
		p.mu.Unlock()
		select {
		case <-t.finished:
			return
		case <-time.After(grace):
		}
	}
	<-t.finished // an adapter is slow to close a rail
}

// stopLocked sees to it that nothing more of t is posted, and that it fails with cause unless the
// owner has a notice of it.
func (p *peer) stopLocked(t *transfer, cause error) {
	if t.failure == nil {
		t.failure = cause
	}
	p.runnable.remove(t)
	p.unsentBytes -= t.unsentBytes
	t.unsent, t.unsentBytes = t.unsent[:0], 0
	p.advanceLocked(t)
}

// giveUpLocked is like stopLocked, but t finishes as soon as no open rail has any of it.
func (p *peer) giveUpLocked(t *transfer, cause error) {
	t.gaveUp = true
	p.stopLocked(t, cause)
}

// queueLocked makes s the next span of t to be posted, unless t is failing.
func (p *peer) queueLocked(t *transfer, s span) {
	if t.failure != nil || s.bytes == 0 {
		return
	}
	t.unsent = append(t.unsent, s)
	t.unsentBytes += s.bytes
	p.unsentBytes += s.bytes
	p.runnable.add(t)
}

// advanceLocked reports or finishes t, if it waits for nothing else. The caller must not use t
// afterwards, since it may have been reused.
func (p *peer) advanceLocked(t *transfer) {
	ownerIsAwaited := t.unfenced > 0 || t.reported
	switch {
	case p.transfers[t.id] != t, t.posted > 0:
	case ownerIsAwaited && t.gaveUp:
		p.finishLocked(t, fmt.Errorf("%w; %w", t.failure, ErrUnsettled))
	case ownerIsAwaited:
	case t.failure != nil:
		p.finishLocked(t, t.failure)
	case t.unsentBytes == 0 && t.grant.isOpen():
		t.reported = true
		done := header{kind: kindDone, code: encodeRights(t.right), grant: t.grant.id, id: t.id, size: uint64(t.size)}
		p.out.send(done, nil)
	}
}

// noticedLocked handles the owner's answer to the report of a transfer.
func (p *peer) noticedLocked(answer header) {
	t := p.transfers[answer.id]
	switch {
	case t == nil || !t.reported: // it has given up
	case answer.code == 0:
		p.finishLocked(t, nil)
	default:
		t.reported = false
		p.stopLocked(t, ErrRevoked)
	}
}

func (p *peer) finishLocked(t *transfer, result error) {
	delete(p.transfers, t.id)
	p.leaveGrantLocked(t)
	t.result = result
	t.finished <- struct{}{}
	p.usedAt = time.Now()
	p.closeIfUnwantedLocked()
}

// A turnList is a circle of transfers that take turns. It allocates nothing.
type turnList struct {
	first *transfer
	len   int
}

// add gives t the last turn, unless it is in the list.
func (l *turnList) add(t *transfer) {
	switch {
	case t.next != nil:
		return
	case l.first == nil:
		l.first, t.previous, t.next = t, t, t
	default:
		t.previous, t.next = l.first.previous, l.first
		t.previous.next, t.next.previous = t, t
	}
	l.len++
}

// remove takes t out, if it is in the list.
func (l *turnList) remove(t *transfer) {
	if t.next == nil {
		return
	}
	t.previous.next, t.next.previous = t.next, t.previous
	l.len--
	switch {
	case l.len == 0:
		l.first = nil
	case l.first == t:
		l.first = t.next
	}
	t.previous, t.next = nil, nil
}

// turn returns the transfer whose turn it is, and gives it the last. The list must not be empty.
func (l *turnList) turn() *transfer {
	t := l.first
	l.first = t.next
	return t
}
