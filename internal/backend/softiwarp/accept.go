package softiwarp

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A request is an MPA Request that awaits its Reply.
type request struct {
	provider Provider
	conn     *net.TCPConn
	hello    mpa.Handshake
	// class is the listener's, which conn has inherited.
	class qos.Class

	mu       sync.Mutex
	qp       *qp
	answered bool
}

// Addrs implements verbs.Request.
func (r *request) Addrs() (local, remote netip.AddrPort) {
	return addrOf(r.conn.LocalAddr()), addrOf(r.conn.RemoteAddr())
}

// Params implements verbs.Request.
func (r *request) Params() verbs.Params { return paramsOf(r.hello) }

var errAnswered = errors.New("the request has been answered already")

// NewQP implements verbs.Request.
func (r *request) NewQP(cfg verbs.QPConfig) (verbs.QP, error) {
	var q *qp
	err := cfg.Trace.Run(verbs.StageQP, func() (err error) {
		q, err = r.provider.newQP(cfg)
		return err
	})
	if err != nil {
		return nil, err
	}
	local, remote := r.Addrs()
	if q.path, err = netinfo.Route(r.provider, verbs.Query{Local: local.Addr(), Remote: remote}); err != nil {
		// TCP has found its way, even if the system will not say which.
		q.path = provider.Path{Provider: r.provider, Local: local.Addr(), Remote: remote}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.answered {
		return nil, errAnswered
	}
	r.qp = q
	return q, nil
}

// claim reports whether the caller is the first to answer.
func (r *request) claim() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	first := !r.answered
	r.answered = true
	return first
}

// reply returns a Reply in the Request's own dialect.
func (r *request) reply(privateData []byte) mpa.Handshake {
	return mpa.Handshake{
		Reply: true, CRC: r.hello.CRC || !r.provider.config.DisableCRC,
		Revision: min(max(r.hello.Revision, 1), 2), Enhanced: r.hello.Enhanced, PrivateData: privateData,
	}
}

func (r *request) refusal(privateData []byte) []byte {
	h := r.reply(privateData)
	h.Reject = true
	return h.Append(nil)
}

// Reject implements verbs.Request.
func (r *request) Reject(privateData []byte) error {
	if err := verbs.CheckSize("private data", len(privateData), maxPrivateData); err != nil {
		return err
	}
	if r.claim() {
		// An empty socket takes this at once, and a peer that has gone needs no answer.
		_, _ = r.conn.Write(r.refusal(privateData))
		r.conn.Close()
	}
	return nil
}

// Accept implements verbs.Request.
func (r *request) Accept(ctx context.Context, p verbs.Params) error {
	r.mu.Lock()
	q := r.qp
	r.mu.Unlock()
	if q == nil {
		return errors.New("cannot accept a request that has no queue pair")
	}
	return q.options.Trace.Run(verbs.StageAccept, func() error {
		if err := verbs.CheckSize("private data", len(p.PrivateData), maxPrivateData); err != nil {
			return err
		}
		if !r.claim() {
			return errAnswered
		}
		err := q.during(ctx, func(ctx context.Context) error { return r.accept(ctx, q, p) })
		if err != nil && !q.isOpen.Load() {
			r.conn.Close()
		}
		return err
	})
}

// chooseRTR picks one of the ready-to-receive messages offered. To an offer of
// all three it answers Send, which siw never does, and so spares an initiator
// of ours its nudges. With nothing to choose from, RFC 6581 has the responder
// name one that it supports.
func chooseRTR(offered mpa.RTR) mpa.RTR {
	switch {
	case offered == mpa.AnyRTR || offered == mpa.SendRTR:
		return mpa.SendRTR
	case offered&mpa.WriteRTR == 0 && offered != 0:
		return mpa.ReadRTR
	}
	return mpa.WriteRTR
}

// answer returns the Reply that accepts the request, and what it settles.
func (r *request) answer(p verbs.Params) (mpa.Handshake, terms) {
	asked, reply := r.Params(), r.reply(p.PrivateData)
	t := terms{
		useCRC: reply.CRC,
		ord:    min(clampDepth(p.InitiatorDepth), asked.ResponderDepth),
		ird:    min(clampDepth(p.ResponderDepth), asked.InitiatorDepth),

		assumed:  !r.hello.Enhanced || r.hello.IRD == mpa.Unnegotiated,
		maybeSIW: !r.hello.PeerToPeer,
	}
	reply.IRD, reply.ORD = uint16(t.ird), uint16(t.ord)
	if reply.PeerToPeer = r.hello.PeerToPeer; reply.PeerToPeer {
		reply.RTR = chooseRTR(r.hello.RTR)
	}
	if reply.RTR == mpa.ReadRTR && t.ird == 0 {
		t.ird, reply.IRD = 1, 1
	}
	if r.hello.ORD == mpa.Unnegotiated {
		reply.IRD = mpa.Unnegotiated
	}
	if r.hello.IRD == mpa.Unnegotiated {
		reply.ORD = mpa.Unnegotiated
	}
	return reply, t
}

func (r *request) accept(ctx context.Context, q *qp, p verbs.Params) error {
	reply, t := r.answer(p)
	err := ctx.Err()
	if err != nil {
		return err
	}
	if t.peerClass, err = r.applyClass(q.options.Class); err != nil {
		return err
	}
	q.awaited = "to the MPA Reply"
	// An empty socket takes this at once.
	if _, err := r.conn.Write(reply.Append(nil)); err != nil {
		return socketError(err)
	}
	l, err := q.newLink(r.conn)
	if err != nil {
		return err
	}
	var first []byte
	if reply.PeerToPeer {
		err = interruptible(ctx, l, func() (err error) {
			first, err = readFirstFrame(l)
			return err
		})
	}
	if err != nil {
		l.Close()
		return socketError(err)
	}

	// Nothing else is read until the first frame has been dealt with.
	q.rx.mu.Lock()
	defer q.rx.mu.Unlock()
	q.rx.sendRTR = reply.RTR == mpa.SendRTR
	err = q.open(l, t, func() {
		if !reply.PeerToPeer {
			q.holdOutput()
		}
	})
	if err == nil {
		err = q.consume(first)
		q.settle(err)
	}
	return err
}

// applyClass gives the connection its class or, if it has none, the class of
// the peer's SYN, which it returns.
func (r *request) applyClass(class qos.Class) (peer qos.Class, err error) {
	raw, err := r.conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	err = withFD(raw, func(fd uintptr) error {
		if peer = classOfSYN(fd); class.DSCP() == 0 {
			class = peer
		}
		if class.DSCP() == r.class.DSCP() || class.DSCP() == 0 {
			return nil
		}
		local, _ := r.Addrs()
		return setClass(fd, local.Addr().Is6(), class)
	})
	return peer, err
}

// readFirstFrame reads an FPDU, or the start of a large one.
func readFirstFrame(r io.Reader) ([]byte, error) {
	b := make([]byte, smallFrame)
	n, err := io.ReadAtLeast(r, b, mpa.FPDULen(ddp.TaggedLen))
	if size := min(mpa.FPDULen(mpa.ULPDULen(b)), len(b)); err == nil && n < size {
		_, err = io.ReadFull(r, b[n:size])
		n = size
	}
	if err == io.ErrUnexpectedEOF {
		err = io.EOF
	}
	return b[:n], err
}
