package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	engine "github.com/rdmaconn/rdmaconn/internal/protocol/transfer"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// This file checks the package's promises against random use, while model_faults_test.go breaks
// the network. Memory that nothing may touch is filled with a mark that no data has, and is checked
// later: by then the network has delivered what it held.

var (
	seeds     = flag.Int("seeds", 120, "how many seeds the model check runs")
	firstSeed = flag.Int("first-seed", 0, "the first of them")
)

const (
	modelPage    = 3000 // so that blocks and packets do not line up
	modelPages   = 16   // of each worker
	modelWorkers = 3
	ownerMark    = 0xee
	localMark    = 0xdd
)

func TestModel(t *testing.T) {
	var total outcomes
	for seed := range testsize.FewerIfSlow(*seeds) {
		t.Run(fmt.Sprint(*firstSeed+seed), func(t *testing.T) {
			m := runModel(t, uint64(*firstSeed+seed))
			require.Empty(t, m.faults)
			total.add(m.outcomes)
		})
	}
	t.Logf("%+v", total)
	if total.runs >= 100 {
		for _, n := range []int64{total.succeeded, total.cancelled, total.revoked, total.unsettled, total.resent, total.cutoffs} {
			require.Positive(t, n, "the seeds have to reach every outcome: %+v", total)
		}
	}
}

func TestModelFailsWithoutTheFence(t *testing.T) {
	engine.RemoveFence(t)
	if testsize.Race() {
		t.Skip("a late Write is a data race too")
	}
	var faults []string
	for seed := uint64(0); seed < 200 && len(faults) == 0; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { faults = runModel(t, seed).faults })
	}
	require.NotEmpty(t, faults)
	require.Contains(t, faults[0], "landed in the lease after")
}

type outcomes struct{ runs, succeeded, cancelled, revoked, unsettled, resent, cutoffs int64 }

func (o *outcomes) add(more outcomes) {
	o.runs++
	o.succeeded += more.succeeded
	o.cancelled += more.cancelled
	o.revoked += more.revoked
	o.unsettled += more.unsettled
	o.resent += more.resent
	o.cutoffs += more.cutoffs
}

// A model is one seed's run.
type model struct {
	*rig
	network *faultyNetwork

	mu     sync.Mutex
	faults []string
	outcomes
}

func (m *model) failf(format string, args ...any) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.faults = append(m.faults, fmt.Sprintf(format, args...))
}

func runModel(t *testing.T, seed uint64) (m *model) {
	if seed%2 == 0 {
		engine.UseAdapters(t)
	}
	synctest.Test(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(seed, 0))
		m = new(model)
		m.rig, m.network = newFaultyRig(t, seed, random)
		workers := make([]*worker, modelWorkers)
		for i := range workers {
			workers[i] = &worker{model: m, random: rand.New(rand.NewPCG(seed, uint64(i+1))), base: i * modelPages * modelPage}
			workers[i].markAll()
		}
		workers[0].useLease(false) // opens the rails while all paths work
		for range 2 {
			stop := m.network.start()
			var running sync.WaitGroup
			for _, w := range workers {
				running.Go(func() {
					for range 4 {
						w.useLease(true)
					}
				})
			}
			running.Wait()
			m.countRails()
			stop()
		}
		time.Sleep(maxHold + 2*modelTimeout)
		m.network.mustWork = true
		for _, w := range workers {
			w.useLease(false)
		}
	})
	return m
}

func (m *model) countRails() {
	m.cutoffs = max(m.cutoffs, m.owner.Stats().Cutoffs)
	for _, r := range m.initiator.Stats().Rails {
		m.resent += r.BytesResent
	}
}

// A worker has pages of its own in each pool. Between transfers they hold the marks.
type worker struct {
	*model
	random *rand.Rand
	base   int
}

func (w *worker) ownerPages() []byte { return w.owner.memory[w.base:][:modelPages*modelPage] }
func (w *worker) localPages() []byte { return w.initiator.memory[w.base:][:modelPages*modelPage] }

func fill(b []byte, mark byte) { copy(b, bytes.Repeat([]byte{mark}, len(b))) }

func isAll(b []byte, mark byte) bool { return bytes.Count(b, []byte{mark}) == len(b) }

func (w *worker) markAll() {
	fill(w.ownerPages(), ownerMark)
	fill(w.localPages(), localMark)
}

func (w *worker) checkMarks(after string) {
	if !isAll(w.ownerPages(), ownerMark) {
		w.failf("bytes landed in the lease after %s", after)
	}
	if !isAll(w.localPages(), localMark) {
		w.failf("bytes landed in the local pool after %s", after)
	}
	w.markAll()
}

// pause returns a time from microseconds to about a second.
func pause(random *rand.Rand) time.Duration {
	return time.Duration(random.Int64N(10<<random.IntN(18))) * time.Microsecond
}

// A modelLease is a lease, with what its owner knows of it.
type modelLease struct {
	*transfer.Lease
	ranges []transfer.Range
	// mu is held while the test reads or marks the ranges. revokedWith has what they held once
	// Revoke had returned, and is nil until then.
	mu          sync.Mutex
	revoking    bool
	revokedWith []byte
	// The lease has to get least notices, and may get most.
	notices, least, most int
}

// contentsLocked returns the lease's ranges, laid end to end.
func (w *worker) contentsLocked(l *modelLease) (b []byte) {
	if l.revokedWith != nil {
		return l.revokedWith
	}
	for _, r := range l.ranges {
		b = append(b, w.owner.memory[r.Offset:][:r.Len]...)
	}
	return b
}

func (w *worker) setLocked(l *modelLease, b []byte) {
	for _, r := range l.ranges {
		b = b[copy(w.owner.memory[r.Offset:][:r.Len], b):]
	}
}

func (w *worker) revoke(l *modelLease) {
	l.mu.Lock()
	l.revoking = true
	l.mu.Unlock()
	if err := l.Revoke(); err != nil {
		w.failf("Revoke: %v", err)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.revokedWith == nil {
		l.revokedWith = w.contentsLocked(l)
		w.setLocked(l, bytes.Repeat([]byte{ownerMark}, len(l.revokedWith)))
	}
}

// useLease lends some of the worker's pages, makes a few transfers and revokes the lease. If it may
// interfere, it sometimes cancels a transfer, or revokes while one is under way.
func (w *worker) useLease(interferes bool) {
	l := new(modelLease)
	for _, page := range w.random.Perm(modelPages)[:1+w.random.IntN(modelPages)] {
		l.ranges = append(l.ranges, transfer.Range{Offset: w.base + page*modelPage, Len: modelPage})
	}
	var err error
	l.Lease, err = w.owner.pool.Lease(conn.RemoteRead|conn.RemoteWrite, l.ranges...)
	if err != nil {
		if w.network.mustWork {
			w.failf("Lease: %v", err)
		}
		return
	}
	var revoker sync.WaitGroup
	if interferes && w.random.IntN(3) == 0 {
		delay := pause(w.random)
		revoker.Go(func() {
			time.Sleep(delay)
			w.revoke(l)
		})
	}
	for i, settled := w.random.IntN(3), true; i >= 0 && settled; i-- {
		settled = w.transfer(l, interferes && w.random.IntN(3) == 0)
	}
	revoker.Wait()
	w.revoke(l)
	if bytes.IndexByte(l.revokedWith, localMark) >= 0 {
		w.failf("the local pool was read after the outcome")
	}
	time.Sleep(pause(w.random))
	w.checkMarks("Revoke")
	for err == nil {
		if _, err = l.Wait(context.Background()); err == nil {
			l.notices++
		}
	}
	if l.notices < l.least || l.notices > l.most || !errors.Is(err, transfer.ErrRevoked) {
		w.failf("%d notices where there should be %d to %d, and then %v", l.notices, l.least, l.most, err)
	}
}

// split returns blocks that cover size bytes at the start of the lease and of the local pages.
func (w *worker) split(size int) (blocks []transfer.Block) {
	for at := 0; at < size; {
		n := min(1+w.random.IntN(3*modelPage), size-at)
		blocks = append(blocks, transfer.Block{Local: w.base + at, Remote: at, Len: n})
		at += n
	}
	w.random.Shuffle(len(blocks), func(i, j int) { blocks[i], blocks[j] = blocks[j], blocks[i] })
	return blocks
}

// transfer writes or reads the whole lease, checks the result, and reports whether that is settled.
func (w *worker) transfer(l *modelLease, cancels bool) (settled bool) {
	w.checkMarksOf(l, "the last outcome")
	data := make([]byte, l.Ticket().Len())
	for i, salt := 0, w.random.IntN(127); i < len(data); i++ {
		data[i] = byte((i + i/127 + salt) % 127)
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
	defer cancel()
	if cancels {
		defer time.AfterFunc(pause(w.random)/8, cancel).Stop()
	}
	var err error
	// A late copy of a Read's request is answered again, and the answer is dropped. The race detector
	// would see that it reads pages which are being marked.
	if w.random.IntN(3) > 0 || testsize.Race() {
		err = w.write(ctx, l, data)
	} else {
		err = w.read(ctx, l, data)
	}
	fill(w.localPages(), localMark)
	settled = !errors.Is(err, transfer.ErrUnsettled)
	l.mu.Lock()
	w.record(l, err, cancels)
	if settled && l.revokedWith == nil {
		w.setLocked(l, bytes.Repeat([]byte{ownerMark}, len(data)))
	}
	l.mu.Unlock()
	time.Sleep(pause(w.random))
	return settled
}

func (w *worker) checkMarksOf(l *modelLease, after string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	w.checkMarks(after)
}

func (w *worker) write(ctx context.Context, l *modelLease, data []byte) error {
	check := func(when string) {
		l.mu.Lock()
		defer l.mu.Unlock()
		if !slices.Equal(w.contentsLocked(l), data) {
			w.failf("a wrong block %s", when)
		}
	}
	copy(w.localPages(), data)
	waitCtx, stopWaiting := context.WithCancel(context.Background())
	var waiter sync.WaitGroup
	waiter.Go(func() {
		for l.notices < l.least { // those of earlier Reads
			if _, err := l.Wait(waitCtx); err != nil {
				return
			}
			l.notices++
		}
		if notice, err := l.Wait(waitCtx); err == nil {
			l.notices++
			check("at the notice")
			if notice != (transfer.Notice{Op: conn.OpWrite, Len: len(data)}) {
				w.failf("the notice %+v for a Write of %d bytes", notice, len(data))
			}
		}
	})
	err := w.initiator.pool.Write(ctx, l.Ticket(), w.split(len(data))...)
	stopWaiting()
	waiter.Wait()
	if err == nil {
		check("after a Write")
		if l.notices != l.least+1 {
			w.failf("a Write has succeeded before its notice")
		}
	}
	return err
}

func (w *worker) read(ctx context.Context, l *modelLease, data []byte) error {
	l.mu.Lock()
	if l.revokedWith == nil {
		w.setLocked(l, data)
	}
	l.mu.Unlock()
	err := w.initiator.pool.Read(ctx, l.Ticket(), w.split(len(data))...)
	got := w.localPages()[:len(data)]
	if err == nil && !slices.Equal(got, data) {
		w.failf("a wrong block after a Read")
	}
	if bytes.IndexByte(got, ownerMark) >= 0 {
		w.failf("the lease was read after Revoke")
	}
	return err
}

// record counts an outcome, and checks that a failure had a cause. It needs l.mu.
func (w *worker) record(l *modelLease, err error, cancels bool) {
	isCancelled := cancels && errors.Is(err, context.Canceled)
	isRevoked := l.revoking && errors.Is(err, transfer.ErrRevoked)
	if errors.Is(err, context.DeadlineExceeded) || (err != nil && !isCancelled && !isRevoked && w.network.mustWork) {
		w.failf("a transfer has failed for no reason: %v", err)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case err == nil:
		l.least++
		l.most++
		w.succeeded++
	case errors.Is(err, transfer.ErrUnsettled):
		l.most++
		w.unsettled++
	case isCancelled:
		w.cancelled++
	case isRevoked:
		w.revoked++
	}
}
