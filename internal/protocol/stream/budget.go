package stream

import (
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A budget counts the memory that streams hold beyond their base.
type budget struct {
	used    atomic.Int64
	holders atomic.Int64 // streams that hold some, or would like to
}

// Memory that a device pins is limited apart from the rest.
var pinnedBudget, heapBudget budget

// An account is one stream's use of a budget.
type account struct {
	budget  *budget
	limit   int64
	domain  verbs.Domain
	holding bool
	regions int64 // that the stream may grow: a window, and perhaps a stage
}

func newAccount(qp verbs.QP) account {
	a := account{budget: &heapBudget, limit: processBudget, domain: qp.Domain(), regions: 2}
	if sendsDirectly(qp.Caps()) {
		a.regions = 1
	}
	if limit := qp.Caps().MemoryLimit; limit > 0 {
		// Half is left for new connections.
		a.budget, a.limit = &pinnedBudget, min(limit/2, processBudget)
	}
	return a
}

// share returns the size of region that is this stream's due.
func (a *account) share() int {
	if !a.holding {
		a.holding = true
		a.budget.holders.Add(1)
	}
	return int(a.limit / a.regions / a.budget.holders.Load())
}

// leave stops counting the stream among those that share the budget.
func (a *account) leave() {
	if a.holding {
		a.holding = false
		a.budget.holders.Add(-1)
	}
}

// alloc returns nil if the memory cannot be had: a stream works without it.
func (a *account) alloc(n int, access verbs.Access) *verbs.Region {
	if a.budget.used.Add(int64(n)) <= a.limit {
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
