package progress

import (
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/timerfd"
)

// These stand in for the timers of all the drivers that work in real time.
var (
	pulse     = ticker{period: grace}
	slowPulse = ticker{period: longGrace}
)

// A ticker visits drivers once in each period, for as long as any asks. It keeps
// one descriptor from its first use on.
type ticker struct {
	period time.Duration

	mu      sync.Mutex
	timer   *timerfd.Timer
	running bool
	due     []*Driver
}

// join has d visited at the next tick, and reports whether it will be.
func (t *ticker) join(d *Driver) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.running {
		if t.timer == nil {
			t.timer = timerfd.New()
		}
		if t.running = t.timer != nil && t.timer.Reset(t.period); !t.running {
			return false
		}
		go t.run()
	}
	t.due = append(t.due, d)
	return true
}

func (t *ticker) run() {
	var visiting []*Driver
	for t.timer.Wait() {
		t.mu.Lock()
		if len(t.due) == 0 {
			t.running = false
			t.mu.Unlock()
			return
		}
		visiting, t.due = t.due, visiting[:0]
		t.timer.Reset(t.period)
		t.mu.Unlock()
		for _, d := range visiting {
			d.visit()
		}
		clear(visiting)
	}
}
