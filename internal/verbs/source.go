package verbs

import "math"

// A LazyReceiver is a QP that stores incoming Sends itself, so a receive needs no
// buffer until its message arrives. An adapter needs the buffer when it is posted.
type LazyReceiver interface {
	// SetBufferSource is called once, before the first PostRecv. Every receive is
	// then posted without segments, and s supplies its buffer.
	SetBufferSource(s BufferSource)
}

// A BufferSource supplies the buffers of a [LazyReceiver].
type BufferSource interface {
	// ReceiveBuffer returns the buffer for the receive with the given ID, whose Send
	// has begun to arrive and has size bytes. A longer Send than the buffer fails the
	// queue pair. A Write with immediate data needs no buffer, and causes no call.
	//
	// The queue pair calls it from any goroutine, with its own locks held, and never
	// after Close has returned. It must not block or call the queue pair.
	ReceiveBuffer(id uint64, size int) []byte
}

// UnknownSize is the size of a Send whose first packet does not say how long it is.
const UnknownSize = math.MaxInt
