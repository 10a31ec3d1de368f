//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A request implements verbs.Request.
type request struct {
	listener      *listener
	local, remote netip.AddrPort
	params        verbs.Params
	// flowControl is the flag of that name in an InfiniBand or RoCE request.
	flowControl bool

	mu sync.Mutex
	id *cmID // nil once answered
	qp *queuePair
}

func (r *request) Addrs() (local, remote netip.AddrPort) { return r.local, r.remote }
func (r *request) Params() verbs.Params                  { return r.params }
func (r *request) Device() string                        { return r.listener.dev.currentName() }
func (r *request) evict()                                { _ = r.Reject(nil) }

// refuseLargeMTU rejects a RoCE request whose packets would not fit the listener's
// interface, and reports whether it did. Software RoCE leaves flow control off in its
// requests. It is let through, since it finds the MTU by trial once connected.
func (r *request) refuseLargeMTU() bool {
	l := r.listener
	if l.provider.network != RoCE || !r.flowControl {
		return false
	}
	linkMTU, err := netinfo.LinkMTU(l.iface)
	asked, supported := r.mtu(), maxPayload(RoCE, linkMTU)
	if err != nil || asked <= supported {
		return false
	}
	_ = r.Reject(verbs.MTUData(supported))
	l.reportDropped(r, mtuError(asked, supported))
	return true
}

// mtu returns the MTU that the dialer asks for, or zero once the request is answered.
func (r *request) mtu() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.id == nil {
		return 0
	}
	return mad.MTU(r.id.path().MTU).Bytes()
}

// answeredError says why a request has no identifier.
func (r *request) answeredError() error {
	if r.listener.dev.removed() {
		return verbs.ErrDeviceRemoved
	}
	return errors.New("the request has already been answered")
}

func (r *request) NewQP(cfg verbs.QPConfig) (verbs.QP, error) {
	if err := cfg.Timers.Validate(); err != nil {
		return nil, err
	}
	var q *queuePair
	err := cfg.Trace.Run(verbs.StageQP, func() (err error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		switch {
		case r.id == nil:
			return r.answeredError()
		case r.qp != nil:
			return errors.New("the request already has a queue pair")
		}
		q, err = r.listener.provider.newQueuePair(r.id, cfg)
		r.qp = q
		return err
	})
	if err != nil {
		return nil, err
	}
	return q, nil
}

func (r *request) Reject(privateData []byte) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.id == nil {
		return nil
	}
	// If the data is too long, the rejection goes without it, so that the peer is
	// not left waiting.
	err := verbs.CheckSize("private data", len(privateData), r.listener.provider.Traits().MaxRejectData)
	if err != nil {
		privateData = nil
	}
	r.id.reject(privateData)
	r.id = nil
	r.listener.dev.dropResource(r)
	return err
}

// transferID gives the request's identifier to its queue pair, and returns that.
func (r *request) transferID(p verbs.Params) (*queuePair, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.id == nil:
		return nil, r.answeredError()
	case r.qp == nil:
		return nil, errors.New("the request has no queue pair")
	}
	if err := verbs.CheckSize("private data", len(p.PrivateData), r.qp.traits.MaxAcceptData); err != nil {
		return nil, err
	}
	if err := r.qp.takeID(r.id); err != nil {
		return nil, err
	}
	r.id = nil
	r.listener.dev.dropResource(r)
	return r.qp, nil
}

func (r *request) Accept(ctx context.Context, p verbs.Params) error {
	q, err := r.transferID(p)
	if err != nil {
		_ = r.Reject(nil)
		return verbs.AtStage(verbs.StageAccept, err)
	}
	p = clampDepths(p, &q.dev.limits, q.dev.iwarp)
	p.InitiatorDepth = min(p.InitiatorDepth, r.params.ResponderDepth)
	p.ResponderDepth = min(p.ResponderDepth, r.params.InitiatorDepth)
	if q.dev.quirks.grantsRequestedDepth {
		p.ResponderDepth = r.params.InitiatorDepth
	}
	return q.runHandshake(ctx, verbs.StageAccept, func(ctx context.Context) error {
		classRoute := r.routeForClass(ctx, q)
		if err := q.ifRunning(func() error { return r.sendReplyLocked(q, p, classRoute) }); err != nil {
			return err
		}
		opened, err := q.id.await(ctx)
		if err != nil {
			return err
		}
		q.mu.Lock()
		defer q.mu.Unlock()
		if quirks := q.dev.quirks.cm; quirks.requestLacksDepths {
			// The driver has negotiated the depths by itself, and reports them only now.
			agreed := answerParams(opened, true, quirks, p)
			q.info.InitiatorDepth = min(p.InitiatorDepth, agreed.ResponderDepth)
			q.info.ResponderDepth = agreed.InitiatorDepth
		}
		if q.startTimer != nil {
			q.startTimer.Stop()
		}
		q.openLocked(acceptor)
		return nil
	})
}

// routeForClass returns the kernel's route back to a RoCE dialer for this end's own class.
// It has the service level, which becomes the VLAN priority. The result is nil if the
// connection uses the dialer's class, or if the route cannot be found.
func (r *request) routeForClass(ctx context.Context, q *queuePair) *ffi.PathRec {
	p := r.listener.provider
	if p.network != RoCE || q.options.Class == qos.DefaultClass {
		return nil
	}
	back := &resolver{
		provider: p,
		// Without the dialer's port, one query serves all of its connections.
		path:      provider.Path{Local: r.local.Addr(), Remote: netip.AddrPortFrom(r.remote.Addr(), 0)},
		portSpace: ffi.PortSpaceTCP,
		class:     q.options.Class,
		timers:    q.timers,
	}
	route, _ := back.cachedRoute(ctx, q.dev, routeKey{sgid: r.local.Addr().As16()})
	return route
}

// sendReplyLocked makes the queue pair ready and sends the acceptance. It needs q.mu.
func (r *request) sendReplyLocked(q *queuePair, p verbs.Params, classRoute *ffi.PathRec) (err error) {
	adjustAH := r.describeLocked(q, classRoute)
	q.info.InitiatorDepth, q.info.ResponderDepth = p.InitiatorDepth, p.ResponderDepth
	// On iWARP the kernel makes the queue pair ready.
	if !q.dev.iwarp {
		q.info.SuggestedAckTimeout, err = q.makeReadyLocked(adjustAH)
		if err != nil {
			return err
		}
		q.startFirstDataPollLocked()
	}
	q.id.expect(accepting)
	switch errno := ffi.Accept(q.id.raw, q.connParam(p)); errno {
	case 0:
		q.handshakeStarted = true
		return nil
	case syscall.EINVAL, syscall.ECONNRESET, syscall.EPIPE:
		return errPeerGaveUp
	default:
		return q.dev.callError("rdma_accept", errno)
	}
}

// describeLocked fills in what the request says of the connection. It returns a
// function that applies this end's class to its packets, or nil. It needs q.mu.
func (r *request) describeLocked(q *queuePair, classRoute *ffi.PathRec) (adjustAH func(*ffi.AHAttr)) {
	l := r.listener
	info := &q.info
	info.Local, info.Remote = r.local, r.remote
	info.Path = provider.Path{
		Provider:  l.provider,
		Device:    q.dev.currentName(),
		Port:      int(q.id.raw.Port),
		Interface: l.iface,
		Local:     r.local.Addr(),
		Remote:    r.remote,
	}
	l.provider.describeRoute(&info.Path, q.id)

	class := q.options.Class
	var whyNot string
	switch l.provider.network {
	case InfiniBand:
		whyNot = "on InfiniBand the dialer's path sets the service level of both directions"
	case RoCE:
		info.Path.Ethernet = &provider.EthernetPath{}
		info.PeerClass = classOf(q.id.path().TrafficClass)
		if classRoute != nil {
			adjustAH = func(ah *ffi.AHAttr) { ah.TrafficClass, ah.SL = class.TrafficClass(), classRoute.SL }
		} else if class != qos.DefaultClass {
			adjustAH = func(ah *ffi.AHAttr) { ah.TrafficClass = class.TrafficClass() }
			info.Unapplied = append(info.Unapplied,
				"Class's VLAN priority is not in force: the kernel gave no route for it, so the dialer's is used")
		}
	case IWARP:
		info.Path.Ethernet = &provider.EthernetPath{}
		_, whyNot = typeOfService(class, IWARP, &q.dev.quirks, true)
		if whyNot == "" && class != l.class {
			whyNot = "an iWARP device uses the listener's class"
		}
	}
	q.reportClassLocked(whyNot)
	return adjustAH
}

// notifyEstablished tells the connection manager that data has arrived, which
// shows that the dialer is ready even if the handshake's last message was lost.
func (q *queuePair) notifyEstablished() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.failed() && q.handshakeStarted && !q.opened.Load() {
		ffi.NotifyEstablished(q.id.raw)
	}
}
