//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"net/netip"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A memory window is a second key to a region's pages, with rights of its own. Unlike a second
// region it pins nothing. One of type 1 serves every queue pair of its domain, and no peer can
// invalidate it. It is bound by a work request, and outlasts the queue pair that took that.

// RegisterWithWindow implements verbs.DeviceDomain.
func (m *domain) RegisterWithWindow(buf []byte, access verbs.Access) (whole, window *verbs.Region, err error) {
	if !m.dev.quirks.hasWindows {
		whole, err = m.Register(buf, access)
		return whole, nil, err
	}
	whole, err = m.addRegion(buf, false, func(r *region) (uint64, error) {
		addr := ffi.AddressOf(&buf[0])
		mr, errno := ffi.RegMRWithOptions(m.pd, addr, len(buf), accessFlags(access)|ffi.AccessBindWindow)
		if errno != 0 {
			return 0, m.dev.registrationError(buf, access, errno)
		}
		r.mr = mr
		r.window = m.newWindow(&ffi.MWBind{
			Flags: ffi.SendSignaled, MR: mr, Addr: addr, Length: uint64(len(buf)), Access: ffi.AccessRemoteRead,
		})
		if r.window != nil {
			window = &verbs.Region{Buf: buf, Addr: uint64(addr), RemoteKey: r.window.RemoteKey, Close: r.closeWindow}
		}
		return uint64(addr), nil
	})
	if err != nil {
		return nil, nil, err
	}
	return whole, window, nil
}

// newWindow returns a bound window, or nil. Firmware or an older kernel may have no windows, and
// a port with no address cannot bind one. The caller has the same remedy for every cause.
func (m *domain) newWindow(bind *ffi.MWBind) *ffi.MW {
	window, errno := ffi.AllocMW(m.dev.ctx, m.pd)
	if errno != 0 {
		return nil
	}
	if !m.bindWindow(window, bind) {
		_ = ffi.DeallocMW(m.dev.ctx, window)
		return nil
	}
	return window
}

// bindWindow binds window through a queue pair that it makes for the purpose, and reports whether
// that has worked.
func (m *domain) bindWindow(window *ffi.MW, bind *ffi.MWBind) bool {
	const polls, pollPeriod = 2000, time.Millisecond
	d := m.dev
	cq, errno := ffi.CreateCQ(d.ctx, 1, nil, 0)
	if errno != 0 {
		return false
	}
	defer ffi.DestroyCQ(cq)
	qp := m.newLoopbackQP(cq)
	if qp == nil {
		return false
	}
	defer ffi.DestroyQP(qp)
	if ffi.BindMW(d.ctx, qp, window, bind) != 0 {
		return false
	}
	for range polls {
		var wc ffi.WC
		if ffi.PollOne(d.ctx, cq, &wc) {
			return wc.Status == ffi.WCSuccess
		}
		time.Sleep(pollPeriod)
	}
	return false
}

// newLoopbackQP returns a queue pair that is ready to send, or nil. Only a connected one gets to
// that state, so it is connected to itself, by the first of the device's addresses that will do.
func (m *domain) newLoopbackQP(cq uintptr) *ffi.QP {
	if !ffi.HasGIDTable() {
		return nil
	}
	entries, _ := ffi.GIDTable(m.dev.ctx)
	for _, e := range entries {
		// On RoCE, Linux looks up a route to the address, and a link-local one may have none.
		if e.Type != ffi.GIDInfiniBand && netip.AddrFrom16(e.GID).IsLinkLocalUnicast() {
			continue
		}
		qp, errno := ffi.CreateQP(m.pd, &ffi.QPInitAttr{
			Type: ffi.QPTypeRC, SendCQ: cq, RecvCQ: cq, SendDepth: 1, RecvDepth: 1, SendSGEs: 1, RecvSGEs: 1,
		})
		if errno != 0 {
			return nil
		}
		if m.dev.connectToItself(qp, e) {
			return qp
		}
		ffi.DestroyQP(qp)
	}
	return nil
}

// connectToItself reports whether it could take qp to RTS. qp allows no remote access.
func (d *device) connectToItself(qp *ffi.QP, self ffi.GIDEntry) bool {
	port, err := d.cachedPort(int(self.Port))
	if err != nil {
		return false
	}
	attr := &ffi.QPAttr{
		Port: uint8(self.Port), MTU: port.ActiveMTU, DestQP: qp.Num,
		AH: ffi.AHAttr{
			Port: uint8(self.Port), DLID: port.LID,
			Global: 1, DGID: self.GID, SGIDIndex: uint8(self.Index), HopLimit: 1,
		},
	}
	enter := func(state uint32, mask int32) bool {
		attr.State = state
		return ffi.ModifyQP(qp, attr, ffi.MaskState|mask) == 0
	}
	return enter(ffi.StateInit, ffi.MaskInit) &&
		enter(ffi.StateRTR, ffi.MaskAddress|ffi.MaskRecvPSN|ffi.MaskResponder) &&
		enter(ffi.StateRTS, ffi.MaskSendPSN|ffi.MaskRequester)
}

func (r *region) closeWindow() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.closeWindowLocked()
}

func (r *region) closeWindowLocked() error {
	if r.window == nil {
		return nil
	}
	d := r.domain.dev
	if errno := ffi.DeallocMW(d.ctx, r.window); !d.hasFreed(errno) {
		return callError("ibv_dealloc_mw", errno)
	}
	r.window = nil
	return nil
}

// hasFreed reports whether an object is gone, given the result of the call that frees it. EIO
// means that the device has been removed, which freed all.
func (d *device) hasFreed(errno syscall.Errno) bool {
	return errno == 0 || errno == syscall.EIO || d.removed()
}
