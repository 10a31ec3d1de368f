//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// NewQP implements verbs.Provider.
func (p *Provider) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	if err := cfg.Timers.Validate(); err != nil {
		return nil, err
	}
	d, err := p.acquireDeviceFor(ctx, path)
	if err != nil {
		return nil, verbs.AtStage(verbs.StageAddress, err)
	}
	defer d.release()
	id, err := p.resolve(ctx, d, path, ffi.PortSpaceTCP, cfg.Options)
	if err != nil {
		return nil, err
	}
	var q *queuePair
	err = cfg.Trace.Run(verbs.StageQP, func() (err error) {
		q, err = p.newQueuePair(id, cfg)
		if err != nil {
			return err
		}
		if err := q.takeID(id); err != nil {
			_ = q.Close()
			return err
		}
		q.mu.Lock()
		defer q.mu.Unlock()
		if !q.failed() {
			p.describeDialLocked(q, path)
		}
		return nil
	})
	if err != nil {
		id.destroy()
		return nil, err
	}
	return q, nil
}

// acquireDeviceFor returns a reference to the device on which path begins.
func (p *Provider) acquireDeviceFor(ctx context.Context, path provider.Path) (*device, error) {
	port, err := p.sourcePort(path)
	if err != nil {
		return nil, err
	}
	if p.fabric != nil && path.InfiniBand != nil {
		if err := p.fabric.Check(ctx, path); err != nil {
			return nil, err
		}
	}
	return acquireDeviceContext(ctx, port, path.Local)
}

// describeDialLocked fills in what is known of a connection before its handshake.
// It needs q.mu.
func (p *Provider) describeDialLocked(q *queuePair, path provider.Path) {
	info := &q.info
	local, _ := q.id.addrs()
	info.Local = withZone(local, path.Local.Zone())
	info.Remote = path.Remote
	info.Path = path
	info.Path.Provider = p
	info.Path.Device, info.Path.Port = q.dev.currentName(), int(q.id.raw.Port)
	p.describeRoute(&info.Path, q.id)
	if p.network == InfiniBand {
		info.SuggestedAckTimeout = qos.Timeout(qos.AckExponent(q.id.path().Lifetime))
	}
	if why := q.dev.quirks.whyNoFlowLabel; why != "" && path.FlowLabel != 0 && p.network != InfiniBand {
		info.Unapplied = append(info.Unapplied, "Path.FlowLabel is not in force: "+why)
	}

	class := q.options.Class
	var whyNot string
	switch record := p.explicitPath(path); {
	case record == nil:
		_, whyNot = typeOfService(class, p.network, &q.dev.quirks, path.Local.Is4())
	case record.QoSClass != class.QoSClass():
		whyNot = fmt.Sprintf("the path was chosen for QoS class %d", record.QoSClass)
	}
	q.reportClassLocked(whyNot)
}

// Connect implements verbs.ActiveQP.
func (q *queuePair) Connect(ctx context.Context, p verbs.Params) (answer verbs.Params, err error) {
	if err := verbs.CheckSize("private data", len(p.PrivateData), q.traits.MaxConnectData); err != nil {
		return verbs.Params{}, verbs.AtStage(verbs.StageConnect, err)
	}
	p = clampDepths(p, &q.dev.limits, q.dev.iwarp)
	began := time.Now()
	err = q.runHandshake(ctx, verbs.StageConnect, func(ctx context.Context) error {
		if err := q.ifRunning(func() error { return q.sendRequestLocked(p) }); err != nil {
			return err
		}
		if q.dev.quirks.usesKernelSocket && q.options.PortOpen != nil {
			go reportPortOpen(q.connectCall, q.id, q.options.PortOpen)
		}
		reply, err := q.id.await(ctx)
		if err != nil {
			return q.explainNoAnswer(ctx, err, time.Since(began))
		}
		answer = answerParams(reply, q.dev.iwarp, q.dev.quirks.cm, p)
		return q.establish(p, answer)
	})
	if errors.Is(err, verbs.ErrUnreachable) {
		q.dev.routes.forget(q.Info().Remote)
	}
	return answer, err
}

// slowConnectCall is far longer than rdma_connect takes when it has nothing to wait for.
const slowConnectCall = 250 * time.Millisecond

// explainNoAnswer adds what is known to err, which ended the wait for the answer to a request.
func (q *queuePair) explainNoAnswer(ctx context.Context, err error, waited time.Duration) error {
	if path := q.Info().Path; path.Provider.Network() == RoCE {
		return learnPeerMTU(err, path.Remote.Addr(), path.MTU.Value)
	}
	if q.connectCall == nil || waited < slowConnectCall || !errors.Is(err, context.Cause(ctx)) {
		return err
	}
	select {
	case <-q.connectCall.done:
		return err
	default:
	}
	// If iwpmd runs on this host, iw_cm_map has it ask the peer's, and waits 10 s for that.
	detail := "iwpmd is waiting for the peer's port mapper, which takes 10s if there is none; " +
		"run iwpmd there and open UDP port 3935, or raise FailureTimeout"
	if q.dev.quirks.cm.connectsInCall {
		detail = "TCP has not connected, or iwpmd is waiting for the peer's port mapper on UDP port 3935"
	}
	return &verbs.WaitError{Err: err, Detail: detail}
}

// reportPortOpen calls portOpen if call succeeds. siw returns from rdma_connect once it
// has made its TCP connection.
func reportPortOpen(call *backgroundConnect, id *cmID, portOpen func(netip.AddrPort)) {
	<-call.done
	select {
	case <-id.ended:
	default:
		portOpen(netip.AddrPort{})
	}
}

// sendRequestLocked sends the connection request. It needs q.mu.
func (q *queuePair) sendRequestLocked(p verbs.Params) error {
	if q.handshakeStarted || q.id == nil {
		return errors.New("the queue pair has already been connected")
	}
	q.handshakeStarted = true
	param := q.connParam(p)
	q.id.expect(connecting)
	if q.dev.quirks.connectBlocks {
		q.connectCall = q.id.connectInBackground(param)
		return nil
	}
	if q.info.Path.Provider.Network() == RoCE {
		param.FlowControl = 1 // lets the listener reject the MTU: see refuseLargeMTU
	}
	switch errno := ffi.Connect(q.id.raw, param); {
	case errno == 0:
		return nil
	case q.dev.refusesCalls(errno):
		return q.dev.callError("rdma_connect", errno)
	case errno == syscall.ENETUNREACH, errno == syscall.EHOSTUNREACH, errno == syscall.ETIMEDOUT:
		return resolutionError(errno) // RoCE looks up the route again
	case errno == syscall.ENOENT, errno == syscall.EINVAL: // cm_init_av_by_path
		return fmt.Errorf("%w: the port has lost its GID or its partition key", verbs.ErrStalePath)
	default:
		return q.dev.callError("rdma_connect", errno)
	}
}

// establish completes a handshake that the peer has accepted.
func (q *queuePair) establish(asked, answer verbs.Params) error {
	if q.connectCall != nil { // this goroutine set it
		<-q.connectCall.done
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.info.InitiatorDepth = min(asked.InitiatorDepth, answer.ResponderDepth)
	q.info.ResponderDepth = answer.InitiatorDepth
	// On iWARP the kernel has already made the queue pair ready.
	if !q.dev.iwarp {
		if err := q.confirmLocked(); err != nil {
			return err
		}
	}
	q.openLocked(dialer)
	return nil
}

// confirmLocked makes the queue pair ready, and sends the last message of an
// InfiniBand or RoCE handshake. It needs q.mu.
func (q *queuePair) confirmLocked() error {
	if q.failed() {
		return q.err()
	}
	q.info.ResponderDepth = min(q.info.ResponderDepth, int(q.dev.limits.MaxResponder))
	if q.info.Path.Provider.Network() == RoCE && q.options.Class != qos.DefaultClass {
		q.info.PeerClass = q.options.Class // the peer uses the dialer's class unless it has its own
	}
	// The queue pair's access rights depend on the answer, so they are set again.
	if err := q.dev.transition(q.qp, q.id, ffi.StateInit, nil); err != nil {
		return err
	}
	if _, err := q.makeReadyLocked(nil); err != nil {
		return err
	}
	switch errno := ffi.Establish(q.id.raw); {
	case errno == 0:
		return nil
	case errno == syscall.EINVAL && !q.dev.removed(): // a rejection has just arrived
		return errPeerGaveUp
	default:
		return q.dev.callError("rdma_establish", errno)
	}
}

// tcpConnectError describes an iWARP device's failure to make a TCP connection.
func (d *device) tcpConnectError(errno syscall.Errno) error {
	switch errno {
	case syscall.ECONNREFUSED:
		return &verbs.RejectError{Reason: verbs.RejectNoListener}
	case syscall.ECONNRESET, syscall.EPIPE:
		return errRejectedOrClosed()
	case syscall.EADDRINUSE:
		return portClashError(errno)
	case syscall.EADDRNOTAVAIL:
		return verbs.Transient(fmt.Errorf("the source address has gone, or %w", verbs.NoFreePort(errno)))
	case syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH, syscall.ENETDOWN:
		return unreachable(errno)
	}
	return d.callError("rdma_connect", errno)
}
