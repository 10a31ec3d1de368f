package conn

import (
	"sync/atomic"
	"time"
)

// Reading a socket takes its locks, which a call that hangs in a driver may hold. So other
// goroutines do the reading, and the caller of Sockets waits for them for a limited time.

const (
	// stallTime is how long a listing waits for a result before it doubles its readers.
	// Doubling gets past any number of stuck sockets in a few steps.
	stallTime = 20 * time.Millisecond
	// stuckTime is how long a listing waits for a result once every socket has a reader.
	stuckTime = time.Second
	// readAhead bounds the results that wait for the caller.
	readAhead = 64
)

// A listing is one pass over the records.
type listing struct {
	records []*record
	// claimed counts the records that readers have taken. It can exceed their number.
	claimed atomic.Int64
	results chan inspected
	// over is closed when the caller wants no more results.
	over chan struct{}
}

// inspected is the description of the record at index.
type inspected struct {
	index  int
	socket Socket
}

// inspectAll calls yield once for each record, until that returns false.
func inspectAll(records []*record, yield func(Socket) bool) {
	l := &listing{records: records, results: make(chan inspected, readAhead), over: make(chan struct{})}
	defer close(l.over)
	go l.read()
	readers := 1
	done := make([]bool, len(records))
	timer := time.NewTimer(stallTime)
	defer timer.Stop()

	// Only expiries of the timer count as waiting, so that a pause of the whole process
	// does not make a socket look stuck.
	var waited time.Duration
	for left := len(records); left > 0 && waited < stuckTime; {
		timer.Reset(stallTime)
		select {
		case result := <-l.results:
			if !yield(result.socket) {
				return
			}
			done[result.index] = true
			left--
			waited = 0
		case <-timer.C:
			unclaimed := len(records) - int(l.claimed.Load())
			if unclaimed <= 0 {
				waited += stallTime
			}
			for range min(readers, unclaimed) {
				go l.read()
				readers++
			}
		}
	}
	for i, rec := range records {
		if !done[i] && !yield(rec.stuckSocket()) {
			return
		}
	}
}

// read inspects records until none is left, or the listing is over.
func (l *listing) read() {
	for {
		index := int(l.claimed.Add(1)) - 1
		if index >= len(l.records) {
			return
		}
		select {
		case l.results <- inspected{index, l.records[index].inspect()}:
		case <-l.over:
			return
		}
	}
}

// inspect describes rec. If the reader of an earlier listing has been blocked for
// stuckTime, it returns at once, so that repeated listings do not pile up goroutines.
func (rec *record) inspect() Socket {
	s, now := rec.stuckSocket(), time.Now().UnixNano()
	if rec.readingSince.CompareAndSwap(0, now) {
		defer rec.readingSince.Store(0)
	} else if since := rec.readingSince.Load(); since != 0 && time.Duration(now-since) >= stuckTime {
		return s
	}
	rec.source.describe(&s, &rec.origin)
	return s
}

// stuckSocket returns what is known of rec without any lock.
func (rec *record) stuckSocket() Socket {
	return Socket{
		ID:     rec.id,
		Kind:   rec.source.kind(),
		Opened: rec.opened,
		Dialed: rec.dialed,
		Local:  rec.local,
		Remote: rec.remote,
		State:  SocketStuck,
	}
}
