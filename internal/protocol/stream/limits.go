package stream

import "time"

// Queues.
const (
	// queueDepth is the depth that a stream asks for, of both the send and the
	// receive queue. minQueueDepth is the least that works.
	queueDepth    = 128
	minQueueDepth = 32
	// wantedInline is the inline size that a stream asks for. Inline data is copied
	// into the request, so it needs no registered memory.
	wantedInline = 64

	// tableSlots is how many buffers the peer may have announced at once.
	tableSlots = 8
	// proofByteOffset is the place, just after the table, of the byte into which a
	// verbs.Prover reads.
	proofByteOffset = tableSlots * slotLen
	// spareReceives are posted beyond the credits granted. They take control
	// messages, which need no credit, and let receives be reposted in batches.
	spareReceives = 32
	// spareCredits is how many of a plain rsockets peer's credits stay unused,
	// because that peer has no spare receives.
	spareCredits = 8
	// controlSlots is how many places in the send queue data may not use.
	controlSlots = 6
	// maxControlBatch is the most requests that control messages add to a batch.
	maxControlBatch = 32
	// maxParts is the most pieces of a vectored write in one message.
	maxParts = 8
)

// Memory.
const (
	// baseWindow is the receive memory that a stream always has.
	baseWindow = 16 << 10
	// baseBounce is the bounce buffer that a stream always has, on a back end that
	// sends only from registered memory.
	baseBounce = 16 << 10
	// DefaultMaxWindow is the most that a receive window grows to by default.
	DefaultMaxWindow = 4 << 20
	// MinWindow and MaxWindow bound Config.MaxWindow.
	MinWindow = baseWindow
	MaxWindow = 256 << 20
	// growthFactor is the factor by which a window or a bounce buffer grows.
	growthFactor = 4
	// windowChunks is the number of chunks into which a grown window is cut.
	windowChunks = 4
	// minChunk is the size below which a window is cut into fewer chunks, but at
	// least two, because each chunk costs a message.
	minChunk = 128 << 10

	// maxBounceCopy is the most that is copied to the bounce buffer before it is
	// posted, so that the device starts early on a long write.
	maxBounceCopy = 128 << 10
	// maxLockedCopy is the longest copy that is cheaper than dropping the lock for it.
	maxLockedCopy = 2 << 10

	// guaranteedBuffer is how much a peer can always write before anything is read.
	guaranteedBuffer = 256 << 10

	// processBudget bounds the grown windows and bounce buffers of all streams together.
	processBudget = 256 << 20
)

// Time.
const (
	// growPeriod is the time within which all of a window must be read for it to grow.
	growPeriod = 250 * time.Millisecond
	// idlePeriod is the time between idle checks. Grown memory is freed after one
	// or two of these without traffic.
	idlePeriod = time.Second
	// spillDelay is how long a full window goes unread before it spills to the heap.
	spillDelay = 5 * time.Millisecond
)
