package stream

import (
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A budget counts the memory that the streams of this process hold beyond their
// base windows and base bounce buffers.
//
// Active streams share a part of it equally. The memory of a paused stream may be
// full of unread data, and cannot be taken back. It counts only against the whole,
// so that it does not slow the active ones.
type budget struct {
	used    atomic.Int64
	paused  atomic.Int64 // the part of used that paused streams hold
	holders atomic.Int64 // active streams that hold some of it, or would like to
}

// Memory that a device pins has its own budget if the system limits it.
var pinnedBudget, heapBudget budget

// reservePaused counts n more bytes as paused, and reports whether they fit.
func (b *budget) reservePaused(n int) bool {
	if b.used.Add(int64(n)) > totalBudget {
		b.used.Add(-int64(n))
		return false
	}
	b.paused.Add(int64(n))
	return true
}

// releasePaused undoes reservePaused.
func (b *budget) releasePaused(n int) {
	b.paused.Add(-int64(n))
	b.used.Add(-int64(n))
}

// An account is one stream's use of a budget.
type account struct {
	budget *budget
	// activeLimit bounds the memory of the active streams, and totalLimit that of all.
	activeLimit, totalLimit int64
	domain                  verbs.Domain
	device                  *deviceCalls
	regions                 int64 // how many the stream may grow: a window, and perhaps a bounce buffer

	held int64 // it includes memory that is being registered or freed
	// active means that the stream is counted in budget.holders. Otherwise held is
	// counted in budget.paused.
	active bool
}

func newAccount(qp verbs.QP, device *deviceCalls) account {
	a := account{
		budget: &heapBudget, activeLimit: activeBudget, totalLimit: totalBudget,
		domain: qp.Domain(), device: device, regions: 2,
	}
	if sendsDirectly(qp.Caps()) {
		a.regions = 1
	}
	if limit := qp.Caps().MemoryLimit; limit > 0 {
		a.budget = &pinnedBudget
		a.activeLimit = min(limit/2, activeBudget) // half is left for new connections
		a.totalLimit = a.activeLimit
	}
	return a
}

// pinned reports whether the stream's memory counts against the system's limit.
func (a *account) pinned() bool { return a.budget == &pinnedBudget }

// share makes the stream active, and returns its fair share as the size of one region.
func (a *account) share() int {
	a.setActive(true)
	share := a.activeLimit / a.regions / a.budget.holders.Load()
	// Any stream may pause next. Once many have, windows get smaller as the budget
	// fills, so that it does not run out all at once.
	if paused := a.budget.paused.Load(); paused > a.activeLimit {
		share = min(share, (a.totalLimit-paused)/crowdedShares)
	}
	return int(share)
}

// setActive counts the stream as active or as paused.
func (a *account) setActive(active bool) {
	switch {
	case active && !a.active:
		a.budget.holders.Add(1)
		a.budget.paused.Add(-a.held)
	case !active && a.active:
		a.budget.holders.Add(-1)
		a.budget.paused.Add(a.held)
	}
	a.active = active
}

// alloc makes the stream active, and registers n bytes. It passes them to use, with
// the lock held, before it returns or later. It passes nil if the budget or the device
// refuses, which is not an error, because a stream works with its base memory.
func (a *account) alloc(n int, access verbs.Access, use func(*verbs.Region)) {
	a.setActive(true)
	a.held += int64(n)
	used := a.budget.used.Add(int64(n))
	if used > a.totalLimit || used-a.budget.paused.Load() > a.activeLimit {
		a.refund(n)
		use(nil)
		return
	}
	var region *verbs.Region
	a.device.run(func() { region, _ = a.domain.Alloc(n, access) }, func() {
		switch {
		case region == nil:
			a.refund(n)
		case a.device.conn.err != nil:
			a.free(region)
			region = nil
		}
		use(region)
		a.device.useNewMemoryMayUnlock()
	})
}

// free frees memory that alloc gave, before it returns or later.
func (a *account) free(r *verbs.Region) {
	n := len(r.Buf)
	a.device.release(r.Close, func() { a.refund(n) })
}

// refund gives n bytes back to the budget.
func (a *account) refund(n int) {
	a.held -= int64(n)
	if a.active {
		a.budget.used.Add(-int64(n))
	} else {
		a.budget.releasePaused(n)
	}
}
