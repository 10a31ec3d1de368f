package softiwarp

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

var errAnswered = errors.New("the request has been answered already")

// A request is an MPA Request that awaits its Reply. It implements verbs.Request.
type request struct {
	provider  Provider
	conn      tcpConn
	accepted  time.Time // by TCP
	handshake mpa.Handshake
	// listenerClass is the traffic class that conn has inherited.
	listenerClass qos.Class

	mu       sync.Mutex
	qp       *qp
	answered bool
}

// Addrs implements verbs.Request.
func (r *request) Addrs() (local, remote netip.AddrPort) {
	return addrOf(r.conn.LocalAddr()), addrOf(r.conn.RemoteAddr())
}

// Began is for verbs.HandshakeBegan.
func (r *request) Began() time.Time { return r.accepted }

// Params implements verbs.Request.
func (r *request) Params() verbs.Params { return paramsOf(r.handshake) }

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
	q.path, err = netinfo.Route(r.provider, verbs.Query{Local: local.Addr(), Remote: remote})
	if err != nil {
		// TCP is connected, so a route exists even if the system will not report it.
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

// markAnswered reports whether the caller is the first to answer the request.
func (r *request) markAnswered() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	first := !r.answered
	r.answered = true
	return first
}

// newReply returns a Reply with the same revision and form as the Request.
func (r *request) newReply(privateData []byte) mpa.Handshake {
	return mpa.Handshake{
		Reply:       true,
		CRC:         r.handshake.CRC || !r.provider.config.DisableCRC,
		Revision:    min(max(r.handshake.Revision, 1), 2),
		Enhanced:    r.handshake.Enhanced,
		PrivateData: privateData,
	}
}

// encodeReject returns the Reply that rejects the request.
func (r *request) encodeReject(privateData []byte) []byte {
	reply := r.newReply(privateData)
	reply.Reject = true
	return reply.Append(nil)
}

// Reject implements verbs.Request.
func (r *request) Reject(privateData []byte) error {
	if err := verbs.CheckSize("private data", len(privateData), maxPrivateData); err != nil {
		return err
	}
	if r.markAnswered() {
		// The socket is empty, so the write does not block. It fails only if the peer
		// has gone, and then needs no answer.
		_, _ = r.conn.Write(r.encodeReject(privateData))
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
		if !r.markAnswered() {
			return errAnswered
		}
		err := q.runHandshake(ctx, func(ctx context.Context) error { return r.accept(ctx, q, p) })
		if err != nil && !q.isOpen.Load() {
			r.conn.Close()
		}
		return err
	})
}

// negotiate returns the Reply that accepts the request, and the settings that result.
func (r *request) negotiate(p verbs.Params) (mpa.Handshake, negotiated) {
	req := &r.handshake
	peer := r.Params()
	reply := r.newReply(p.PrivateData)
	n := negotiated{
		useCRC:     reply.CRC,
		ord:        min(clampDepth(p.InitiatorDepth), peer.ResponderDepth),
		ird:        min(clampDepth(p.ResponderDepth), peer.InitiatorDepth),
		ordAssumed: !req.Enhanced || req.IRD == mpa.Unnegotiated,
		maybeSIW:   !req.PeerToPeer,
	}
	if req.PeerToPeer {
		reply.PeerToPeer = true
		reply.RTR = chooseRTR(req.RTR)
	}
	if reply.RTR == mpa.ReadRTR && n.ird == 0 {
		n.ird = 1 // for the ready-to-receive message
	}
	reply.IRD, reply.ORD = uint16(n.ird), uint16(n.ord)
	if req.ORD == mpa.Unnegotiated {
		reply.IRD = mpa.Unnegotiated
	}
	if req.IRD == mpa.Unnegotiated {
		reply.ORD = mpa.Unnegotiated
	}
	return reply, n
}

// accept sends the Reply and opens q. If a ready-to-receive message was negotiated,
// it waits for that first.
func (r *request) accept(ctx context.Context, q *qp, p verbs.Params) error {
	reply, n := r.negotiate(p)
	err := ctx.Err()
	if err != nil {
		return err
	}
	syn, err := r.chooseClass(q.options.Class)
	if err != nil {
		return err
	}
	n.peerClass, n.synClock = syn.class, syn.clock
	n.mayHideProxy = r.conn.mayHideProxy()
	q.handshakeStep = "the MPA Reply"
	// The socket is empty, so the write does not block.
	if _, err := r.conn.Write(reply.Append(nil)); err != nil {
		return socketError(err)
	}
	conn, err := q.prepareConn(r.conn)
	if err != nil {
		return err
	}
	var first []byte
	if reply.PeerToPeer {
		err = interruptible(ctx, conn, func() (err error) {
			first, err = readFirstFPDU(conn)
			return err
		})
		if err != nil {
			conn.Close()
			return socketError(err)
		}
	}

	// Holding rx.mu keeps Poll from reading until the first FPDU has been handled.
	q.rx.mu.Lock()
	defer q.rx.mu.Unlock()
	if reply.RTR&mpa.SendRTR != 0 {
		q.rx.first = firstIsSendRTR
	}
	err = q.open(conn, n, func() {
		if !reply.PeerToPeer {
			q.holdOutput()
		}
	})
	if err != nil {
		return err
	}
	q.received.Add(uint64(len(first)))
	err = q.consume(first)
	q.finishRead(err)
	return err
}

// chooseClass sets the connection's traffic class to class. If that has no DSCP, it
// uses the class of the peer's SYN. It returns what the SYN says in either case.
func (r *request) chooseClass(class qos.Class) (syn savedSYN, err error) {
	if r.conn.socket == nil {
		return syn, nil
	}
	err = withFD(r.conn.raw(), func(fd uintptr) error {
		syn = readSYN(fd)
		if class.DSCP() == 0 {
			class = syn.class
		}
		if class.DSCP() == r.listenerClass.DSCP() || class.DSCP() == 0 {
			return nil
		}
		return applyClass(fd, r.conn.isIPv6(), class)
	})
	return syn, err
}

// readFirstFPDU reads an FPDU, or the start of a large one.
func readFirstFPDU(r io.Reader) ([]byte, error) {
	b := make([]byte, smallFPDU)
	n, err := io.ReadAtLeast(r, b, mpa.FPDULen(ddp.TaggedLen))
	size := min(mpa.FPDULen(mpa.ULPDULen(b)), len(b))
	if err == nil && n < size {
		_, err = io.ReadFull(r, b[n:size])
		n = size
	}
	if err == io.ErrUnexpectedEOF {
		err = io.EOF
	}
	return b[:n], err
}

// Relayed implements verbs.RelayedRequest.
func (r *request) Relayed() bool { return r.conn.mayHideProxy() }
