package sa

import (
	"net"
	"slices"
	"sync"
)

// A Transport carries MADs between one port and the SA.
type Transport interface {
	// Send sends one MAD, which it may keep. It is called concurrently, and does
	// not wait for the network.
	Send(mad []byte) error
	// Receive waits for a MAD, or for a multi-packet answer that has already
	// been reassembled. An error is final.
	Receive() ([]byte, error)
	// Reports returns nil if the SA's Reports can arrive, or else the reason.
	Reports() error
	// Close makes Receive fail.
	Close() error
}

// queueLen has room for a full RMPP window of every answer that can be in flight.
const queueLen = 2 * maxInFlight * window

// A Queue is a Transport for a network that delivers packets by calling a function.
type Queue struct {
	send   func(mad []byte) error
	in     chan []byte
	closed chan struct{}
	once   sync.Once
}

// NewQueue returns a transport that sends with send.
func NewQueue(send func(mad []byte) error) *Queue {
	return &Queue{send: send, in: make(chan []byte, queueLen), closed: make(chan struct{})}
}

// Deliver queues a copy of a MAD from the SA, or drops it if the queue is full.
func (q *Queue) Deliver(mad []byte) {
	select {
	case q.in <- slices.Clone(mad):
	default:
	}
}

// Send implements [Transport].
func (q *Queue) Send(mad []byte) error { return q.send(mad) }

// Receive implements [Transport].
func (q *Queue) Receive() ([]byte, error) {
	select {
	case mad := <-q.in:
		return mad, nil
	case <-q.closed:
		return nil, net.ErrClosed
	}
}

// Reports implements [Transport].
func (q *Queue) Reports() error { return nil }

// Close implements [Transport].
func (q *Queue) Close() error {
	q.once.Do(func() { close(q.closed) })
	return nil
}
