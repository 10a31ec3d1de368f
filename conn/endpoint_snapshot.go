package conn

import "sync"

// An endpointSnapshot is a copy of the engine's counters and failure, for stats.go.
type endpointSnapshot struct {
	driver snapshotLock
	stats  EndpointStats
	err    error
}

// A snapshotLock guards an endpointSnapshot, and brings it up to date when locked.
type snapshotLock struct {
	sync.Mutex
	endpoint *Endpoint
}

func (l *snapshotLock) Lock() {
	l.Mutex.Lock()
	e := l.endpoint
	e.stats = EndpointStats(e.engine.Stats())
	e.err = e.engine.Failure()
}
