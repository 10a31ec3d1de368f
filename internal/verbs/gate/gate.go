// Package gate bounds the handshakes that the process has in progress to each
// listener, so that a burst of dials finishes in turn and does not time out together.
//
// A turn is the right to run one handshake. A queue gives out the turns for one
// listener, path and [Kind], first come first served. Queues are separate so that a
// stopped listener, a dead path or an application that holds its requests delays
// nobody else. A queue exists only while somebody holds or awaits one of its turns.
//
// A queue's limit follows its listener's answers, as limit.go describes. A distant
// listener gets many handshakes at once, and an overloaded one, or one behind a congested
// link, gets few. Until they have had an answer, the queues of one host share a fixed
// number of turns.
//
// One mutex guards all state, and no other lock is taken under it. The package
// starts no goroutine. A queue of endpoints has a timer while it has waiters.
package gate

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

const (
	// initialTurns is how many handshakes may be in progress to a host before the
	// queue that asks has had an answer. Each queue may always have one.
	initialTurns = 16
	// minTurns keeps one lost handshake from stopping a queue that has a lower limit.
	// It too applies only while the host has fewer than initialTurns.
	minTurns = 4
)

// A Kind says what a handshake is for.
type Kind uint8

// The kinds of handshake.
const (
	// Stream opens a stream, the first path of a multipath connection, or a link
	// for connected datagrams.
	Stream Kind = iota
	// Join adds a path to a multipath connection.
	Join
	// Probe opens a measuring connection.
	Probe
	// Endpoint opens an endpoint. The listener's application decides when to answer.
	Endpoint
)

type hostKey struct {
	provider provider.Provider
	addr     netip.Addr
}

type queueKey struct {
	host                      hostKey
	port                      uint16
	kind                      Kind
	local                     netip.Addr
	flowLabel                 uint32
	sourceLID, destinationLID uint16
}

func keyOf(path provider.Path, kind Kind) queueKey {
	key := queueKey{
		host:      hostKey{provider: path.Provider, addr: path.Remote.Addr()},
		port:      path.Remote.Port(),
		kind:      kind,
		local:     path.Local,
		flowLabel: path.FlowLabel,
	}
	if ib := path.InfiniBand; ib != nil {
		key.sourceLID, key.destinationLID = ib.SourceLID, ib.DestinationLID
	}
	return key
}

var (
	mu     sync.Mutex
	queues = make(map[queueKey]*queue)
	// inProgress counts the turns that are held, for each host that has any.
	inProgress = make(map[hostKey]int)
)

type queue struct {
	key     queueKey
	users   int       // the turns that are held or awaited
	waiters list.List // of *Turn, oldest first
	// counted is the number of turns that are held and count against limit. Those of
	// an earlier epoch do not: see stalledLocked.
	counted, epoch int
	limit          limit

	answers    int
	lastAnswer time.Time
	stallTimer *time.Timer // nil unless endpoints are waiting
}

// A Turn is the right to run one handshake.
type Turn struct {
	queue   *queue
	timeout time.Duration
	granted chan struct{} // nil if the turn did not wait

	// These are set when the turn begins.
	began         time.Time
	epoch         int
	answersBefore int
}

// Enter waits for a turn to run one handshake along path, and fails only with ctx's
// error. timeout is the dial's failure timeout. If Enter has to wait it first calls
// waiting, unless that is nil.
//
// Enter has no deadline of its own. A caller should give up when a failure timeout
// has passed both since it began and since [LastAnswer].
func Enter(ctx context.Context, path provider.Path, kind Kind, timeout time.Duration, waiting func()) (*Turn, error) {
	t, place := enqueue(keyOf(path, kind), timeout, false)
	return t.await(ctx, place, waiting)
}

// Reenter is Enter for a dial that has had a turn and tries again. It goes to the front
// of the queue, since it came before those that still wait for their first.
func Reenter(ctx context.Context, path provider.Path, kind Kind, timeout time.Duration) (*Turn, error) {
	t, place := enqueue(keyOf(path, kind), timeout, true)
	return t.await(ctx, place, nil)
}

func (t *Turn) await(ctx context.Context, place *list.Element, waiting func()) (*Turn, error) {
	if place == nil {
		return t, nil
	}
	if waiting != nil {
		waiting()
	}
	select {
	case <-t.granted:
		return t, nil
	case <-ctx.Done():
		t.cancel(place)
		return nil, ctx.Err()
	}
}

// Await is [Enter] with the deadline that Enter describes, after which it fails with
// context.DeadlineExceeded. It also returns that deadline, for the handshake.
func Await(ctx context.Context, path provider.Path, kind Kind, timeout time.Duration) (*Turn, time.Time, error) {
	began := time.Now()
	t, place := enqueue(keyOf(path, kind), timeout, false)
	if place == nil {
		return t, began.Add(timeout), nil
	}
	deadline := func() time.Time {
		if last := LastAnswer(path, kind); last.After(began) {
			return last.Add(timeout)
		}
		return began.Add(timeout)
	}
	for ctx.Err() == nil && time.Now().Before(deadline()) {
		select {
		case <-t.granted:
			return t, deadline(), nil
		case <-time.After(time.Until(deadline())):
		case <-ctx.Done():
		}
	}
	t.cancel(place)
	return nil, time.Time{}, cmp.Or(ctx.Err(), context.DeadlineExceeded)
}

// LastAnswer returns when the listener last answered a handshake in the queue for
// path and kind. It is zero if none was answered, or if nobody is in that queue.
func LastAnswer(path provider.Path, kind Kind) time.Time {
	mu.Lock()
	defer mu.Unlock()
	if q := queues[keyOf(path, kind)]; q != nil {
		return q.lastAnswer
	}
	return time.Time{}
}

// enqueue returns a turn, with its place among the waiters if it has not begun.
func enqueue(key queueKey, timeout time.Duration, atFront bool) (*Turn, *list.Element) {
	mu.Lock()
	defer mu.Unlock()
	q := queues[key]
	if q == nil {
		q = &queue{key: key, limit: limit{window: initialTurns}}
		queues[key] = q
	}
	q.users++
	t := &Turn{queue: q, timeout: timeout}
	q.admitLocked()
	if q.waiters.Len() == 0 && q.hasRoomLocked() {
		t.beginLocked()
		return t, nil
	}
	t.granted = make(chan struct{})
	place := q.waiters.PushBack(t)
	if atFront {
		q.waiters.MoveToFront(place)
	}
	q.watchForStallLocked()
	return t, place
}

func (q *queue) hasRoomLocked() bool {
	if q.counted < max(q.limit.turns(), 1) {
		return true
	}
	mayShare := q.answers == 0 || q.counted < minTurns
	return mayShare && inProgress[q.key.host] < initialTurns
}

// admitLocked gives turns to the oldest waiters while there is room.
func (q *queue) admitLocked() {
	for q.waiters.Len() > 0 && q.hasRoomLocked() {
		t := q.waiters.Remove(q.waiters.Front()).(*Turn)
		t.beginLocked()
		close(t.granted)
		q.stopStallTimerLocked()
	}
	q.watchForStallLocked()
}

func (t *Turn) beginLocked() {
	q := t.queue
	q.counted++
	inProgress[q.key.host]++
	t.began = time.Now()
	t.epoch = q.epoch
	t.answersBefore = q.answers
}

// cancel gives up a turn that was waiting at place, and may have begun since.
func (t *Turn) cancel(place *list.Element) {
	mu.Lock()
	defer mu.Unlock()
	select {
	case <-t.granted:
		t.endLocked()
	default:
		t.queue.waiters.Remove(place)
	}
	t.queue.releaseLocked()
}

// Leave ends the turn, with the result of its handshake. It must be called once.
// Both a connection and a refusal are answers.
func (t *Turn) Leave(result error) {
	_, refused := errors.AsType[*verbs.RejectError](result)
	mu.Lock()
	defer mu.Unlock()
	if result == nil || refused {
		t.recordAnswerLocked(refused)
	}
	t.endLocked()
	t.queue.releaseLocked()
}

func (t *Turn) endLocked() {
	q := t.queue
	if t.epoch == q.epoch {
		q.counted--
	}
	inProgress[q.key.host]--
	if inProgress[q.key.host] == 0 {
		delete(inProgress, q.key.host)
	}
}

// releaseLocked follows the departure of one user.
func (q *queue) releaseLocked() {
	q.users--
	if q.users == 0 {
		delete(queues, q.key)
	}
	q.admitLocked()
}

func (t *Turn) recordAnswerLocked(refused bool) {
	q := t.queue
	q.lastAnswer = time.Now()
	q.answers++
	q.limit.update(sample{
		took:       max(q.lastAnswer.Sub(t.began), time.Microsecond),
		answers:    q.answers - t.answersBefore,
		timeout:    t.timeout,
		refused:    refused,
		othersWait: q.waiters.Len() > 0,
	})
}

// watchForStallLocked keeps a timer running for as long as endpoints are waiting.
func (q *queue) watchForStallLocked() {
	if q.key.kind != Endpoint || q.waiters.Len() == 0 {
		q.stopStallTimerLocked()
		return
	}
	if q.stallTimer != nil {
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(q.waiters.Front().Value.(*Turn).timeout/4, func() {
		mu.Lock()
		defer mu.Unlock()
		if q.stallTimer == timer {
			q.stalledLocked()
		}
	})
	q.stallTimer = timer
}

func (q *queue) stopStallTimerLocked() {
	if q.stallTimer != nil {
		q.stallTimer.Stop()
		q.stallTimer = nil
	}
}

// stalledLocked lets more endpoints in, when none has had a turn for a quarter of the
// failure timeout. The listener's application may be holding the requests that it
// has, even until it has seen others. Those stop counting against the limit.
func (q *queue) stalledLocked() {
	q.limit.restart(4 * q.counted)
	q.counted = 0
	q.epoch++
	q.admitLocked()
}
