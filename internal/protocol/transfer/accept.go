package transfer

import (
	"context"
	"errors"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file has the owner's end of a rail, and gives out the keys for it.

// An acceptedRail is the owner's end of a rail.
type acceptedRail struct {
	session *session
	id      uint64
	qp      *railQP
	closing sync.Once
}

var errUnknownSession = errors.New("the session has ended, or has shown no ticket")

// Divert takes req if it asks for a rail, and reports whether it does.
func (n *Node) Divert(p verbs.Provider, req verbs.Request) bool {
	asked, ok := parseRailRequest(req.Params().PrivateData)
	if !ok {
		return false
	}
	o := &n.owner
	o.mu.Lock()
	s := o.admitted[asked.session]
	err := s.admitRailLocked(asked.id)
	if err == nil {
		s.lastRail[asked.id%maxRails] = asked.id
		n.workers.Go(func() { s.serveRail(p, req, asked.id) })
	}
	o.mu.Unlock()
	if err != nil {
		refuseRail(p, req, err)
	}
	return true
}

// admitRailLocked returns why s, which may be nil, cannot have the rail id now.
func (s *session) admitRailLocked(id uint64) error {
	switch {
	case s == nil || s.ctx.Err() != nil:
		return errUnknownSession
	case s.overdue > 0, id < s.lastRail[id%maxRails], s.rails[id] != nil:
		return verbs.ErrBusy
	}
	return nil
}

// refuseRail rejects req. Unless the initiator should simply try again, it is told why.
func refuseRail(p verbs.Provider, req verbs.Request, why error) {
	data := []byte(verbs.BusyData)
	if !verbs.LacksRoom(why) {
		data = []byte(railTag + why.Error())
	}
	_ = req.Reject(data[:min(len(data), p.Traits().MaxRejectData)]) // the peer may have gone
}

// serveRail accepts a rail, and serves the initiator's work until the rail ends.
func (s *session) serveRail(p verbs.Provider, req verbs.Request, id uint64) {
	options := s.owner.node.config.Options
	ctx, cancel := context.WithTimeout(s.ctx, options.Timeout())
	defer cancel()
	r, err := s.addRail(ctx, p, req, id)
	if err != nil {
		refuseRail(p, req, err)
		return
	}
	defer r.close()
	acceptance := marshalAcceptance(remoteOf(r.qp.proofs.source))
	// Some devices refuse a depth of zero, though this end never reads.
	err = req.Accept(ctx, verbs.Params{PrivateData: acceptance, InitiatorDepth: 1, ResponderDepth: readDepth})
	for none := make([]verbs.Completion, 1); err == nil; {
		_, err = r.qp.Wait(none)
	}
}

// addRail makes the queue pair of a rail. The rail is listed before it is accepted, so that a
// fence or a revocation never misses one that can carry data.
func (s *session) addRail(ctx context.Context, p verbs.Provider, req verbs.Request, id uint64) (*acceptedRail, error) {
	o := s.owner
	d, err := o.node.devices.get(ctx, p, verbs.DeviceOf(req))
	if err != nil {
		return nil, err
	}
	qp, err := newRailQP(d, verbs.QPConfig{Options: o.node.config.Options, SendDepth: 1}, req.NewQP)
	if err != nil {
		return nil, err
	}
	r := &acceptedRail{session: s, id: id, qp: qp}
	var replaced []*acceptedRail
	o.mu.Lock()
	err = s.admitRailLocked(id)
	if err == nil {
		for _, other := range s.rails {
			if other.id%maxRails == id%maxRails {
				replaced = append(replaced, other)
			}
		}
		s.rails[id] = r
	}
	o.mu.Unlock()
	if err != nil {
		refuseRail(p, req, err) // closing the queue pair first could reject without the reason
		return nil, errors.Join(err, qp.Close())
	}
	closeRails(replaced)
	return r, nil
}

// close returns once nothing more of the rail can land, and tells the initiator so.
func (r *acceptedRail) close() {
	r.closing.Do(func() {
		_ = r.qp.Close()
		s := r.session
		s.owner.mu.Lock()
		defer s.owner.mu.Unlock()
		delete(s.rails, r.id)
		s.out.send(header{kind: kindFenced, id: r.id}, nil)
	})
}

// fence closes the rail id before the initiator's next message is read. If there is no such rail,
// it has been closed already, and the initiator has been told.
func (s *session) fence(id uint64) {
	s.owner.mu.Lock()
	r := s.rails[id]
	s.owner.mu.Unlock()
	if r != nil {
		r.close()
	}
}

// sendKeysLocked gives out the keys by which r reaches the lease of h. If either has gone, the
// initiator has been told that, and expects none.
func (s *session) sendKeysLocked(h *hold, r *acceptedRail) {
	if h == nil || r == nil || h.lease.revoked {
		return
	}
	message := header{kind: kindKeys, grant: h.grant, id: r.id}
	registered, err := h.lease.pool.registrationOn(r.qp.device)
	switch {
	case err != nil:
		message.code = 1
		s.out.send(message, []byte(err.Error()))
	case registered == nil:
		s.out.send(message, h.softwareKeysLocked(r))
	default:
		s.out.send(message, h.lease.adapterKeys(registered))
	}
}

// softwareKeysLocked returns a key that reaches exactly the lease, on r alone.
func (h *hold) softwareKeysLocked(r *acceptedRail) []byte {
	l, region := h.lease, &h.regions[r.id%maxRails]
	if region.rail != r {
		if region.Region != nil {
			_ = region.Close() // a software back end's never fails
		}
		domain := r.qp.Domain().(verbs.SoftwareDomain)
		*region = railRegion{r, domain.ExposeRanges(l.pool.memory.buf, l.covered, l.ticket.Rights)}
	}
	return l.appendKeys(nil, verbs.Range{Len: l.pool.Len()}, region.Region, region.Region)
}

// adapterKeys returns the keys of the parts of the pool that the lease touches.
func (l *Lease) adapterKeys(registered *registration) (b []byte) {
	end := 0
	for _, r := range l.covered {
		for end < r.End() {
			p := registered.partAt(max(end, r.Offset))
			b = l.appendKeys(b, p.Range, p.readable, p.writable)
			end = p.End()
		}
	}
	return b
}

// appendKeys appends an extent that has only the keys for the lease's rights.
func (l *Lease) appendKeys(b []byte, r verbs.Range, readable, writable *verbs.Region) []byte {
	e := extent{Range: r}
	if l.ticket.Rights&verbs.RemoteRead != 0 {
		e.read = remoteOf(readable)
	}
	if l.ticket.Rights&verbs.RemoteWrite != 0 {
		e.write = remoteOf(writable)
	}
	return appendExtent(b, e)
}
