package softiwarp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
	"github.com/rdmaconn/rdmaconn/provider"
)

// terminateWait is how long a dialer that refuses a Reply waits for the peer to
// hang up.
const terminateWait = 100 * time.Millisecond

// An activeQP is the queue pair of an MPA initiator.
type activeQP struct{ *qp }

// NewQP implements verbs.Provider.
func (p Provider) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	err := cfg.Trace.Run(verbs.StageRoute, func() error {
		if err := ctx.Err(); err != nil {
			return err
		}
		_, err := netinfo.Detour(path)
		return err
	})
	if err != nil {
		return nil, err
	}
	var q *qp
	err = cfg.Trace.Run(verbs.StageQP, func() (err error) {
		q, err = p.newQP(cfg)
		return err
	})
	if err != nil {
		return nil, err
	}
	q.path = path
	return activeQP{q}, nil
}

// Connect implements verbs.ActiveQP.
func (q activeQP) Connect(ctx context.Context, p verbs.Params) (answer verbs.Params, err error) {
	err = q.options.Trace.Run(verbs.StageConnect, func() error {
		if err := verbs.CheckSize("private data", len(p.PrivateData), maxPrivateData); err != nil {
			return err
		}
		return q.during(ctx, func(ctx context.Context) (err error) {
			answer, err = q.connect(ctx, p)
			return err
		})
	})
	return answer, err
}

func (q activeQP) connect(ctx context.Context, p verbs.Params) (verbs.Params, error) {
	q.awaited = "to TCP's SYN"
	c, err := q.dial(ctx)
	if err != nil {
		return verbs.Params{}, dialError(err)
	}
	q.awaited = "to the MPA Request"
	request := mpa.Handshake{
		CRC: !q.provider.config.DisableCRC, Revision: 1, PrivateData: p.PrivateData,
		IRD: uint16(clampDepth(p.ResponderDepth)), ORD: uint16(clampDepth(p.InitiatorDepth)),
	}
	if q.provider.config.MPARevision != 1 {
		request.Revision, request.Enhanced, request.PeerToPeer, request.RTR = 2, true, true, mpa.AnyRTR
	}
	// An empty socket takes this at once.
	if _, err := c.Write(request.Append(nil)); err != nil {
		c.Close()
		return verbs.Params{}, replyError(err)
	}
	l, err := q.newLink(c)
	if err != nil {
		return verbs.Params{}, err
	}
	var reply mpa.Handshake
	err = interruptible(ctx, l, func() (err error) {
		reply, err = readHandshake(l, true)
		return err
	})
	t, fault := agree(request, reply)
	switch {
	case errors.Is(err, mpa.ErrMalformed):
		t.useCRC, fault = request.CRC, badHandshake("no Reply, and perhaps does not speak iWARP: %v", err)
	case err != nil:
		l.Close()
		return verbs.Params{}, replyError(err)
	case reply.Reject:
		l.Close()
		return verbs.Params{}, rejection(request, reply)
	}
	if fault != nil {
		// The peer learns of the failure from the close if it misses this.
		_ = hangUp(l, fault.frame(t.useCRC), terminateWait)
		return verbs.Params{}, fault
	}
	return paramsOf(reply), q.open(l, t, func() { q.announce(reply) })
}

// labelled reports whether connections on path carry a flow label of its choice.
func labelled(path provider.Path) bool {
	return canSetFlowLabel && path.FlowLabel != 0 && path.Remote.Addr().Is6()
}

// dial opens TCP along the queue pair's path.
func (q activeQP) dial(ctx context.Context) (*net.TCPConn, error) {
	path := q.path
	d := net.Dialer{KeepAlive: -1, Control: func(network, _ string, raw syscall.RawConn) error {
		return withFD(raw, func(fd uintptr) error {
			if err := q.provider.config.configure(fd, network == "tcp6", q.options.Class); err != nil {
				return err
			}
			if err := netinfo.Pin(fd, path); err != nil {
				return err
			}
			deferPortChoice(fd)
			if labelled(path) {
				return connectWithLabel(fd, path)
			}
			return nil
		})
	}}
	if labelled(path) {
		// DialTCP binds even to no address, which a connecting socket refuses.
		c, err := d.DialContext(ctx, "tcp", path.Remote.String())
		tcp, _ := c.(*net.TCPConn)
		return tcp, err
	}
	var local netip.AddrPort
	if path.Local.IsValid() {
		local = netip.AddrPortFrom(path.Local, 0)
	}
	return d.DialTCP(ctx, "tcp", local, path.Remote)
}

func dialError(err error) error {
	switch cause := bare(err); {
	case errors.Is(err, errRefused):
		return &verbs.RejectError{Reason: verbs.RejectNoListener}
	case errors.Is(err, errAddrNotAvailable) && failedIn(err, "bind"):
		return fmt.Errorf("%w: this host no longer has its source address", verbs.ErrStalePath)
	case isReset(err):
		return replyError(err)
	case errors.Is(err, errHostUnreachable), errors.Is(err, errNetUnreachable), errors.Is(err, errNetDown),
		errors.Is(err, errHostDown), errors.Is(err, errTimedOut):
		return fmt.Errorf("%w: %s", verbs.ErrUnreachable, cause.Error())
	default:
		return cause
	}
}

func failedIn(err error, call string) bool {
	e, ok := errors.AsType[*os.SyscallError](err)
	return ok && e.Syscall == call
}

// A hangUpError is a peer's closing the connection in place of a Reply.
type hangUpError struct{}

func (hangUpError) Error() string {
	return verbs.ErrDisconnected.Error() + " without an MPA Reply: it may have stopped listening, " +
		"speak only MPA revision 1, or not speak iWARP"
}

func (hangUpError) Unwrap() []error { return []error{verbs.ErrDisconnected, syscall.ECONNREFUSED} }

func replyError(err error) error {
	if errors.Is(err, io.EOF) || isReset(err) {
		return hangUpError{}
	}
	return socketError(err)
}

func rejection(request, reply mpa.Handshake) error {
	err := &verbs.RejectError{Reason: verbs.RejectApplication, Data: reply.PrivateData}
	if reply.Revision < request.Revision {
		return fmt.Errorf("%w; the peer speaks MPA revision %d, and may need MPARevision set to that", err, reply.Revision)
	}
	return err
}

// agree checks that reply answers request.
func agree(request, reply mpa.Handshake) (terms, *terminateError) {
	t := terms{
		useCRC: request.CRC || reply.CRC, ord: int(request.ORD), ird: int(request.IRD),
		assumed:  !reply.Enhanced || reply.IRD == mpa.Unnegotiated,
		maybeSIW: !reply.PeerToPeer || reply.RTR&mpa.WriteRTR != 0,
	}
	switch {
	case reply.Markers:
		return t, badHandshake("a demand for MPA markers, which are not supported")
	case reply.Revision == 0 || reply.Revision > request.Revision:
		return t, badHandshake("MPA revision %d in answer to %d", reply.Revision, request.Revision)
	case !reply.Enhanced:
		return t, nil
	case reply.PeerToPeer && reply.RTR == 0:
		return t, violation(rdmap.NoMatchingRTR, "a peer-to-peer Reply that names no ready-to-receive message")
	case reply.ORD == mpa.Unnegotiated:
	case reply.ORD > maxReadDepth:
		return t, violation(rdmap.InsufficientIRD, "a read depth of %d, over the limit of %d", reply.ORD, maxReadDepth)
	default:
		t.ird = int(reply.ORD)
	}
	t.ord = min(t.ord, int(reply.IRD))
	return t, nil
}

// announce sends the first FPDU, for which the responder waits. Where no
// ready-to-receive message was agreed, an empty Write does that job too.
func (q *qp) announce(reply mpa.Handshake) {
	t := &q.tx
	switch {
	case !reply.PeerToPeer || reply.RTR&mpa.WriteRTR != 0:
		t.probeDue = true
		// This is what siw chooses, and a responder of ours does not.
		q.nudge(firstNudge)
	case reply.RTR&mpa.SendRTR != 0:
		t.works.push(work{op: verbs.OpSend})
	default:
		t.works.push(work{op: verbs.OpRead, read: true, key: emptySTag})
		q.expectResponse(nil)
	}
	q.pump()
}
