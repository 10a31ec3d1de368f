//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"errors"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// This file has the steps of a handshake that dialing and accepting share.

// A role is one end's part in a handshake.
type role uint8

const (
	dialer role = iota
	acceptor
)

var errHandshakeTimeout = errors.New("no answer")

// runHandshake runs one end's part within the failure timeout, and ends the queue
// pair if that fails.
func (q *queuePair) runHandshake(ctx context.Context, stage verbs.Stage, run func(context.Context) error) error {
	timeout := q.options.Timeout()
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, errHandshakeTimeout)
	defer cancel()
	return q.options.Trace.Run(stage, func() error {
		err := context.Cause(ctx)
		if err == nil {
			err = run(ctx)
		}
		if errors.Is(err, errHandshakeTimeout) {
			err = verbs.KeepDetail(err, noAnswerError(verbs.ErrUnreachable, timeout))
		}
		if err != nil {
			q.fail(err)
		}
		return err
	})
}

// connParam returns the parameters of this end's request or acceptance.
func (q *queuePair) connParam(p verbs.Params) *ffi.ConnParam {
	param := ffi.NewConnParam(q.qp.Num, p.PrivateData)
	param.InitiatorDepth = uint8(p.InitiatorDepth)
	param.ResponderDepth = uint8(p.ResponderDepth)
	param.Retries = uint8(max(q.timers.QP.Retries, 0))
	param.RNRRetries = uint8(max(q.timers.QP.RNRRetries, 0))
	return param
}

// makeReadyLocked takes the queue pair to RTS with this end's timers and depths,
// and returns the ACK timeout that the connection manager suggested. adjustAH may
// change how packets are addressed, and may be nil. It needs q.mu.
func (q *queuePair) makeReadyLocked(adjustAH func(*ffi.AHAttr)) (suggested time.Duration, err error) {
	t := q.timers.QP
	err = q.dev.transition(q.qp, q.id, ffi.StateRTR, func(a *ffi.QPAttr) {
		a.ResponderDepth = uint8(q.info.ResponderDepth)
		a.RNRDelay = qos.RNRCode(t.RNRDelay)
		if adjustAH != nil {
			adjustAH(&a.AH)
		}
	})
	if err != nil {
		return 0, err
	}
	err = q.dev.transition(q.qp, q.id, ffi.StateRTS, func(a *ffi.QPAttr) {
		if a.Timeout != 0 {
			suggested = qos.Timeout(a.Timeout)
		}
		a.InitiatorDepth = uint8(q.info.InitiatorDepth)
		a.Timeout = qos.Exponent(t.AckTimeout)
		a.Retries = uint8(max(t.Retries, 0))
		a.RNRRetries = uint8(max(t.RNRRetries, 0))
	})
	return suggested, err
}

// openLocked lets sends be posted, and starts the connection's timers. It needs q.mu.
func (q *queuePair) openLocked(r role) {
	timeout := q.options.Timeout()
	q.canRead = q.info.InitiatorDepth > 0
	q.info.Timers = q.timers
	q.initProofsLocked()
	q.info.DetectionTime = q.detectionTime()
	q.watchdog = newWatchdog(time.Now(), q.timers, timeout)
	q.delivery.clock.Start()
	q.holding.Store(r == acceptor && q.dev.quirks.acceptorSendsEarly)
	q.opened.Store(true)
	if q.failed() {
		return
	}
	q.watchdogTimer = time.AfterFunc(q.watchdog.period, q.checkLiveness)
	q.startFirstFrameTimerLocked(r)
}

// describeRoute adds to path what the kernel resolved for id.
func (p *Provider) describeRoute(path *provider.Path, id *cmID) {
	if p.network == IWARP {
		return
	}
	route := id.path()
	if mtu := samad.MTU(route.MTU).Bytes(); mtu > 0 {
		path.MTU = qos.Figure[int]{Value: mtu, Source: qos.Reported}
	}
	if p.network == InfiniBand && p.explicitPath(*path) == nil {
		path.InfiniBand = decodePath(route)
	}
}

// reportClassLocked records whether the connection's class is in force. whyNot is
// empty if it is. It needs q.mu.
func (q *queuePair) reportClassLocked(whyNot string) {
	q.info.ClassApplied = whyNot == "" || q.options.Class == qos.DefaultClass
	if !q.info.ClassApplied {
		q.info.Unapplied = append(q.info.Unapplied, "Class is not in force: "+whyNot)
	}
}
