package transfer

import (
	"bytes"
	"context"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// maxRequestBody leaves a later version room to say more in its hello.
const maxRequestBody = 256

// An owner is the half of a node that lends.
type owner struct {
	node *Node

	mu     sync.Mutex
	leases map[secret]*Lease // those that have not been revoked
	// sessions has all the sessions, and admitted those that have opened a lease, by their secret.
	sessions map[*session]struct{}
	admitted map[secret]*session
	cutoffs  int64
	closed   bool
}

func (o *owner) init(n *Node) {
	o.node = n
	o.leases = make(map[secret]*Lease)
	o.sessions = make(map[*session]struct{})
	o.admitted = make(map[secret]*session)
}

func (o *owner) close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.closed = true
	for s := range o.sessions {
		s.leave(byeClosed)
	}
}

// A session is the owner's end of one initiator's connection.
type session struct {
	owner  *owner
	stream Stream
	out    *outbox
	// ctx ends when the session is to end. Its cause is a byeReason if the initiator is to be told.
	ctx    context.Context
	cancel context.CancelCauseFunc

	// owner.mu guards the fields below.
	secret secret
	holds  map[uint64]*hold // by grant
	held   map[*Lease]struct{}
	// overdue counts the holds for which the session is cut off.
	overdue int
	// rails has each rail until its queue pair is closed. lastRail has the newest id of each slot.
	rails    map[uint64]*acceptedRail
	lastRail [maxRails]uint64
}

type byeReason uint8

func (byeReason) Error() string { return "the owner has ended the session" }

func (s *session) leave(reason byeReason) { s.cancel(reason) }

// Serve takes over a stream that an initiator has opened to the node with the given number.
func (n *Node) Serve(stream Stream, self uint64) {
	o := &n.owner
	s := &session{
		owner:  o,
		stream: stream,
		out:    newOutbox(),
		holds:  make(map[uint64]*hold),
		held:   make(map[*Lease]struct{}),
		rails:  make(map[uint64]*acceptedRail),
	}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed {
		stream.Abort()
		return
	}
	if len(o.sessions) >= maxPeers {
		s.leave(byeFull)
	}
	o.sessions[s] = struct{}{}
	n.workers.Go(func() { s.run(self) })
}

func (s *session) run(self uint64) {
	var running sync.WaitGroup
	running.Go(func() { s.out.writeTo(s.stream.conn()) })
	running.Go(func() { s.cancel(s.answer(self)) })
	stranger := time.AfterFunc(s.owner.node.config.Options.Timeout(), s.leaveUnlessAdmitted)
	<-s.ctx.Done()
	stranger.Stop()

	s.end()
	if reason, ok := context.Cause(s.ctx).(byeReason); ok { //nolint:errorlint // it is never wrapped
		defer s.out.sayBye(s.stream, uint8(reason)).Stop()
	} else {
		s.out.close()
		s.stream.Abort()
	}
	running.Wait()
	s.stream.Abort()
}

func (s *session) leaveUnlessAdmitted() {
	s.owner.mu.Lock()
	defer s.owner.mu.Unlock()
	if s.owner.admitted[s.secret] != s {
		s.leave(byeNoTicket)
	}
}

// end closes the rails of a session whose context has ended, and then gives up its holds.
func (s *session) end() {
	o := s.owner
	o.mu.Lock()
	rails := slices.Collect(maps.Values(s.rails))
	o.mu.Unlock()
	closeRails(rails)

	o.mu.Lock()
	defer o.mu.Unlock()
	for _, h := range s.holds {
		h.dropLocked()
	}
	delete(o.sessions, s)
	if o.admitted[s.secret] == s {
		delete(o.admitted, s.secret)
	}
}

// answer handles the initiator's messages until its stream ends.
func (s *session) answer(self uint64) error {
	in := newInbox(s.stream, maxRequestBody)
	h, body, err := in.next()
	if err != nil {
		return err
	}
	body, tagged := bytes.CutPrefix(body, []byte(helloTag))
	if h.kind != kindHello || h.code < version || !tagged || len(body) < len(s.secret) {
		return violation("no hello")
	}
	s.owner.mu.Lock()
	s.secret = secret(body)
	s.owner.mu.Unlock()
	s.out.send(header{kind: kindWelcome, code: version, id: self}, nil)
	for err == nil {
		s.out.awaitRoom()
		h, body, err = in.next()
		if err == nil {
			err = s.handle(h, body)
		}
	}
	return err
}

func (s *session) handle(h header, body []byte) error {
	switch h.kind {
	case kindFence:
		s.fence(h.id)
		return nil
	case kindBye:
		return verbs.ErrDisconnected
	}
	s.owner.mu.Lock()
	defer s.owner.mu.Unlock()
	switch {
	case s.ctx.Err() != nil: // a bye says that nothing since the last answer has been noticed
	case h.kind == kindOpen && len(body) == len(secret{}):
		return s.openLocked(h.grant, secret(body))
	case h.kind == kindAskKeys:
		s.sendKeysLocked(s.holds[h.grant], s.rails[h.id])
	case h.kind == kindDone:
		return s.noticeLocked(h)
	case h.kind == kindStopping:
		if held := s.holds[h.grant]; held != nil {
			held.stopping = true
		}
	case h.kind == kindRelease:
		s.releaseLocked(s.holds[h.grant])
	default:
		return violation("a message of kind %d", h.kind)
	}
	return nil
}

func (s *session) openLocked(grant uint64, leaseSecret secret) error {
	o := s.owner
	l := o.leases[leaseSecret]
	if l == nil {
		s.out.send(header{kind: kindRevoke, grant: grant}, nil)
		return nil
	}
	_, held := s.held[l]
	if other := o.admitted[s.secret]; held || s.holds[grant] != nil || (other != nil && other != s) {
		return violation("a second request for the same thing")
	}
	o.admitted[s.secret] = s
	h := &hold{session: s, lease: l, grant: grant}
	s.holds[grant], s.held[l] = h, struct{}{}
	if l.holds == nil {
		l.holds = make(map[*hold]struct{})
	}
	l.holds[h] = struct{}{}
	// The keys go first, so that the initiator does not ask for them.
	for _, r := range s.rails {
		s.sendKeysLocked(h, r)
	}
	s.out.send(header{kind: kindGrant, grant: grant, code: encodeRights(l.ticket.Rights)}, l.layout)
	return nil
}

func (s *session) noticeLocked(done header) error {
	answer := header{kind: kindNoticed, id: done.id}
	right := decodeRights(done.code)
	h := s.holds[done.grant]
	switch {
	case h == nil || h.overdue:
		answer.code = 1
	case right == allRights || right&h.lease.ticket.Rights == 0 || done.size > math.MaxInt:
		return violation("the end of a transfer that its lease does not allow")
	default:
		h.lease.addNoticeLocked(Notice{Right: right, Len: int(done.size)})
	}
	s.out.send(answer, nil)
	return nil
}

// releaseLocked forgets h, which is nil if its grant was refused.
func (s *session) releaseLocked(h *hold) {
	if h == nil {
		return
	}
	h.dropLocked()
	delete(s.holds, h.grant)
	delete(s.held, h.lease)
	if h.overdue {
		s.overdue--
	}
}
