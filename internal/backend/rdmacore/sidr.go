//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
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
	q.dev.answerSoon(func() {
		if !accept || q.err() != nil {
			id.reject(reply)
			return
		}
		_ = ffi.Accept(id.raw, ffi.NewConnParam(q.qpn, reply))
		id.destroy()
	})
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
	if mtu := samad.MTU(route.MTU).Bytes(); mtu > 0 {
		to.MTU = min(to.MTU, mtu)
	}
	if q.provider.network == InfiniBand {
		ah := &reply.ah
		to.GID = netip.AddrFrom16(route.DGID)
		to.LID, to.ServiceLevel, to.Rate = ah.DLID, ah.SL, ah.Rate
		if ah.Global != 0 {
			to.GRH = verbs.GRH{HopLimit: ah.HopLimit, TrafficClass: ah.TrafficClass, FlowLabel: ah.FlowLabel}
		}
	} else {
		q.marking.Store(markingOf(route))
	}
	// A caller resolves an address again when the peer may have moved.
	q.handles.invalidate(q.handleKeyOf(to).addr)
	return to, reply.data, nil
}

// A marking puts RoCE packets in their switches' queues. The kernel chooses it for an
// interface and a class, from the port's default type of service and the interface's map
// of priorities. It does not depend on the peer.
type marking struct{ trafficClass, priority uint8 }

func markingOf(route *ffi.PathRec) *marking { return &marking{route.TrafficClass, route.SL} }

// findMarking sets q.marking from the kernel's route to the bound address itself, since a
// queue pair that only replies resolves no other. Each Resolve sets it again.
func (q *datagramQP) findMarking() {
	path := q.path
	path.Remote = q.addr
	options := verbs.Options{Class: q.cfg.Class}
	id, err := q.provider.resolve(context.Background(), q.dev, path, ffi.PortSpaceUDP, options)
	if err != nil { // datagrams work without the priority
		q.marking.Store(&marking{trafficClass: q.cfg.Class.TrafficClass()})
		return
	}
	defer id.destroy()
	q.marking.Store(markingOf(id.path()))
}
