//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/provider"
)

const (
	// The buffers of a datagram queue pair: 650 KiB at the largest MTU.
	datagramRecvs = 128
	datagramSends = 32
	// grhSize is the room for network headers at the start of each receive.
	grhSize = 40
)

// A datagramQP implements verbs.DatagramQP.
type datagramQP struct {
	provider *Provider
	dev      *device
	cfg      verbs.DatagramConfig
	path     provider.Path // all but the peer
	addr     netip.AddrPort
	gid      [16]byte
	mtu      int
	qpn      uint32

	id        *identifier
	domain    *domain
	buffers   *verbs.Region
	qp        *ibvQP
	stopWatch func()

	// cause is set once, before ended is closed.
	cause atomic.Pointer[error]
	ended chan struct{}
	once  sync.Once

	// recvMu is held only between sleeps. It nests inside the file's read lock.
	recvMu   sync.Mutex
	recvCQ   *completionQueue
	arrived  []ibvWC
	recvCall hotCall
	recvWR   ibvRecvWR
	recvSGE  ibvSGE
	badRecv  uintptr

	// sendMu is held while waiting for a buffer; closing the file ends that.
	sendMu      sync.Mutex
	sendCQ      *completionQueue
	sent, freed uint64
	handles     handleCache
	sendCall    hotCall
	sendWR      ibvSendWR
	sendSGE     ibvSGE
	badSend     uintptr
	reapOrArm   func(uintptr) bool
}

// ListenDatagram implements verbs.DatagramProvider.
func (p *Provider) ListenDatagram(addr netip.AddrPort, cfg verbs.DatagramConfig) (verbs.DatagramQP, error) {
	if p.network == IWARP {
		return nil, errNoDatagrams
	}
	if err := cfg.Timers.Validate(); err != nil {
		return nil, err
	}
	port, iface, err := p.binding(addr.Addr())
	if err != nil {
		return nil, verbs.AtStage(verbs.StageBind, err)
	}
	d, err := acquire(port, addr.Addr())
	if err != nil {
		return nil, verbs.AtStage(verbs.StageBind, err)
	}
	defer d.release()
	q := &datagramQP{
		provider: p, dev: d, cfg: cfg, ended: make(chan struct{}),
		path: provider.Path{Provider: p, Device: d.name, Port: port.Num, Interface: iface, Local: addr.Addr()},
	}
	if err = verbs.AtStage(verbs.StageBind, q.bind(addr)); err == nil {
		err = verbs.AtStage(verbs.StageQP, q.open())
	}
	if err != nil {
		q.end(err)
		return nil, err
	}
	return q, nil
}

func (q *datagramQP) bind(addr netip.AddrPort) (err error) {
	if q.id, err = q.dev.newIdentifier(spaceUDP); err != nil {
		return err
	}
	if err := q.id.bind(addr); err != nil {
		return err
	}
	local, _ := q.id.addrs()
	q.addr, q.gid = netip.AddrPortFrom(addr.Addr(), local.Port()), q.id.c.sgid
	port, err := q.dev.queryPort(q.path.Port)
	if err != nil {
		return err
	}
	q.mtu = mad.MTU(port.activeMTU).Bytes()
	if q.provider.network == RoCE {
		// A VLAN may carry less than its port.
		linkMTU, err := netinfo.LinkMTU(q.path.Interface)
		if err != nil {
			return err
		}
		q.mtu = min(q.mtu, payloadWithin(RoCE, linkMTU))
	}
	return nil
}

func (q *datagramQP) open() (err error) {
	d := q.dev
	if q.domain, err = d.useDomain(nil); err != nil {
		return err
	}
	if q.buffers, err = q.domain.Alloc((datagramRecvs+datagramSends)*(grhSize+q.mtu), verbs.LocalWrite); err != nil {
		return verbs.AtStage(verbs.StageMemory, err)
	}
	if q.recvCQ, err = d.newCompletionQueue(datagramRecvs); err != nil {
		return err
	}
	if q.sendCQ, err = d.newCompletionQueue(datagramSends); err != nil {
		return err
	}
	attr := &ibvQPInitAttr{
		sendCQ: q.sendCQ.cq, recvCQ: q.recvCQ.cq, kind: qpUD,
		sendDepth: datagramSends, recvDepth: datagramRecvs, sendSGEs: 1, recvSGEs: 1,
	}
	qp, errno := c.createQP.create(q.domain.pd, uintptr(unsafe.Pointer(attr)))
	if errno != 0 {
		return d.shortage("queue pair", errno, (datagramSends+datagramRecvs)*queueMemory)
	}
	q.qp = at[ibvQP](qp)
	q.qpn = q.qp.num
	if err := d.advance(q.qp, q.id, stateInit, nil); err != nil {
		return err
	}
	if err := d.modify(q.qp, &ibvQPAttr{state: stateRTR}, maskState); err != nil {
		return err
	}
	if err := d.modify(q.qp, &ibvQPAttr{state: stateRTS}, maskState|maskSendPSN); err != nil {
		return err
	}
	q.sendCall = hotCall{f: d.ctx.postSend, args: [3]uintptr{qp, addressOf(&q.sendWR), addressOf(&q.badSend)}}
	q.recvCall = hotCall{f: d.ctx.postRecv, args: [3]uintptr{qp, addressOf(&q.recvWR), addressOf(&q.badRecv)}}
	q.reapOrArm = func(uintptr) bool { return q.reap() || q.sendCQ.arm() && q.reap() }
	for i := range uint64(datagramRecvs) {
		if err := q.repost(i); err != nil {
			return err
		}
	}
	// The cgroup counts address handles. With one in hand to give up, datagrams
	// can be sent when all else is exhausted, which is when they are needed.
	_, _ = q.handleFor(verbs.Destination{Addr: q.addr.Addr(), LID: q.LID()})
	// A handle holds the neighbour's link address and a place in the GID table.
	if q.stopWatch, err = netinfo.Watch(q.changed); err != nil {
		return err
	}
	if errno := q.id.listen(q.answer); errno != 0 {
		return d.failure("rdma_listen", errno)
	}
	return d.join(q)
}

func (q *datagramQP) Addr() netip.AddrPort { return q.addr }
func (q *datagramQP) QPN() uint32          { return q.qpn }
func (q *datagramQP) MTU() int             { return q.mtu }

func (q *datagramQP) LID() uint16 {
	if q.provider.network != InfiniBand || !q.dev.retain() {
		return 0
	}
	defer q.dev.release()
	port, _ := q.dev.queryPort(q.path.Port) // a port that cannot be asked sends nothing
	return port.lid
}

// buffer returns one of the buffers, of which those for receiving come first.
func (q *datagramQP) buffer(i uint64) []byte {
	size := uint64(grhSize + q.mtu)
	return q.buffers.Buf[i*size:][:size]
}

func (q *datagramQP) err() error {
	if cause := q.cause.Load(); cause != nil {
		return *cause
	}
	return nil
}

// waitError explains the end of a wait on a completion channel.
func (q *datagramQP) waitError(err error) error {
	if cause := q.err(); cause != nil {
		return cause
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return os.ErrDeadlineExceeded
	}
	return verbs.ErrDeviceRemoved
}

func (q *datagramQP) repost(i uint64) error {
	buf := q.buffer(i)
	q.recvSGE = ibvSGE{addr: addressOf(&buf[0]), length: uint32(len(buf)), key: q.buffers.LocalKey}
	q.recvWR = ibvRecvWR{id: i, sges: addressOf(&q.recvSGE), sgesLen: 1}
	if r := q.recvCall.call(); r != 0 {
		return q.dev.failure("ibv_post_recv", errnoOf(r))
	}
	return nil
}

// A reception is one call of Receive. They are pooled with their closures, which
// would otherwise be allocated each time.
type reception struct {
	q        *datagramQP
	buf      []byte
	datagram verbs.Datagram
	err      error
	try      func(uintptr) bool
}

var receptions = sync.Pool{New: func() any {
	r := new(reception)
	r.try = func(uintptr) bool {
		q := r.q
		q.recvMu.Lock()
		defer q.recvMu.Unlock()
		r.err = q.err()
		return r.err != nil || q.take(r) || q.recvCQ.arm() && q.take(r)
	}
	return r
}}

func (q *datagramQP) Receive(buf []byte) (verbs.Datagram, error) {
	r := receptions.Get().(*reception)
	r.q, r.buf = q, buf
	if err := q.recvCQ.raw.Read(r.try); err != nil {
		r.err = q.waitError(err)
	}
	datagram, err := r.datagram, r.err
	*r = reception{try: r.try}
	receptions.Put(r)
	return datagram, err
}

// take gives r the next datagram or an error, if there is one.
func (q *datagramQP) take(r *reception) bool {
	for {
		if len(q.arrived) == 0 {
			if q.arrived = q.recvCQ.poll(); len(q.arrived) == 0 {
				return false
			}
		}
		wc := &q.arrived[0]
		q.arrived = q.arrived[1:]
		if wc.status == wcFlushed {
			r.err = q.broke()
			return true
		}
		ok := wc.status == wcSuccess && wc.length >= grhSize && wc.length <= uint32(grhSize+q.mtu)
		if ok {
			packet := q.buffer(wc.id)[:wc.length]
			if r.datagram.From, ok = q.source(wc, (*[grhSize]byte)(packet)); ok {
				copy(r.buf, packet[grhSize:])
				r.datagram.Len, r.datagram.HasImm = len(packet)-grhSize, wc.flags&wcHasImm != 0
				if r.datagram.HasImm {
					r.datagram.Imm = networkOrder(wc.imm)
				}
			}
		}
		if r.err = q.repost(wc.id); ok || r.err != nil {
			return true
		}
	}
}

// broke ends a queue pair that its device has stopped, and returns the cause.
func (q *datagramQP) broke() error {
	var err error = &deviceError{"the datagram queue pair has stopped"}
	if q.dev.removed() {
		err = verbs.ErrDeviceRemoved
	}
	q.cause.CompareAndSwap(nil, &err)
	go q.end(err)
	return q.err()
}

// source returns the way back to a packet's sender, unless the packet was for
// another of the port's addresses.
func (q *datagramQP) source(wc *ibvWC, header *[grhSize]byte) (verbs.Destination, bool) {
	from := verbs.Destination{QPN: wc.sourceQP, QKey: udpQKey, MTU: q.mtu}
	src, dst := netip.AddrFrom16([16]byte(header[8:])), netip.AddrFrom16([16]byte(header[24:]))
	if q.provider.network == InfiniBand {
		from.LID, from.ServiceLevel = wc.sourceLID, wc.sl
		if wc.flags&wcHasGRH != 0 {
			from.GID = src
		}
		return from, true
	}
	if q.addr.Addr().Is4() { // its header is the last 20 bytes
		src, dst = netip.AddrFrom4([4]byte(header[32:])), netip.AddrFrom4([4]byte(header[36:]))
	}
	from.Addr = inZone(netip.AddrPortFrom(src, 0), q.path.Interface).Addr()
	return from, dst == q.addr.Addr().WithZone("")
}

func (q *datagramQP) SetReadDeadline(t time.Time) error {
	if err := q.recvCQ.file.SetReadDeadline(t); err != nil {
		return q.waitError(err)
	}
	return nil
}

func (q *datagramQP) Send(to verbs.Destination, payload []byte, imm uint32, hasImm bool) error {
	limit := q.mtu
	if to.MTU > 0 {
		limit = min(limit, to.MTU)
	}
	if err := verbs.CheckSize("datagram", len(payload), limit); err != nil {
		return err
	}
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	if err := q.err(); err != nil {
		return err
	}
	handle, err := q.handleFor(to)
	if err != nil {
		return err
	}
	if err := q.awaitSends(datagramSends - 1); err != nil {
		return err
	}
	buf := q.buffer(datagramRecvs + q.sent%datagramSends)
	q.sendSGE = ibvSGE{addr: addressOf(&buf[0]), length: uint32(copy(buf, payload)), key: q.buffers.LocalKey}
	q.sendWR = ibvSendWR{
		opcode: wrSend, flags: sendSignaled, remote: uint64(handle), key: to.QPN, qkey: to.QKey,
		sges: addressOf(&q.sendSGE), sgesLen: int32(min(len(payload), 1)),
	}
	if hasImm {
		q.sendWR.opcode, q.sendWR.imm = wrSendImm, networkOrder(imm)
	}
	if r := q.sendCall.call(); r != 0 {
		return q.dev.failure("ibv_post_send", errnoOf(r))
	}
	q.sent++
	return nil
}

// awaitSends waits until at most n sends are unfinished.
func (q *datagramQP) awaitSends(n uint64) error {
	for q.sent-q.freed > n {
		if err := q.sendCQ.raw.Read(q.reapOrArm); err != nil {
			return q.waitError(err)
		}
	}
	return q.err()
}

// reap frees the buffers of finished sends, and reports whether there were any.
func (q *datagramQP) reap() bool {
	wcs := q.sendCQ.poll()
	for i := range wcs {
		if wcs[i].status != wcSuccess {
			_ = q.broke()
		}
	}
	q.freed += uint64(len(wcs))
	return len(wcs) > 0
}

func (q *datagramQP) evict() { q.end(verbs.ErrDeviceRemoved) }

func (q *datagramQP) Close() error {
	q.cause.Store(&errClosed)
	q.end(net.ErrClosed)
	return nil
}

var errClosed = net.ErrClosed

// lastSends is how long Close lets the device finish what Send has accepted.
const lastSends = 250 * time.Millisecond

// end frees whatever has been made.
func (q *datagramQP) end(err error) {
	q.once.Do(func() {
		q.cause.CompareAndSwap(nil, &err)
		close(q.ended)
		if q.stopWatch != nil {
			q.stopWatch()
		}
		if q.id != nil {
			q.id.destroy()
		}
		if q.sendCQ != nil {
			_ = q.sendCQ.file.SetReadDeadline(time.Now().Add(lastSends))
		}
		q.sendMu.Lock()
		defer q.sendMu.Unlock()
		_ = q.awaitSends(0)
		q.recvMu.Lock()
		q.arrived = nil
		q.recvMu.Unlock()
		if q.qp != nil {
			_ = c.destroyQP.do(addressOf(q.qp))
		}
		q.handles.clear()
		for _, cq := range []*completionQueue{q.recvCQ, q.sendCQ} {
			if cq != nil {
				cq.destroy()
			}
		}
		if q.buffers != nil {
			_ = q.buffers.Close()
		}
		if q.domain != nil {
			q.domain.release()
		}
		q.dev.leave(q)
	})
}

// errNoGID is for an address that has left the GID table.
func (q *datagramQP) errNoGID() error {
	return fmt.Errorf("%w: %s has no RoCEv2 GID for %v", verbs.ErrNoDevice, q.dev.name, q.addr.Addr())
}
