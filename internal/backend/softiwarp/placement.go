package softiwarp

import (
	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

// The payload of an RDMA Write goes to one of three places: the tagged buffer that
// it names, the buffer of the owner's verbs.Placement, or a temporary buffer.
//
// The CRC comes last, and it covers the address too. A damaged address must not
// destroy good data, so a payload waits in the temporary buffer until its CRC has
// been verified. It need not wait if the Placement says that its target is free.
//
// All but SetPlacement are called with rx.mu held.

// SetPlacement implements verbs.DirectPlacer.
func (q *qp) SetPlacement(p *verbs.Placement) { q.rx.placement = p }

// leaseTarget leases the n bytes at addr, with the key of the Write in progress.
func (q *qp) leaseTarget(addr uint64, n int) (softmem.Lease, *terminateError) {
	key := q.rx.fpdu.hdr.STag
	lease, err := q.domain.Lease(key, addr, n, verbs.RemoteWrite)
	if err != nil {
		return lease, accessError(err, rdmap.OpWrite, key, addr, n)
	}
	return lease, nil
}

// beginWrite checks the target of a Write's segment that will be placed in parts.
// A whole segment is checked when it is stored.
func (q *qp) beginWrite(whole bool) *terminateError {
	if whole {
		return nil
	}
	lease, fault := q.leaseTarget(q.rx.fpdu.hdr.Offset, q.rx.fpdu.left)
	if fault == nil {
		lease.Release()
	}
	return fault
}

// placeWrite takes p, the next payload of the Write in progress.
func (q *qp) placeWrite(p []byte) *terminateError {
	f := &q.rx.fpdu
	if q.mustAwaitCRC() {
		n := copy(f.unverifiedSpace(), p)
		f.extendUnverified(n)
		return nil
	}
	if fault := q.storeUnverified(); fault != nil {
		return fault
	}
	return q.store(f.hdr.Offset, p)
}

// readWriteInPlace is readInPlace for a Write.
func (q *qp) readWriteInPlace(bounce []byte) (int, int, error) {
	r := &q.rx
	f := &r.fpdu
	if q.mustAwaitCRC() {
		n, placed, err := q.readPayload(f.unverifiedSpace(), bounce)
		f.extendUnverified(placed)
		return n, placed, err
	}
	addr := f.hdr.Offset
	if fault := q.storeUnverified(); fault != nil {
		return 0, 0, f.annotate(fault, nil)
	}
	lease, fault := q.leaseTarget(addr, f.left)
	if fault != nil {
		return 0, 0, f.annotate(fault, nil)
	}
	defer lease.Release()
	dst := r.placement.Space(f.hdr.STag, addr, f.left)
	if dst == nil {
		return q.readPayload(lease.Buf, bounce)
	}
	n, placed, err := q.readPayload(dst, bounce)
	r.placement.Placed(addr, placed)
	return n, placed, err
}

// store copies p to where the bytes for addr belong.
func (q *qp) store(addr uint64, p []byte) *terminateError {
	lease, fault := q.leaseTarget(addr, len(p))
	if fault != nil {
		return fault
	}
	q.rx.placement.Store(q.rx.fpdu.hdr.STag, addr, lease.Buf, p)
	lease.Release()
	return nil
}

// mustAwaitCRC reports whether the Write in progress may not be placed until its
// CRC has been verified.
func (q *qp) mustAwaitCRC() bool {
	f := &q.rx.fpdu
	if !q.negotiated.useCRC || !f.partial {
		return false
	}
	p := q.rx.placement
	// A completion that the owner has not yet seen may announce data in the bytes
	// that the Placement calls free.
	if p == nil || p.Key != f.hdr.STag || q.hasCompletions.Load() {
		return true
	}
	waiting := f.unverifiedLen()
	off := f.hdr.Offset - uint64(waiting) - p.Addr
	size := uint64(waiting + f.left)
	return off > uint64(p.Free) || size > uint64(p.Free)-off
}

func (f *inboundFPDU) unverifiedLen() int {
	if f.unverified == nil {
		return 0
	}
	return len(f.unverified.Bytes)
}

// unverifiedSpace returns room in the temporary buffer for the rest of the payload.
func (f *inboundFPDU) unverifiedSpace() []byte {
	if f.unverified == nil {
		f.unverified = bufpool.Get(f.left)
		f.unverified.Bytes = f.unverified.Bytes[:0]
	}
	b := f.unverified.Bytes
	return b[len(b):][:f.left]
}

// extendUnverified records that the first n bytes of unverifiedSpace are filled.
func (f *inboundFPDU) extendUnverified(n int) {
	f.unverified.Bytes = f.unverified.Bytes[:len(f.unverified.Bytes)+n]
}

// storeUnverified places the payload in the temporary buffer, if there is any.
func (q *qp) storeUnverified() *terminateError {
	f := &q.rx.fpdu
	buf := f.unverified
	if buf == nil {
		return nil
	}
	f.unverified = nil
	defer buf.Release()
	return q.store(f.hdr.Offset-uint64(len(buf.Bytes)), buf.Bytes)
}
