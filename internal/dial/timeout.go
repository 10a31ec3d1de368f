package dial

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/instant"
	"github.com/rdmaconn/rdmaconn/internal/verbs/gate"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
)

// A connectTimeout ends the attempts of one dial after the failure timeout. While an
// attempt waits for its turn, each answer that the peer gives to another dial starts
// the time afresh, since the peer is then busy and not silent.
type connectTimeout struct {
	length time.Duration

	mu      sync.Mutex
	start   time.Time
	waiting map[*attempt]struct{}
	hosts   []netip.Addr // those that the attempts have tried
	timer   *time.Timer
	cancel  context.CancelCauseFunc // nil after stop, so that the context can be freed
}

// withConnectTimeout returns a context that ends with the timeout, and whose cause is
// then a connectTimeoutError. The caller must call stop.
func withConnectTimeout(ctx context.Context, length time.Duration) (context.Context, *connectTimeout) {
	ctx, cancel := context.WithCancelCause(ctx)
	t := &connectTimeout{length: length, start: time.Now(), cancel: cancel}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer = time.AfterFunc(length, t.expire)
	return ctx, t
}

// deadline returns when the time runs out, unless the peer answers another dial first.
func (t *connectTimeout) deadline() time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.deadlineLocked()
}

func (t *connectTimeout) deadlineLocked() time.Time {
	for a := range t.waiting {
		t.start = instant.Later(t.start, gate.LastAnswer(a.status().path, a.kind))
	}
	return t.start.Add(t.length)
}

// halfway returns the time by which half of what was left at from has passed.
func (t *connectTimeout) halfway(from time.Time) time.Time {
	deadline := t.deadline()
	from = instant.Later(from, deadline.Add(-t.length))
	return from.Add(deadline.Sub(from) / 2)
}

// lastChance returns the latest time at which another candidate is worth starting.
func (t *connectTimeout) lastChance() time.Time { return t.deadline().Add(-t.length / 8) }

// addHost lets congestion on the way to host extend the time.
func (t *connectTimeout) addHost(host netip.Addr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.hosts = append(t.hosts, host)
}

// beginWait notes that a waits for its turn, until endWait.
func (t *connectTimeout) beginWait(a *attempt) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.waiting == nil {
		t.waiting = make(map[*attempt]struct{})
	}
	t.waiting[a] = struct{}{}
}

func (t *connectTimeout) endWait(a *attempt) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.deadlineLocked() // counts the answer that made room
	delete(t.waiting, a)
}

func (t *connectTimeout) expire() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.cancel == nil {
		return
	}
	deadline := t.deadlineLocked()
	for _, host := range t.hosts {
		deadline = instant.Later(deadline, liveness.HandshakeDeadline(host, t.start, t.length))
	}
	if left := time.Until(deadline); left > 0 {
		t.timer.Reset(left)
		return
	}
	t.cancel(connectTimeoutError(t.length))
}

// stop ends the context.
func (t *connectTimeout) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer.Stop()
	t.cancel(nil)
	t.cancel = nil
}

// never is later than any time at which a dial does something.
var never = time.Date(9999, time.January, 1, 0, 0, 0, 0, time.UTC)
