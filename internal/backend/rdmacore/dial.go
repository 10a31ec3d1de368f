//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// NewQP implements verbs.Provider.
func (p *Provider) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	if err := cfg.Timers.Validate(); err != nil {
		return nil, err
	}
	d, err := p.deviceFor(ctx, path)
	if err != nil {
		return nil, verbs.AtStage(verbs.StageAddress, err)
	}
	defer d.release()
	id, err := p.resolve(ctx, d, path, spaceTCP, cfg.Options)
	if err != nil {
		return nil, err
	}
	var q *queuePair
	err = cfg.Trace.Run(verbs.StageQP, func() (err error) {
		if q, err = p.newQueuePair(id, cfg); err != nil {
			return err
		}
		if err = q.own(id); err != nil {
			_ = q.Close()
			return err
		}
		q.mu.Lock()
		defer q.mu.Unlock()
		if !q.failing.Load() {
			p.describeDial(q, path)
		}
		return nil
	})
	if err != nil {
		id.destroy()
		return nil, err
	}
	return q, nil
}

// deviceFor returns a reference to the device on which path begins.
func (p *Provider) deviceFor(ctx context.Context, path provider.Path) (*device, error) {
	port, err := p.origin(path)
	if err != nil {
		return nil, err
	}
	if p.fabric != nil && path.InfiniBand != nil {
		if err := p.fabric.Check(ctx, path); err != nil {
			return nil, err
		}
	}
	return acquire(port, path.Local)
}

// describeDial fills in what is known of a connection before its handshake.
func (p *Provider) describeDial(q *queuePair, path provider.Path) {
	info, class, record := &q.info, q.options.Class, p.chosen(path)
	local, _ := q.id.addrs()
	info.Local, info.Remote, info.Path = inZone(local, path.Local.Zone()), path.Remote, path
	info.Path.Provider, info.Path.Device, info.Path.Port = p, q.dev.name, int(q.id.c.port)
	p.describeRoute(&info.Path, q.id)
	if p.network == InfiniBand {
		info.SuggestedAckTimeout = qos.Timeout(qos.AckExponent(q.id.path().lifetime))
	}
	if q.dev.iwarp && path.FlowLabel != 0 {
		info.Unapplied = append(info.Unapplied, "Path.FlowLabel is not in force: an iWARP device cannot be given one")
	}

	_, whyNot := serviceType(class, p.network, q.dev.limits.vendor, path.Local.Is4())
	if record != nil {
		if whyNot = ""; record.QoSClass != class.QoSClass() {
			whyNot = fmt.Sprintf("the path was chosen for QoS class %d", record.QoSClass)
		}
	}
	q.reportClass(whyNot)
}

// describeRoute adds to path what the kernel resolved for id.
func (p *Provider) describeRoute(path *provider.Path, id *identifier) {
	if p.network == IWARP {
		return
	}
	route := id.path()
	if mtu := mad.MTU(route.mtu).Bytes(); mtu > 0 {
		path.MTU = qos.Figure[int]{Value: mtu, Source: qos.Reported}
	}
	if p.network == InfiniBand && p.chosen(*path) == nil {
		path.InfiniBand = new(route.decode())
	}
}

func (q *queuePair) reportClass(whyNot string) {
	q.info.ClassApplied = whyNot == "" || q.options.Class == qos.DefaultClass
	if !q.info.ClassApplied {
		q.info.Unapplied = append(q.info.Unapplied, "Class is not in force: "+whyNot)
	}
}

// handshake runs one end's part within the failure timeout, and ends the queue
// pair if that fails.
func (q *queuePair) handshake(ctx context.Context, stage verbs.Stage, run func(context.Context) error) error {
	timeout := q.options.Timeout()
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, errNoAnswer)
	defer cancel()
	return q.options.Trace.Run(stage, func() error {
		err := run(ctx)
		if err == errNoAnswer {
			err = fmt.Errorf("%w: no answer within the failure timeout of %v", verbs.ErrUnreachable, timeout)
		}
		if err != nil {
			q.fail(err)
		}
		return err
	})
}

var errNoAnswer = errors.New("no answer")

// step makes the calls of one step of a handshake, unless q has ended.
func (q *queuePair) step(calls func() error) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.failing.Load() {
		return q.err()
	}
	return calls()
}

// Connect implements verbs.ActiveQP.
func (q *queuePair) Connect(ctx context.Context, p verbs.Params) (answer verbs.Params, err error) {
	if err := verbs.CheckSize("private data", len(p.PrivateData), q.traits.MaxConnectData); err != nil {
		return verbs.Params{}, verbs.AtStage(verbs.StageConnect, err)
	}
	p = fitDepths(p, &q.dev.limits, q.dev.iwarp)
	err = q.handshake(ctx, verbs.StageConnect, func(ctx context.Context) error {
		if err := context.Cause(ctx); err != nil {
			return err
		}
		if err := q.step(func() error { return q.request(p) }); err != nil {
			return err
		}
		reply, err := q.id.await(ctx)
		if err != nil {
			return err
		}
		// The event has the depths from our point of view, but on iWARP from the peer's.
		answer = verbs.Params{PrivateData: reply.data, InitiatorDepth: reply.responderDepth, ResponderDepth: reply.initiatorDepth}
		if q.dev.iwarp {
			answer.InitiatorDepth, answer.ResponderDepth = reply.initiatorDepth, reply.responderDepth
		}
		return q.establish(p, answer)
	})
	if errors.Is(err, verbs.ErrUnreachable) {
		q.dev.routes.forget(q.Info().Remote)
	}
	return answer, err
}

func (q *queuePair) connParam(p verbs.Params) *connParam {
	cp := newConnParam(q.qp.num, p)
	cp.retries, cp.rnrRetries = uint8(max(q.timers.QP.Retries, 0)), uint8(max(q.timers.QP.RNRRetries, 0))
	return cp
}

// request sends the connection request.
func (q *queuePair) request(p verbs.Params) error {
	if q.begun || q.id == nil {
		return errors.New("the queue pair has already been connected")
	}
	q.begun = true
	id, cp := q.id, q.connParam(p)
	id.expect(connecting)
	if q.dev.iwarp {
		q.dial = id.connectInBackground(cp)
	} else if errno := c.connect.try(addressOf(id.c), uintptr(unsafe.Pointer(cp))); errno != 0 {
		return q.dev.failure("rdma_connect", errno)
	}
	return nil
}

// establish completes a handshake that the peer has accepted.
func (q *queuePair) establish(asked, answer verbs.Params) error {
	if q.dev.iwarp {
		<-q.dial.done
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.info.InitiatorDepth = min(asked.InitiatorDepth, answer.ResponderDepth)
	q.info.ResponderDepth = answer.InitiatorDepth
	if !q.dev.iwarp {
		if q.failing.Load() {
			return q.err()
		}
		q.info.ResponderDepth = min(answer.InitiatorDepth, int(q.dev.limits.maxResponder))
		if q.info.Path.Provider.Network() == RoCE && q.options.Class != qos.DefaultClass {
			q.info.PeerClass = q.options.Class // it takes ours unless it has its own
		}
		// The rights of the queue pair depend on the answer.
		if err := q.dev.advance(q.qp, q.id, stateInit, nil); err != nil {
			return err
		}
		if _, err := q.makeReady(nil); err != nil {
			return err
		}
		if errno := c.establish.try(addressOf(q.id.c)); errno != 0 {
			return q.dev.failure("rdma_establish", errno)
		}
	}
	q.opening(true)
	return nil
}

// makeReady takes the queue pair to RTS with our own timers and depths, and
// returns the ACK timeout that the connection manager proposed.
func (q *queuePair) makeReady(steer func(*ibvAHAttr)) (suggested time.Duration, err error) {
	t := q.timers.QP
	err = q.dev.advance(q.qp, q.id, stateRTR, func(a *ibvQPAttr) {
		a.responderDepth, a.rnrDelay = uint8(q.info.ResponderDepth), qos.RNRCode(t.RNRDelay)
		if steer != nil {
			steer(&a.ah)
		}
	})
	if err != nil {
		return 0, err
	}
	err = q.dev.advance(q.qp, q.id, stateRTS, func(a *ibvQPAttr) {
		if a.timeout != 0 {
			suggested = qos.Timeout(a.timeout)
		}
		a.initiatorDepth, a.timeout = uint8(q.info.InitiatorDepth), qos.Exponent(t.AckTimeout)
		a.retries, a.rnrRetries = uint8(max(t.Retries, 0)), uint8(max(t.RNRRetries, 0))
	})
	return suggested, err
}

// A blockingCall is an rdma_connect on a thread of its own. siw makes its TCP
// connection inside that call, which for a silent host takes two minutes.
type blockingCall struct {
	thread atomic.Int32 // zero outside the call
	done   chan struct{}
}

func (id *identifier) connectInBackground(cp *connParam) *blockingCall {
	call := &blockingCall{done: make(chan struct{})}
	go func() {
		defer close(call.done)
		defer id.releaseHeld()
		select {
		case dialing <- struct{}{}:
			defer dialing.leave()
		case <-id.ended:
			return
		}
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		call.thread.Store(int32(unix.Gettid()))
		errno := c.connect.tryDirect(addressOf(id.c), uintptr(unsafe.Pointer(cp)))
		call.thread.Store(0)
		if errno != 0 {
			id.end(id.dev.tcpError(errno))
		}
	}()
	return call
}

// tcpError describes the failure of an iWARP device to make a TCP connection.
func (d *device) tcpError(errno syscall.Errno) error {
	switch errno {
	case syscall.ECONNREFUSED:
		return &verbs.RejectError{Reason: verbs.RejectNoListener}
	case syscall.ECONNRESET, syscall.EPIPE:
		return &verbs.RejectError{Reason: verbs.RejectApplication}
	case syscall.EADDRINUSE, syscall.EADDRNOTAVAIL:
		// The connection manager picks the source port without asking TCP.
		return verbs.Transient(callError("rdma_connect", errno))
	case syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH, syscall.ENETDOWN:
		return unreachable(errno)
	}
	return d.failure("rdma_connect", errno)
}

// abandon destroys an iWARP identifier in mid-handshake. call may be nil.
//
// Destruction first makes the kernel forget the identifier, then waits for the
// call. A signal has the call start over and find it gone. Go takes a stray
// SIGURG for a request to preempt, and the held event keeps librdmacm from
// freeing what the call still uses.
func (id *identifier) abandon(call *blockingCall) {
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { id.destroyThrough(lingering) })
	for wait := time.Millisecond; call != nil; wait = min(2*wait, 250*time.Millisecond) {
		select {
		case <-call.done:
			return
		case <-time.After(wait):
			if thread := call.thread.Load(); thread != 0 {
				_ = unix.Tgkill(unix.Getpid(), int(thread), unix.SIGURG)
			}
		}
	}
}
