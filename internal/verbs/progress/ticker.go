package progress

import (
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/timerfd"
)

// All the drivers that run in real time share these, in place of a timer each.
var (
	normalTicker = ticker{period: checkInterval}
	lazyTicker   = ticker{period: lazyCheckInterval}
)

// A ticker runs the idle checks of many drivers, once in each period. It stops
// when no driver has asked for a check. From its first use it keeps one descriptor.
type ticker struct {
	period time.Duration

	mu      sync.Mutex
	timer   *timerfd.Timer
	running bool
	due     []*Driver

	// These are kept between runs, so that starting again does not allocate.
	runFunc  func()
	checking []*Driver // used only by run
}

// add schedules one check of d for the next tick. It returns false if the ticker
// cannot run, as on a system that has no timerfd.
func (t *ticker) add(d *Driver) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.running {
		if t.timer == nil {
			t.timer, t.runFunc = timerfd.New(), t.run
		}
		if t.timer == nil || !t.timer.Reset(t.period) {
			return false
		}
		t.running = true
		go t.runFunc()
	}
	t.due = append(t.due, d)
	return true
}

func (t *ticker) run() {
	for t.timer.Wait() {
		t.mu.Lock()
		if len(t.due) == 0 {
			t.running = false
			t.mu.Unlock()
			return
		}
		t.checking, t.due = t.due, t.checking[:0]
		t.timer.Reset(t.period)
		t.mu.Unlock()
		for _, d := range t.checking {
			d.tick()
		}
		clear(t.checking)
	}
}
