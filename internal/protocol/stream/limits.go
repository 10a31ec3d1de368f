package stream

import "time"

// Queues.
const (
	// queueDepth is asked of both queues, and minQueueDepth is the least that works.
	queueDepth    = 128
	minQueueDepth = 32
	// inlineWish is the inline size asked of a device.
	inlineWish = 64

	// tableSlots is how many buffers a peer may have announced to us at once.
	tableSlots = 8
	// sinkAt is the place, after the table, of the byte for a verbs.Prover.
	sinkAt = tableSlots * slotLen
	// spareReceives are posted beyond the credits granted. They take control
	// messages, which need no credit, and let receives be reposted in batches.
	spareReceives = 32
	// spareCredits of a stock peer's stay unused, since it has no spare receives.
	spareCredits = 8
	// controlSlots of the send queue are closed to data.
	controlSlots = 6
	// maxControlBatch is the most requests that control messages add to a batch.
	maxControlBatch = 32
	// maxParts is the most pieces of a vectored write in one message.
	maxParts = 8
)

// Memory.
const (
	// baseWindow is the receive memory that a stream always has, and baseStage
	// its send memory on a back end that sends only from registered memory.
	baseWindow = 16 << 10
	baseStage  = 16 << 10
	// DefaultMaxWindow is the most that a receive window grows to by default.
	DefaultMaxWindow = 4 << 20
	// MinWindow and MaxWindow bound Config.MaxWindow.
	MinWindow = baseWindow
	MaxWindow = 256 << 20
	// growth is the factor by which a window or a stage grows.
	growth = 4
	// windowChunks is the number of buffers that a grown window is announced as.
	windowChunks = 4
	// minChunk is the size below which two buffers are better: each costs a message.
	minChunk = 128 << 10

	// maxStaged is the most that is copied before the device is set to work.
	maxStaged = 128 << 10
	// Copies up to lockedCopy are cheaper than unlocking for them.
	lockedCopy = 2 << 10

	// absorb is how much a peer can always write before anything is read.
	absorb = 256 << 10

	// processBudget bounds the grown windows and stages of all streams together.
	processBudget = 256 << 20
)

// Time.
const (
	// A window grows when all of it is read within growPeriod.
	growPeriod = 250 * time.Millisecond
	// Grown memory is given back after one or two idlePeriods without traffic.
	idlePeriod = time.Second
	// A full window that nobody reads for neglectPeriod spills to ordinary memory.
	neglectPeriod = 5 * time.Millisecond
)
