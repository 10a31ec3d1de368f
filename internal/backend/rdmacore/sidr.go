//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"fmt"
	"net/netip"
	"unsafe"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// answer replies to a SIDR request.
func (q *datagramQP) answer(id *identifier, e event) {
	var reply []byte
	accept := true
	if q.cfg.Answer != nil {
		_, from := id.addrs()
		reply, accept = q.cfg.Answer(inZone(from, q.path.Interface), e.data)
	}
	if len(reply) > verbs.MaxAnswerData {
		reply, accept = nil, false
	}
	if !accept || q.err() != nil {
		id.reject(reply)
		return
	}
	_ = c.accept.do(addressOf(id.c), uintptr(unsafe.Pointer(newConnParam(q.qpn, verbs.Params{PrivateData: reply}))))
	id.destroy()
}

func (q *datagramQP) Resolve(ctx context.Context, remote netip.AddrPort, privateData []byte) (verbs.Destination, []byte, error) {
	if err := verbs.CheckSize("private data", len(privateData), verbs.MaxResolveData); err != nil {
		return verbs.Destination{}, nil, err
	}
	if err := q.err(); err != nil {
		return verbs.Destination{}, nil, err
	}
	if remote.Addr().Is4() != q.addr.Addr().Is4() {
		return verbs.Destination{}, nil, fmt.Errorf("%w: %v and %v are of different families", verbs.ErrUnreachable, q.addr.Addr(), remote.Addr())
	}
	if !q.dev.retain() {
		return verbs.Destination{}, nil, verbs.ErrDeviceRemoved
	}
	defer q.dev.release()

	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	go func() {
		select {
		case <-q.ended:
			stop(q.err())
		case <-ctx.Done():
		}
	}()
	timeout := q.cfg.Timeout()
	bounded, cancel := context.WithTimeoutCause(ctx, timeout,
		fmt.Errorf("%w: no answer within the failure timeout of %v", verbs.ErrUnreachable, timeout))
	defer cancel()
	return q.query(bounded, remote, privateData)
}

func (q *datagramQP) query(ctx context.Context, remote netip.AddrPort, privateData []byte) (verbs.Destination, []byte, error) {
	path := q.path
	path.Remote = remote
	id, err := q.provider.resolve(ctx, q.dev, path, spaceUDP, q.cfg.Options)
	if err != nil {
		return verbs.Destination{}, nil, err
	}
	defer id.destroy()
	var reply event
	err = q.cfg.Trace.Run(verbs.StageConnect, func() (err error) {
		id.expect(querying)
		cp := newConnParam(q.qpn, verbs.Params{PrivateData: privateData})
		if errno := c.connect.try(addressOf(id.c), uintptr(unsafe.Pointer(cp))); errno != 0 {
			return q.dev.failure("rdma_connect", errno)
		}
		reply, err = id.await(ctx)
		return err
	})
	if err != nil {
		return verbs.Destination{}, nil, err
	}
	route := id.path()
	to := verbs.Destination{Addr: remote.Addr(), QPN: reply.qpn, QKey: reply.qkey, MTU: q.mtu}
	if mtu := mad.MTU(route.mtu).Bytes(); mtu > 0 {
		to.MTU = min(to.MTU, mtu)
	}
	if q.provider.network == InfiniBand {
		to.GID, to.LID, to.ServiceLevel = netip.AddrFrom16(route.dgid), reply.ah.dlid, reply.ah.sl
	}
	// Whoever asks again suspects that the peer has moved.
	q.handles.suspect(q.keyOf(to).addr)
	return to, reply.data, nil
}
