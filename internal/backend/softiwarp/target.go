package softiwarp

import (
	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

// The payload of an RDMA Write goes to one of three places: the region that it
// names, the buffer of a diversion, or a block where it is held. The CRC comes
// last and covers the address too, so until then a payload is held, unless it is
// bound for vacant memory: a damaged address must not destroy sound data.

// Divert implements verbs.Diverter.
func (q *qp) SetPlacement(d *verbs.Placement) { q.rx.diversion = d }

// lease checks the n bytes at addr, under the key of the Write in progress.
func (q *qp) lease(addr uint64, n int) (softmem.Lease, *terminateError) {
	key := q.rx.hdr.STag
	lease, err := q.domain.Lease(key, addr, n, verbs.RemoteWrite)
	if err != nil {
		return lease, refusal(err, rdmap.OpWrite, key, addr, n)
	}
	return lease, nil
}

// beginWrite checks the target of a Write that will be placed in parts.
func (q *qp) beginWrite(whole bool) *terminateError {
	if whole {
		return nil
	}
	lease, fault := q.lease(q.rx.hdr.Offset, q.rx.left)
	if fault == nil {
		lease.Release()
	}
	return fault
}

// mustHold reports whether the Write in progress has to wait for its CRC.
func (q *qp) mustHold() bool {
	r := &q.rx
	if !q.terms.useCRC || !r.inFrame {
		return false
	}
	d := r.diversion
	// A completion that the owner has yet to see may vouch for vacant bytes.
	if d == nil || d.Key != r.hdr.STag || q.ready.Load() {
		return true
	}
	held := r.heldLen()
	off, size := r.hdr.Offset-uint64(held)-d.Addr, uint64(held+r.left)
	return off > uint64(d.Free) || size > uint64(d.Free)-off
}

func (r *receiver) heldLen() int {
	if r.held == nil {
		return 0
	}
	return len(r.held.b)
}

// diverted returns the part of the diversion's buffer that stands in for the
// first of n bytes at addr. What it takes has no gaps.
func (r *receiver) diverted(addr uint64, n int) []byte {
	d := r.diversion
	if d == nil || d.Key != r.hdr.STag {
		return nil
	}
	off := addr - d.Addr
	if off >= uint64(len(d.Buf)) || d.End > 0 && int(off) != d.End {
		return nil
	}
	return d.Buf[off:min(int(off)+n, len(d.Buf))]
}

// countDiverted records that n bytes at addr are where diverted said.
func (r *receiver) countDiverted(addr uint64, n int) {
	if d := r.diversion; n > 0 {
		off := int(addr - d.Addr)
		if d.End == 0 {
			d.Start = off
		}
		d.End = off + n
	}
}

// store puts p where bytes for addr belong.
func (q *qp) store(addr uint64, p []byte) *terminateError {
	lease, fault := q.lease(addr, len(p))
	if fault != nil {
		return fault
	}
	n := copy(q.rx.diverted(addr, len(p)), p)
	q.rx.countDiverted(addr, n)
	copy(lease.Buf[n:], p[n:])
	lease.Release()
	return nil
}

// holdingRoom returns the space for the rest of the payload, after what is held.
func (r *receiver) holdingRoom() []byte {
	if r.held == nil {
		r.held = borrow(r.left)
		r.held.b = r.held.b[:0]
	}
	return r.held.b[len(r.held.b):][:r.left]
}

func (r *receiver) countHeld(n int) { r.held.b = r.held.b[:len(r.held.b)+n] }

// storeHeld stores what is held, if anything is.
func (q *qp) storeHeld() *terminateError {
	r := &q.rx
	k := r.held
	if k == nil {
		return nil
	}
	r.held = nil
	defer k.release()
	return q.store(r.hdr.Offset-uint64(len(k.b)), k.b)
}

// placeWrite takes the next bytes of the Write in progress.
func (q *qp) placeWrite(p []byte) *terminateError {
	r := &q.rx
	if q.mustHold() {
		r.countHeld(copy(r.holdingRoom(), p))
		return nil
	}
	if fault := q.storeHeld(); fault != nil {
		return fault
	}
	return q.store(r.hdr.Offset, p)
}

// readWrite is readInPlace for a Write.
func (q *qp) readWrite(stage []byte) (int, int, error) {
	r := &q.rx
	if q.mustHold() {
		n, placed, err := q.readPayload(r.holdingRoom(), stage)
		r.countHeld(placed)
		return n, placed, err
	}
	addr := r.hdr.Offset
	if fault := q.storeHeld(); fault != nil {
		return 0, 0, r.blame(fault, nil)
	}
	lease, fault := q.lease(addr, r.left)
	if fault != nil {
		return 0, 0, r.blame(fault, nil)
	}
	defer lease.Release()
	dst := r.diverted(addr, r.left)
	if dst == nil {
		return q.readPayload(lease.Buf, stage)
	}
	n, placed, err := q.readPayload(dst, stage)
	r.countDiverted(addr, placed)
	return n, placed, err
}
