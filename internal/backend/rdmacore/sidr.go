//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// SIDR (service ID resolution) is how the connection manager finds the datagram
// queue pair that is bound to an IP address and port.

// answerQuery replies to a SIDR request.
func (q *datagramQP) answerQuery(id *cmID, e event) {
	var reply []byte
	accept := true
	if q.cfg.Answer != nil {
		_, from := id.addrs()
		reply, accept = q.cfg.Answer(withZone(from, q.path.Interface), e.data)
	}
	if len(reply) > verbs.MaxAnswerData {
		reply, accept = nil, false
	}
	if !accept || q.err() != nil {
		id.reject(reply)
		return
	}
	_ = ffi.Accept(id.raw, ffi.NewConnParam(q.qpn, reply))
	id.destroy()
}

func (q *datagramQP) Resolve(
	ctx context.Context, remote netip.AddrPort, privateData []byte,
) (verbs.Destination, []byte, error) {
	if err := verbs.CheckSize("private data", len(privateData), verbs.MaxResolveData); err != nil {
		return verbs.Destination{}, nil, err
	}
	if err := q.err(); err != nil {
		return verbs.Destination{}, nil, err
	}
	if remote.Addr().Is4() != q.addr.Addr().Is4() {
		return verbs.Destination{}, nil, fmt.Errorf("%w: %v and %v are of different families",
			verbs.ErrUnreachable, q.addr.Addr(), remote.Addr())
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
	bounded, cancel := context.WithTimeoutCause(ctx, timeout, noAnswerError(verbs.ErrUnreachable, timeout))
	defer cancel()
	return q.query(bounded, remote, privateData)
}

// query sends a SIDR request, and returns the destination and private data of the reply.
func (q *datagramQP) query(
	ctx context.Context, remote netip.AddrPort, privateData []byte,
) (verbs.Destination, []byte, error) {
	path := q.path
	path.Remote = remote
	id, err := q.provider.resolve(ctx, q.dev, path, ffi.PortSpaceUDP, q.cfg.Options)
	if err != nil {
		return verbs.Destination{}, nil, err
	}
	defer id.destroy()
	var reply event
	err = q.cfg.Trace.Run(verbs.StageConnect, func() (err error) {
		id.expect(querying)
		if errno := ffi.Connect(id.raw, ffi.NewConnParam(q.qpn, privateData)); errno != 0 {
			return q.dev.callError("rdma_connect", errno)
		}
		reply, err = id.await(ctx)
		return err
	})
	if err != nil {
		return verbs.Destination{}, nil, err
	}
	route := id.path()
	to := verbs.Destination{Addr: remote.Addr(), QPN: reply.qpn, QKey: reply.qkey, MTU: q.mtu}
	if mtu := mad.MTU(route.MTU).Bytes(); mtu > 0 {
		to.MTU = min(to.MTU, mtu)
	}
	if q.provider.network == InfiniBand {
		to.GID = netip.AddrFrom16(route.DGID)
		to.LID, to.ServiceLevel = reply.ah.DLID, reply.ah.SL
	}
	// A caller resolves an address again when the peer may have moved.
	q.handles.invalidate(q.handleKeyOf(to).addr)
	return to, reply.data, nil
}
