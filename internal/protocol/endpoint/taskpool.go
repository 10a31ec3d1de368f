package endpoint

import "time"

const (
	// keptTasks is how many free tasks are too few to be worth a timer.
	keptTasks = 8
	// trimInterval is how long free tasks must go unused before they are dropped.
	trimInterval = 2 * time.Second
)

// A taskPool reuses tasks, so that steady work allocates nothing.
type taskPool struct {
	free  []*task
	inUse int

	// onTimer takes the endpoint's lock and calls trim. If it is nil, the pool never shrinks.
	onTimer  func()
	timer    *time.Timer
	timerSet bool
	// fewestFree is the least length of free since the timer was set.
	fewestFree int
}

// get returns a task for w. Its local memory is w.Buf followed by more.
func (p *taskPool) get(w *Work, more [][]byte, reportTo recipient) *task {
	var t *task
	if last := len(p.free) - 1; last >= 0 {
		t = p.free[last]
		p.free = p.free[:last]
		p.fewestFree = min(p.fewestFree, last)
	} else {
		t = new(task)
	}
	p.inUse++
	t.reportTo = reportTo
	t.op = w.verb()
	t.remote = w.Remote
	t.immediate = w.Immediate
	t.charged = false
	t.result = Completion{ID: w.ID, Op: w.Op}
	t.memory.Set(w.Buf, more)
	return t
}

// put takes back a task that is on no list, and has nothing mapped or to deregister.
func (p *taskPool) put(t *task) {
	p.inUse--
	p.free = append(p.free, t)
	if !p.timerSet && len(p.free) > keptTasks {
		p.scheduleTrim()
	}
}

func (p *taskPool) scheduleTrim() {
	if p.onTimer == nil {
		return
	}
	p.timerSet = true
	p.fewestFree = len(p.free)
	if p.timer == nil {
		p.timer = time.AfterFunc(trimInterval, p.onTimer)
	} else {
		p.timer.Reset(trimInterval)
	}
}

// trim drops the tasks that have been free since the timer was set, unless they are few.
// It reports whether it has dropped any.
func (p *taskPool) trim() bool {
	p.timerSet = false
	dropped := p.fewestFree > keptTasks
	if dropped {
		p.free = append([]*task(nil), p.free[p.fewestFree:]...) // an empty clone would keep the array
	}
	if len(p.free) > keptTasks {
		p.scheduleTrim()
	}
	return dropped
}

// stopTrimming stops the timer for good.
func (p *taskPool) stopTrimming() {
	p.onTimer = nil
	if p.timer != nil {
		p.timer.Stop()
	}
}

// trimTasks frees what a past burst of work needed. It takes the lock.
func (e *Endpoint) trimTasks() {
	e.driver.Lock()
	defer e.driver.Unlock()
	if e.tasks.trim() {
		e.sends.requests = nil
		e.receives.requests = nil
	}
}
