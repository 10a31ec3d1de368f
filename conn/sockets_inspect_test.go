package conn

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/plain"
)

// A fakeSource stands for a connection. If hang is not nil, reading it waits for that.
type fakeSource struct {
	hang     chan struct{}
	reads    atomic.Int64
	received atomic.Int64
}

func (f *fakeSource) read() {
	f.reads.Add(1)
	if f.hang != nil {
		<-f.hang
	}
}

func (*fakeSource) kind() SocketKind { return KindStream }

func (f *fakeSource) describe(s *Socket, _ *origin) {
	f.read()
	s.State = SocketOpen
}

func (f *fakeSource) traffic() traffic {
	f.read()
	return traffic{received: f.received.Load()}
}

func (r *registry) addFake(f *fakeSource) *record {
	rec := &record{source: f, provider: plain.Provider{}}
	r.add(rec)
	return rec
}

// states lists r, and returns the state of each ID.
func (r *registry) states(t *testing.T) map[uint64]SocketState {
	states, listed := make(map[uint64]SocketState), 0
	inspectAll(r.list(), func(s Socket) bool {
		states[s.ID] = s.State
		listed++
		return true
	})
	require.Len(t, states, listed, "an ID came twice")
	return states
}

func TestListingGetsPastStuckSockets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r registry
		working, hanging := new(fakeSource), &fakeSource{hang: make(chan struct{})}
		want := make(map[uint64]SocketState)
		for range 500 {
			want[r.addFake(hanging).id] = SocketStuck
			want[r.addFake(working).id] = SocketOpen
		}
		start := time.Now()
		require.Equal(t, want, r.states(t))
		require.Less(t, time.Since(start), stuckTime*3/2)

		start = time.Now()
		require.Equal(t, want, r.states(t))
		require.Zero(t, time.Since(start), "the second listing waited again")
		require.EqualValues(t, 500, hanging.reads.Load(), "the second listing left goroutines too")

		close(hanging.hang)
		synctest.Wait()
		for id, state := range r.states(t) {
			require.Equal(t, SocketOpen, state, id)
		}
	})
}

// A pausingSource stands for a busy process, in which all readers stop now and then.
type pausingSource struct {
	fakeSource
	mu            sync.Mutex
	resume        time.Time
	waiting, most int
}

func (p *pausingSource) describe(s *Socket, o *origin) {
	p.fakeSource.describe(s, o)
	p.mu.Lock()
	defer p.mu.Unlock()
	if s.ID%1000 == 0 {
		p.resume = time.Now().Add(stallTime * 3 / 2)
	}
	p.waiting++
	p.most = max(p.most, p.waiting)
	pause := time.Until(p.resume)
	p.mu.Unlock()
	time.Sleep(pause)
	p.mu.Lock()
	p.waiting--
}

func TestPausesDoNotMultiplyTheReaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r registry
		source := new(pausingSource)
		for range 15_000 {
			r.add(&record{source: source})
		}
		require.Len(t, r.states(t), 15_000)
		require.Less(t, source.most, 1000) // doubling at each pause would make thousands
	})
}

func TestASlowCallerFindsNothingStuck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r registry
		source := new(fakeSource)
		for range 1000 {
			r.addFake(source)
		}
		var last uint64
		inspectAll(r.list(), func(s Socket) bool {
			time.Sleep(time.Hour)
			require.Equal(t, SocketOpen, s.State)
			require.Equal(t, last+1, s.ID)
			last = s.ID
			return last < 100
		})
		// The bubble fails if the early end leaves a goroutine behind.
		synctest.Wait()
		require.Less(t, source.reads.Load(), int64(100+2*readAhead))
	})
}

func TestAStuckConnectionHoldsUpNoOther(t *testing.T) {
	var r registry
	hanging := &fakeSource{hang: make(chan struct{})}
	r.addFake(hanging)
	other := new(fakeSource)
	other.received.Store(5)
	rec := r.addFake(other)
	read := make(chan totals)
	go func() { read <- r.readTotals() }()
	for hanging.reads.Load() == 0 {
		runtime.Gosched()
	}

	r.remove(r.addFake(new(fakeSource)))
	r.remove(rec)
	// What arrives after the close is in no later total, so it must not be in this one.
	other.received.Store(9)
	close(hanging.hang)
	require.EqualValues(t, 5, (<-read).process.BytesReceived)
	require.EqualValues(t, 5, r.readTotals().process.BytesReceived)
}

func TestRecordsAreRemovedInAnyOrder(t *testing.T) {
	var r registry
	var all []*record
	for range 5 {
		all = append(all, r.addFake(new(fakeSource)))
	}
	closedEarly := &record{source: new(fakeSource)}
	for _, rec := range []*record{all[2], all[0], all[4], all[2], closedEarly} {
		r.remove(rec)
	}
	r.add(closedEarly)
	newest := r.addFake(new(fakeSource))
	require.Equal(t, []*record{all[1], all[3], newest}, r.list())
	require.EqualValues(t, 3, r.readTotals().process.Open)
}

// BenchmarkRecord is what the list and the counters add to opening and closing a connection.
func BenchmarkRecord(b *testing.B) {
	var r registry
	source := new(fakeSource)
	for range 100_000 {
		r.addFake(source)
	}
	b.ReportAllocs()
	for b.Loop() {
		r.remove(r.addFake(source))
	}
}
