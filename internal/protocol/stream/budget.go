package stream

import (
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A budget counts the memory that the streams of this process hold beyond their
// base windows and base bounce buffers.
type budget struct {
	used    atomic.Int64
	holders atomic.Int64 // streams that hold some of it, or would like to
}

// Memory that a device pins has its own budget, because the system limits it.
var pinnedBudget, heapBudget budget

// An account is one stream's use of a budget.
type account struct {
	budget  *budget
	limit   int64 // for the whole budget
	domain  verbs.Domain
	holding bool  // the stream is counted in budget.holders
	regions int64 // how many the stream may grow: a window, and perhaps a bounce buffer
}

func newAccount(qp verbs.QP) account {
	a := account{budget: &heapBudget, limit: processBudget, domain: qp.Domain(), regions: 2}
	if sendsDirectly(qp.Caps()) {
		a.regions = 1
	}
	if limit := qp.Caps().MemoryLimit; limit > 0 {
		a.budget = &pinnedBudget
		a.limit = min(limit/2, processBudget) // half is left for new connections
	}
	return a
}

// share counts the stream among the budget's holders, and returns its fair share
// as the size of one region.
func (a *account) share() int {
	if !a.holding {
		a.holding = true
		a.budget.holders.Add(1)
	}
	return int(a.limit / a.regions / a.budget.holders.Load())
}

// leave stops counting the stream among the budget's holders.
func (a *account) leave() {
	if a.holding {
		a.holding = false
		a.budget.holders.Add(-1)
	}
}

// alloc returns n bytes of registered memory, or nil if the budget or the device
// refuses. That is not an error, because a stream works with its base memory.
func (a *account) alloc(n int, access verbs.Access) *verbs.Region {
	used := a.budget.used.Add(int64(n))
	if used <= a.limit {
		if r, err := a.domain.Alloc(n, access); err == nil {
			return r
		}
	}
	a.budget.used.Add(-int64(n))
	return nil
}

func (a *account) free(r *verbs.Region) {
	a.budget.used.Add(-int64(len(r.Buf)))
	_ = r.Close() // it fails only if the device has gone
}
