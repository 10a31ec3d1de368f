//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/provider"
)

const (
	// The numbers of buffers of a datagram queue pair: 650 KiB at the largest MTU.
	datagramRecvs = 128
	datagramSends = 32
	// grhSize is the room for network headers at the start of each receive.
	grhSize = 40
	// closeTimeout is how long Close lets the device finish what Send has accepted.
	closeTimeout = 250 * time.Millisecond
)

// A datagramQP implements verbs.DatagramQP. This file opens and closes it, and
// datagram_io.go sends and receives.
//
// The lock order is handles.createMu, sendMu, recvMu.
type datagramQP struct {
	provider *Provider
	dev      *device
	cfg      verbs.DatagramConfig
	path     provider.Path // with no remote address
	addr     netip.AddrPort
	gid      [16]byte
	mtu      int
	qpn      uint32
	// requiresGRH and lid are for InfiniBand, and marking is for RoCE.
	requiresGRH bool
	lid         atomic.Uint32 // the latest that is known
	marking     atomic.Pointer[marking]

	id        *cmID
	domain    *domain
	buffers   *verbs.Region
	qp        *ffi.QP
	stopWatch func()

	// cause is set before ended is closed. Only Close replaces it.
	cause   atomic.Pointer[error]
	ended   chan struct{}
	endOnce sync.Once

	// recvMu is not held while Receive sleeps. It is taken inside the read lock of
	// recvCQ's file.
	recvMu   sync.Mutex
	recvCQ   *completionQueue
	arrived  []ffi.WC // polled, and not yet handled
	recvCall ffi.HotCall
	recvWR   ffi.RecvWR
	recvSGE  ffi.SGE
	badRecv  uintptr

	// sendMu is held while Send waits for a buffer. A deadline on sendCQ's file
	// ends that wait.
	sendMu          sync.Mutex
	sendCQ          *completionQueue
	sent, completed uint64
	handles         handleCache
	sendCall        ffi.HotCall
	sendWR          ffi.SendWR
	sendSGE         ffi.SGE
	badSend         uintptr
	// pollSendsFunc is pollSendsOrArmLocked, bound once to save an allocation.
	pollSendsFunc func(uintptr) bool
}

// ListenDatagram implements verbs.DatagramProvider.
func (p *Provider) ListenDatagram(addr netip.AddrPort, cfg verbs.DatagramConfig) (verbs.DatagramQP, error) {
	if p.network == IWARP {
		return nil, errNoDatagrams
	}
	if err := cfg.Timers.Validate(); err != nil {
		return nil, err
	}
	port, iface, err := p.listenPort(addr.Addr())
	if err != nil {
		return nil, verbs.AtStage(verbs.StageBind, err)
	}
	d, err := acquireDevice(port, addr.Addr())
	if err != nil {
		return nil, verbs.AtStage(verbs.StageBind, err)
	}
	defer d.release()
	q := &datagramQP{
		provider: p,
		dev:      d,
		cfg:      cfg,
		path:     provider.Path{Provider: p, Device: port.Device, Port: port.Num, Interface: iface, Local: addr.Addr()},
		ended:    make(chan struct{}),
	}
	err = verbs.AtStage(verbs.StageBind, q.bind(addr))
	if err == nil {
		err = verbs.AtStage(verbs.StageQP, q.open())
	}
	if err != nil {
		q.end(err)
		return nil, err
	}
	return q, nil
}

// bind takes the address, and finds the MTU.
func (q *datagramQP) bind(addr netip.AddrPort) (err error) {
	q.id, err = q.dev.newID(ffi.PortSpaceUDP)
	if err != nil {
		return err
	}
	if err := q.id.bind(addr); err != nil {
		return err
	}
	local, _ := q.id.addrs()
	q.addr = netip.AddrPortFrom(addr.Addr(), local.Port())
	q.gid = q.id.raw.SGID
	port, err := q.dev.queryPort(q.path.Port)
	if err != nil {
		return err
	}
	q.mtu = mad.MTU(port.ActiveMTU).Bytes()
	q.requiresGRH = port.Flags&ffi.PortRequiresGRH != 0
	q.lid.Store(uint32(port.LID))
	if q.provider.network == RoCE {
		q.findMarking()
		// A VLAN may have a smaller MTU than its port.
		linkMTU, err := netinfo.LinkMTU(q.path.Interface)
		if err != nil {
			return err
		}
		q.mtu = min(q.mtu, maxPayload(RoCE, linkMTU))
	}
	return nil
}

// open makes the queue pair ready, and starts answering SIDR requests. No other
// goroutine can receive yet, so it does not take recvMu.
func (q *datagramQP) open() (err error) {
	if err := q.createQP(); err != nil {
		return err
	}
	d := q.dev
	q.sendCall = d.hotCall(ffi.PostSendCall(d.ctx, q.qp, &q.badSend))
	q.sendCall.SetWR(ffi.AddressOf(&q.sendWR))
	q.recvCall = d.hotCall(ffi.PostRecvCall(d.ctx, q.qp, &q.badRecv))
	q.recvCall.SetWR(ffi.AddressOf(&q.recvWR))
	q.pollSendsFunc = q.pollSendsOrArmLocked
	for i := range uint64(datagramRecvs) {
		if err := q.postRecvLocked(i); err != nil {
			return err
		}
	}
	// The rdma cgroup counts address handles. Holding one that can be given up lets
	// datagrams be sent when the limit is reached, which is when they are needed.
	q.sendMu.Lock()
	_, _ = q.handleForMayUnlock(verbs.Destination{Addr: q.addr.Addr(), GID: netip.AddrFrom16(q.gid), LID: q.LID()})
	q.sendMu.Unlock()
	// An address handle holds the neighbour's link address and an index in the GID
	// table, and both can change.
	q.stopWatch, err = netinfo.Watch(q.networkChanged)
	if err != nil {
		return err
	}
	if errno := q.id.listen(q.answerQuery); errno != 0 {
		return d.callError("rdma_listen", errno)
	}
	return d.addResource(q)
}

// createQP creates the kernel objects, and takes the queue pair to RTS.
func (q *datagramQP) createQP() (err error) {
	d := q.dev
	q.domain, err = d.acquireDomain(nil)
	if err != nil {
		return err
	}
	q.buffers, err = q.domain.Alloc((datagramRecvs+datagramSends)*(grhSize+q.mtu), verbs.LocalWrite)
	if err != nil {
		return verbs.AtStage(verbs.StageMemory, err)
	}
	q.recvCQ, err = d.newCompletionQueue(datagramRecvs)
	if err != nil {
		return err
	}
	q.sendCQ, err = d.newCompletionQueue(datagramSends)
	if err != nil {
		return err
	}
	attr := &ffi.QPInitAttr{
		Type:      ffi.QPTypeUD,
		SendCQ:    q.sendCQ.cq,
		RecvCQ:    q.recvCQ.cq,
		SendDepth: datagramSends,
		RecvDepth: datagramRecvs,
		SendSGEs:  1,
		RecvSGEs:  1,
	}
	qp, errno := ffi.CreateQP(q.domain.pd, attr)
	if errno != 0 {
		return d.queuePairError(attr, errno)
	}
	q.qp, q.qpn = qp, qp.Num
	if err := d.transition(qp, q.id, ffi.StateInit, nil); err != nil {
		return err
	}
	if err := d.modifyQP(qp, &ffi.QPAttr{State: ffi.StateRTR}, ffi.MaskState); err != nil {
		return err
	}
	return d.modifyQP(qp, &ffi.QPAttr{State: ffi.StateRTS}, ffi.MaskState|ffi.MaskSendPSN)
}

func (q *datagramQP) Addr() netip.AddrPort { return q.addr }
func (q *datagramQP) QPN() uint32          { return q.qpn }
func (q *datagramQP) MTU() int             { return q.mtu }

func (q *datagramQP) LID() uint16 {
	if q.provider.network != InfiniBand || !q.dev.retain() {
		return 0
	}
	defer q.dev.release()
	if port, err := q.dev.cachedPort(q.path.Port); err == nil {
		q.lid.Store(uint32(port.LID))
	}
	return uint16(q.lid.Load())
}

// err returns why the queue pair has ended, or nil.
func (q *datagramQP) err() error {
	if cause := q.cause.Load(); cause != nil {
		return *cause
	}
	return nil
}

// failStopped ends a queue pair that its device has stopped with err, and returns the
// first cause. It does not block, so the caller may hold either lock.
func (q *datagramQP) failStopped(err error) error {
	if q.dev.removed() {
		err = verbs.ErrDeviceRemoved
	}
	q.cause.CompareAndSwap(nil, &err)
	go q.end(err)
	return q.err()
}

func (q *datagramQP) evict() { q.end(verbs.ErrDeviceRemoved) }

func (q *datagramQP) Close() error {
	q.cause.Store(new(net.ErrClosed))
	q.end(net.ErrClosed)
	return nil
}

// end frees whatever has been created. Only the first call does anything.
func (q *datagramQP) end(err error) {
	q.endOnce.Do(func() {
		q.cause.CompareAndSwap(nil, &err)
		close(q.ended)
		if q.stopWatch != nil {
			q.stopWatch()
		}
		if q.id != nil {
			q.id.destroy()
		}
		if q.sendCQ != nil {
			_ = q.sendCQ.file.SetReadDeadline(time.Now().Add(closeTimeout))
		}
		// Taking each lock waits for a Send or a Receive that is under way.
		q.sendMu.Lock()
		_ = q.awaitSendsLocked(0)
		q.sendMu.Unlock()
		q.recvMu.Lock()
		q.arrived = nil
		q.recvMu.Unlock()
		if q.qp != nil {
			ffi.DestroyQP(q.qp)
		}
		for _, cq := range []*completionQueue{q.recvCQ, q.sendCQ} {
			if cq != nil {
				cq.destroy()
			}
		}
		if q.buffers != nil {
			_ = q.buffers.Close()
		}
		if q.handles.createMu.TryLock() {
			q.freeHandlesAndUnlock()
			return
		}
		// A Send is creating a handle, which Close does not wait for.
		go func() {
			q.handles.createMu.Lock()
			q.freeHandlesAndUnlock()
		}()
	})
}

// freeHandlesAndUnlock is the last step of end. It needs q.handles.createMu.
func (q *datagramQP) freeHandlesAndUnlock() {
	defer q.handles.createMu.Unlock()
	q.handles.destroyAll()
	if q.domain != nil {
		q.domain.release()
	}
	q.dev.dropResource(q)
}
