package conn

import (
	"sync/atomic"
	"time"
)

// Reading a socket takes its locks, which a call that hangs in a driver may hold. So other
// goroutines do the reading, and the caller of Sockets waits for them for a limited time.

const (
	// stallTime is how long a listing waits for a result before it adds a reader for each
	// one that is held up. That doubling gets past many stuck sockets in a few steps.
	stallTime = 20 * time.Millisecond
	// readerShare is how many sockets a reader reads before it leaves the rest to another.
	// The readers therefore dwindle again if the process was only short of processor time.
	readerShare = 128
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
			heldUp := left - unclaimed
			for range min(heldUp, unclaimed) {
				go l.read()
			}
		}
	}
	for i, rec := range records {
		if !done[i] && !yield(rec.stuckSocket()) {
			return
		}
	}
}

// read inspects records until none is left, the listing is over, or it has had its share
// and another reader has claimed a later record.
func (l *listing) read() {
	for count := 1; ; count++ {
		index := int(l.claimed.Add(1)) - 1
		if index >= len(l.records) {
			return
		}
		select {
		case l.results <- inspected{index, l.records[index].inspect()}:
		case <-l.over:
			return
		}
		if count >= readerShare && int(l.claimed.Load()) > index+1 {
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
