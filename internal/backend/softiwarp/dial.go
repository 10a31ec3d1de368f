package softiwarp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
	"github.com/rdmaconn/rdmaconn/provider"
)

// terminateWait is how long an initiator that refuses a Reply waits for the peer
// to close the connection.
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
		return verbs.ExplainShortage(err)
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
		return q.runHandshake(ctx, func(ctx context.Context) (err error) {
			answer, err = q.connect(ctx, p)
			return err
		})
	})
	return answer, err
}

// connect dials TCP, exchanges the Request and the Reply, and opens q.
func (q activeQP) connect(ctx context.Context, p verbs.Params) (verbs.Params, error) {
	q.handshakeStep = "TCP's SYN"
	c, err := q.dialListener(ctx)
	if err != nil {
		return verbs.Params{}, err
	}
	connected := time.Now()
	q.handshakeStep = "the MPA Request"
	req := q.provider.config.newRequest(p)
	if q.options.MayBePlain {
		endLine(&req)
	}
	// The socket is empty, so the write does not block.
	if _, err := c.Write(req.Append(nil)); err != nil {
		c.Close()
		return verbs.Params{}, replyError(err)
	}
	if q.options.PortOpen != nil {
		q.options.PortOpen(c.LocalAddr().(*net.TCPAddr).AddrPort())
	}
	conn, err := q.prepareConn(newTCPConn(c))
	if err != nil {
		return verbs.Params{}, err
	}
	// As on an adapter, the application sees the port that it dialed and not a mapped one.
	conn.info.Remote = netip.AddrPortFrom(conn.info.Remote.Addr(), q.path.Remote.Port())
	var reply mpa.Handshake
	var received bytes.Buffer
	err = interruptible(ctx, conn, func() (err error) {
		reply, err = readHandshake(io.TeeReader(conn, &received), true)
		return err
	})
	n, fault := checkReply(req, reply)
	switch {
	case errors.Is(err, mpa.ErrMalformed):
		n.useCRC = req.CRC
		fault = notAReply(received.Bytes(), err)
		if q.options.MayBePlain && isOtherProtocol(received.Bytes()) {
			conn.Close() // a Terminate would only be more for that server to misread
			return verbs.Params{}, otherProtocolError(received.Bytes())
		}
	case errors.Is(err, context.Canceled) && errors.Is(context.Cause(ctx), verbs.ErrPlainServer):
		conn.Close() // it is not siw, and may serve no other client while this one is open
		return verbs.Params{}, err
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		closeAfterReply(conn, &received, connected.Add(min(q.options.Timeout()/2, maxAbandonedWait)))
		return verbs.Params{}, err
	case err != nil:
		conn.Close()
		return verbs.Params{}, replyError(err)
	case reply.Reject:
		conn.Close()
		return verbs.Params{}, rejectError(req, reply)
	}
	if fault != nil {
		// If the Terminate is lost, the peer still sees the connection close.
		_ = sendAndClose(conn, fault.fpdu(n.useCRC), terminateWait)
		return verbs.Params{}, markOtherProtocol(fault, received.Bytes())
	}
	err = q.open(conn, n, func() { q.sendReadyToReceive(reply) })
	return paramsOf(reply), err
}

// notAReply describes what the peer sent in place of a Reply, which err rejected.
func notAReply(received []byte, err error) *terminateError {
	if bytes.HasPrefix(received, []byte("HTTP/")) {
		return badHandshake("%q, so the port has an HTTP server and no RDMA listener", received)
	}
	return badHandshake("no Reply, and perhaps does not speak iWARP: %v", err)
}

// newRequest returns the MPA Request that asks for p.
func (c Config) newRequest(p verbs.Params) mpa.Handshake {
	req := mpa.Handshake{
		CRC:         !c.DisableCRC,
		Revision:    1,
		IRD:         uint16(clampDepth(p.ResponderDepth)),
		ORD:         uint16(clampDepth(p.InitiatorDepth)),
		PrivateData: p.PrivateData,
	}
	if c.MPARevision != 1 {
		req.Revision = 2
		req.Enhanced = true
		req.PeerToPeer = true
		req.RTR = mpa.AnyRTR
	}
	return req
}

// checkReply checks that reply answers req, and returns the settings that result.
func checkReply(req, reply mpa.Handshake) (negotiated, *terminateError) {
	n := negotiated{
		useCRC:         req.CRC || reply.CRC,
		ord:            int(req.ORD),
		ird:            int(req.IRD),
		ordAssumed:     !reply.Enhanced || reply.IRD == mpa.Unnegotiated,
		maybeSIW:       !reply.PeerToPeer || reply.RTR&mpa.WriteRTR != 0,
		initiator:      true,
		answersNotices: reply.PeerToPeer && reply.RTR == noticesRTR,
	}
	switch {
	case reply.Markers:
		return n, badHandshake("a demand for MPA markers, which are not supported")
	case reply.Revision == 0 || reply.Revision > req.Revision:
		return n, badHandshake("MPA revision %d in answer to %d", reply.Revision, req.Revision)
	case !reply.Enhanced:
		return n, nil
	case reply.PeerToPeer && reply.RTR == 0:
		return n, violation(rdmap.NoMatchingRTR, "a peer-to-peer Reply that names no ready-to-receive message")
	case reply.ORD == mpa.Unnegotiated: // the IRD stays as it was requested
	case reply.ORD > maxReadDepth:
		return n, violation(rdmap.InsufficientIRD, "a read depth of %d, over the limit of %d", reply.ORD, maxReadDepth)
	default:
		n.ird = int(reply.ORD)
	}
	n.ord = min(n.ord, int(reply.IRD))
	return n, nil
}

// usesFlowLabel reports whether connections on path carry its IPv6 flow label.
func usesFlowLabel(path provider.Path) bool {
	return canSetFlowLabel && path.FlowLabel != 0 && path.Remote.Addr().Is6()
}

// followPath gives a socket the queue pair's traffic class and interface.
func (q activeQP) followPath(_, _ string, raw syscall.RawConn) error {
	return withFD(raw, func(fd uintptr) error {
		if err := applyClass(fd, q.path.Remote.Addr().Unmap().Is6(), q.options.Class); err != nil {
			return err
		}
		return netinfo.Pin(fd, q.path)
	})
}

// dialTCP opens a TCP connection along the queue pair's path, between the given ports.
// If sourcePort is zero, the system chooses it.
func (q activeQP) dialTCP(ctx context.Context, sourcePort, port uint16) (*net.TCPConn, error) {
	path := q.path
	path.Local = netinfo.NumberZone(path.Local)
	path.Remote = netip.AddrPortFrom(netinfo.NumberZone(path.Remote.Addr()), port)
	var guard connectGuard
	guarded, stop := guard.context(ctx)
	defer stop()
	d := net.Dialer{KeepAlive: -1, Control: func(network, address string, raw syscall.RawConn) error {
		if err := guard.watch(raw); err != nil {
			return err
		}
		if err := q.followPath(network, address, raw); err != nil {
			return err
		}
		// The user sees the zone by its name, and not by its number.
		remote := netip.AddrPortFrom(q.path.Remote.Addr(), port)
		if err := q.options.Control.Apply(ctx, network, remote.String(), raw); err != nil {
			return err
		}
		return withFD(raw, func(fd uintptr) error {
			if err := q.provider.config.applyToSocket(fd); err != nil {
				return err
			}
			deferPortChoice(fd)
			evenSegments(fd, path)
			if usesFlowLabel(path) {
				return connectWithLabel(fd, path, sourcePort)
			}
			return nil
		})
	}}
	if usesFlowLabel(path) || (!path.Local.IsValid() && sourcePort == 0) {
		// DialTCP calls bind even without a local address. That would fail if connectWithLabel
		// has begun to connect the socket, or if Control has bound it.
		c, err := d.DialContext(guarded, "tcp", path.Remote.String())
		tcp, _ := c.(*net.TCPConn)
		return tcp, err
	}
	return d.DialTCP(guarded, "tcp", netip.AddrPortFrom(path.Local, sourcePort), path.Remote)
}

// A noReplyError says that the peer closed the connection without a Reply.
type noReplyError struct{}

func (noReplyError) Error() string {
	return verbs.ErrDisconnected.Error() + " without an MPA Reply: it may have stopped listening, " +
		"speak only MPA revision 1, or not speak iWARP"
}

func (noReplyError) Unwrap() []error {
	return []error{verbs.ErrDisconnected, syscall.ECONNREFUSED, verbs.ErrHungUp}
}

// replyError translates a failure of the socket before the Reply has arrived.
func replyError(err error) error {
	if errors.Is(err, io.EOF) || isReset(err) {
		return noReplyError{}
	}
	return socketError(err)
}

// rejectError returns the error for a Reply that rejects req.
func rejectError(req, reply mpa.Handshake) error {
	err := &verbs.RejectError{Reason: verbs.RejectApplication, Data: reply.PrivateData}
	if reply.Revision < req.Revision {
		return fmt.Errorf("%w; the peer speaks MPA revision %d, and may need MPARevision set to that",
			err, reply.Revision)
	}
	return err
}
