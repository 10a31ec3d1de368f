package datagram

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A sidrQuery describes the requests of one probe.
type sidrQuery struct {
	remote netip.AddrPort
	// sockets are those from which one is chosen to send the requests.
	sockets []*Socket
	// timeout bounds the whole query, and firstRetry is the wait after the first request.
	timeout, firstRetry time.Duration
	// counter is the field of Table.counters that counts the requests.
	counter *int64
}

// A sidrReply is a peer's answer to a request.
type sidrReply struct {
	via *Socket
	// localLID is the LID that the socket had when it sent the request.
	localLID uint16
	dest     verbs.Destination
	id       advert
}

// runQuery sends requests at growing intervals until one is answered. Earlier
// requests stay open, because a slow peer may answer only the first.
func (t *Table) runQuery(ctx context.Context, q sidrQuery) (sidrReply, error) {
	var requests sync.WaitGroup
	defer requests.Wait()
	timeoutErr := fmt.Errorf("%w: no answer to SIDR within %v (see FailureTimeout)",
		verbs.ErrUnreachable, q.timeout.Round(time.Millisecond))
	ctx, cancel := context.WithTimeout(ctx, q.timeout)
	defer cancel()
	via, err := chooseSocket(ctx, q.sockets, q.remote)
	if err != nil {
		return sidrReply{}, err
	}

	type result struct {
		reply sidrReply
		err   error
	}
	results := make(chan result)
	nextRequest := time.NewTimer(0)
	defer nextRequest.Stop()
	wait := q.firstRetry
	for {
		select {
		case <-ctx.Done():
			return sidrReply{}, timeoutErr
		case <-nextRequest.C:
			nextRequest.Reset(backoff.Between(wait, wait+wait/8+1))
			// A lost peer's first wait can be above maxRetry, and is then kept.
			wait = backoff.Next(wait, q.firstRetry, max(q.firstRetry, t.timing.maxRetry))
			t.increment(q.counter)
			requests.Go(func() {
				reply, err := via.sendRequest(ctx, q.remote)
				select {
				case results <- result{reply, err}:
				case <-ctx.Done():
				}
			})
		case r := <-results:
			switch {
			case r.err == nil:
				return r.reply, nil
			case verbs.Retryable(r.err):
				timeoutErr = r.err // it says more than that there was no answer
			case ctx.Err() == nil && !errors.Is(r.err, context.DeadlineExceeded):
				return sidrReply{}, r.err
			}
		}
	}
}

// sendRequest sends one SIDR request, and waits for the reply.
func (s *Socket) sendRequest(ctx context.Context, remote netip.AddrPort) (sidrReply, error) {
	if local := s.addr.Addr(); local.Is4() != remote.Addr().Is4() {
		return sidrReply{}, fmt.Errorf("%w: %v and %v are of different families",
			verbs.ErrUnreachable, local, remote.Addr())
	}
	own := s.advert()
	dest, data, err := s.qp.Resolve(ctx, remote, own.marshal())
	if err != nil {
		return sidrReply{}, s.handleError(err)
	}
	id, hasAdvert := parseAdvert(data)
	id.qpn = dest.QPN
	if !hasAdvert {
		id.lid = dest.LID
	}
	return sidrReply{via: s, localLID: own.lid, dest: dest, id: id}, nil
}

// answerRequest decides a peer's SIDR request. The back end calls it, perhaps with
// its own locks held.
func (s *Socket) answerRequest(from netip.AddrPort, data []byte) (reply []byte, accept bool) {
	if !s.ready.Load() {
		return nil, false
	}
	id, hasAdvert := parseAdvert(data)
	remote := s.peerAddrPort(from.Addr(), id.port)
	if !s.table.Admits(remote) {
		return nil, false
	}
	if hasAdvert {
		s.table.recordRequest(s, remote, id)
	}
	return s.advert().marshal(), true
}

// recordRequest enters the sender of a SIDR request in the table. A datagram has no
// source port, so this is how the peer's later datagrams are given one.
func (t *Table) recordRequest(s *Socket, remote netip.AddrPort, id advert) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.inboundEntryLocked(s, remote)
	if p != nil {
		t.requestedByLocked(p, id)
	}
}
