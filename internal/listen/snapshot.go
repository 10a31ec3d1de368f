package listen

// A Snapshot is the state of a listener's queue at one moment.
type Snapshot struct {
	// Waiting counts the connections or requests that the application has yet to take.
	Waiting, Backlog int
	// Closed means that the queue takes no more, after Drain or Close.
	Closed bool
}

// Snapshot returns the state of the accept queue.
func (l *StreamListener[C]) Snapshot() Snapshot { return l.queue.snapshot() }

// Snapshot returns the state of the queue of requests.
func (l *EndpointListener) Snapshot() Snapshot { return l.queue.snapshot() }

func (q *acceptQueue[C]) snapshot() Snapshot {
	q.mu.Lock()
	defer q.mu.Unlock()
	return Snapshot{Waiting: q.ready.Len(), Backlog: cap(q.places), Closed: q.closed != nil || q.draining}
}
