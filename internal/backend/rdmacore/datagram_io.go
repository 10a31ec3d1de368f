//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// buffer returns buffer i. The receive buffers come before the send buffers.
func (q *datagramQP) buffer(i uint64) []byte {
	size := uint64(grhSize + q.mtu)
	return q.buffers.Buf[i*size:][:size]
}

// waitError translates the error that ended a wait on a completion channel.
func (q *datagramQP) waitError(err error) error {
	if cause := q.err(); cause != nil {
		return cause
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return os.ErrDeadlineExceeded
	}
	return verbs.ErrDeviceRemoved
}

// postRecvLocked gives receive buffer i to the device. It needs q.recvMu.
func (q *datagramQP) postRecvLocked(i uint64) error {
	buf := q.buffer(i)
	q.recvSGE = ffi.SGE{Addr: ffi.AddressOf(&buf[0]), Length: uint32(len(buf)), Key: q.buffers.LocalKey}
	q.recvWR = ffi.RecvWR{ID: i, SGEs: ffi.AddressOf(&q.recvSGE), NumSGEs: 1}
	if r := q.recvCall.Call(); r != 0 {
		return q.dev.callError("ibv_post_recv", ffi.Errno(r))
	}
	return nil
}

// A receiveOp is one call of Receive. They are pooled together with tryFunc, which
// would otherwise be allocated for each call.
type receiveOp struct {
	q        *datagramQP
	buf      []byte
	datagram verbs.Datagram
	err      error
	tryFunc  func(uintptr) bool
}

var receiveOps = sync.Pool{New: func() any {
	op := new(receiveOp)
	op.tryFunc = op.try
	return op
}}

// try is called by Go's poller before each sleep. It returns true once op has a result.
func (op *receiveOp) try(uintptr) bool {
	q := op.q
	q.recvMu.Lock()
	defer q.recvMu.Unlock()
	op.err = q.err()
	if op.err != nil || q.receiveLocked(op) {
		return true
	}
	return q.recvCQ.arm() && q.receiveLocked(op)
}

func (q *datagramQP) Receive(buf []byte) (verbs.Datagram, error) {
	op := receiveOps.Get().(*receiveOp)
	op.q, op.buf = q, buf
	if err := q.recvCQ.raw.Read(op.tryFunc); err != nil {
		op.err = q.waitError(err)
	}
	datagram, err := op.datagram, op.err
	*op = receiveOp{tryFunc: op.tryFunc}
	receiveOps.Put(op)
	return datagram, err
}

// receiveLocked gives op the next datagram or an error, and returns false if there
// is neither. It needs q.recvMu.
func (q *datagramQP) receiveLocked(op *receiveOp) bool {
	for {
		if len(q.arrived) == 0 {
			q.arrived = q.recvCQ.poll()
		}
		if q.recvCQ.err != nil {
			op.err = q.failStopped(q.recvCQ.err)
			return true
		}
		if len(q.arrived) == 0 {
			return false
		}
		wc := &q.arrived[0]
		q.arrived = q.arrived[1:]
		if wc.Status == ffi.WCFlushed {
			op.err = q.failStopped(&deviceError{"the datagram queue pair has stopped"})
			return true
		}
		ok := wc.Status == ffi.WCSuccess && wc.Length >= grhSize && wc.Length <= uint32(grhSize+q.mtu)
		if ok {
			packet := q.buffer(wc.ID)[:wc.Length]
			op.datagram.From, ok = q.senderOf(wc, (*[grhSize]byte)(packet))
			if ok {
				copy(op.buf, packet[grhSize:])
				op.datagram.Len = len(packet) - grhSize
				op.datagram.HasImm = wc.Flags&ffi.WCHasImm != 0
				if op.datagram.HasImm {
					op.datagram.Imm = ffi.NetworkOrder(wc.Imm)
				}
			}
		}
		op.err = q.postRecvLocked(wc.ID)
		if ok || op.err != nil {
			return true
		}
	}
}

// senderOf returns the destination for a reply to a packet. It returns false if
// the packet was for another of the port's addresses.
func (q *datagramQP) senderOf(wc *ffi.WC, header *[grhSize]byte) (verbs.Destination, bool) {
	from := verbs.Destination{QPN: wc.SourceQP, QKey: ffi.UDPQKey, MTU: q.mtu}
	if q.provider.network == RoCE {
		src, dst := roceAddrs(header, q.addr.Addr().Is4())
		from.Addr = withZone(netip.AddrPortFrom(src, 0), q.path.Interface).Addr()
		return from, dst == q.addr.Addr().WithZone("")
	}
	from.LID, from.ServiceLevel = wc.SourceLID, wc.SL
	if wc.Flags&ffi.WCHasGRH != 0 {
		// The sender may be a port that takes nothing without a GRH. How many routers
		// the reply has to cross is unknown.
		first := binary.BigEndian.Uint32(header[:])
		from.GID = netip.AddrFrom16([16]byte(header[8:]))
		from.GRH = verbs.GRH{
			HopLimit:     math.MaxUint8,
			TrafficClass: uint8(first >> 20),
			FlowLabel:    first & ib.MaxFlowLabel,
		}
	}
	return from, true
}

// roceAddrs returns the addresses in the network header of a RoCE packet. An IPv6 header
// fills header, and so does RoCE v1's GRH, which holds IPv4 addresses in their mapped
// form. An IPv4 header takes the last 20 bytes, and leaves the first ones undefined. So it
// is told by its own bytes, which could also be part of two IPv6 addresses unless the
// packet is expected to be IPv4.
func roceAddrs(header *[grhSize]byte, expectIPv4 bool) (src, dst netip.Addr) {
	const versionAndLength = 0x45
	ipv4 := header[grhSize-ib.IPv4Len:]
	if expectIPv4 && ipv4[0] == versionAndLength && ipv4[9] == syscall.IPPROTO_UDP {
		return netip.AddrFrom4([4]byte(ipv4[12:])), netip.AddrFrom4([4]byte(ipv4[16:]))
	}
	return netip.AddrFrom16([16]byte(header[8:])).Unmap(), netip.AddrFrom16([16]byte(header[24:])).Unmap()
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
	ah, err := q.handleForMayUnlock(to)
	if err != nil {
		return err
	}
	if err := q.awaitSendsLocked(datagramSends - 1); err != nil {
		return err
	}
	buf := q.buffer(datagramRecvs + q.sent%datagramSends)
	n := copy(buf, payload)
	q.sendSGE = ffi.SGE{Addr: ffi.AddressOf(&buf[0]), Length: uint32(n), Key: q.buffers.LocalKey}
	q.sendWR = ffi.SendWR{
		Opcode:  ffi.WRSend,
		Flags:   ffi.SendSignaled,
		SGEs:    ffi.AddressOf(&q.sendSGE),
		NumSGEs: int32(min(len(payload), 1)),
		// For a datagram, Remote is the address handle and Key the peer's queue pair.
		Remote: uint64(ah),
		Key:    to.QPN,
		QKey:   to.QKey,
	}
	if hasImm {
		q.sendWR.Opcode = ffi.WRSendImm
		q.sendWR.Imm = ffi.NetworkOrder(imm)
	}
	if r := q.sendCall.Call(); r != 0 {
		return q.dev.callError("ibv_post_send", ffi.Errno(r))
	}
	q.sent++
	return nil
}

// awaitSendsLocked waits until at most n sends are outstanding. It needs q.sendMu,
// and holds it while it waits.
func (q *datagramQP) awaitSendsLocked(n uint64) error {
	for q.sent-q.completed > n {
		if err := q.sendCQ.raw.Read(q.pollSendsFunc); err != nil {
			return q.waitError(err)
		}
	}
	return q.err()
}

// pollSendsOrArmLocked is called by Go's poller before each sleep. It returns true
// once a send has completed. It needs q.sendMu.
func (q *datagramQP) pollSendsOrArmLocked(uintptr) bool {
	if q.pollSendsLocked() {
		return true
	}
	return q.sendCQ.arm() && q.pollSendsLocked()
}

// pollSendsLocked frees the buffers of completed sends, and reports whether there
// were any. It needs q.sendMu.
func (q *datagramQP) pollSendsLocked() bool {
	wcs := q.sendCQ.poll()
	if q.sendCQ.err != nil {
		_ = q.failStopped(q.sendCQ.err)
		q.completed = q.sent // no completion will come
		return true
	}
	for i := range wcs {
		if wc := &wcs[i]; wc.Status != ffi.WCSuccess {
			report := fmt.Sprintf("a datagram's send ended with status %d, vendor error %#x", wc.Status, wc.VendorErr)
			_ = q.failStopped(&deviceError{report})
		}
	}
	q.completed += uint64(len(wcs))
	return len(wcs) > 0
}
