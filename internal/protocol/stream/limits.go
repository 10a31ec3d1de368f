package stream

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Queues.
const (
	// SendDepth and RecvDepth are the depths that a stream asks for. An adapter locks
	// its queues in memory, and rounds their sizes up to a power of two. On mlx5 one
	// more send would double the send queue's 32 KiB.
	SendDepth = 100
	RecvDepth = 128
	// minQueueDepth is the least depth that works, for either queue.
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
	// maxBatch is the most requests in a batch.
	maxBatch = 32
	// maxParts is the most pieces of a vectored write in one message.
	maxParts = 8
	// messageSlots is the most places in the send queue that a message of one part takes.
	messageSlots = 2
)

// Messages. A stream whose largest window is several times the default multiplies
// pieceLen and joinedLen by as much, because it has no more credits.
const (
	// pieceLen is the length into which long writes are cut. It takes 1.3 s at 400 kb/s,
	// and fits in one frame of iWARP.
	pieceLen = 63 << 10
	// maxNearJoin is the longest write that is joined if the peer is not distant. For
	// longer ones the copy costs more than waiting for credits does.
	maxNearJoin = 16 << 10
	// joinedLen is the length of a message while credits are scarce. A third of the
	// credits then fill the window.
	joinedLen = DefaultMaxWindow / ((RecvDepth - spareReceives) / 3)
)

// Memory.
const (
	// baseWindow is the receive memory that a stream always has.
	baseWindow = verbs.SparseLen
	// baseStart is where the two chunks of the base window begin. They follow the
	// table and the byte for proofs.
	baseStart = proofByteOffset + slotLen
	baseChunk = (baseWindow - baseStart) / 2
	// baseBounce is the bounce buffer that a stream always has, on a back end that
	// sends only from registered memory.
	baseBounce = 16 << 10
	// limitedBounce replaces baseBounce where lockable memory is limited. With it, a
	// hundred streams and their queues on mlx5 fit in the usual limit of 8 MiB.
	limitedBounce = baseBounce / 2
	// IdleMemory is the memory that an idle stream then has registered, in pages of
	// 4 KiB. The last page holds control messages.
	IdleMemory = baseWindow + limitedBounce + 4<<10
	// DefaultMaxWindow is the most that a receive window grows to by default.
	DefaultMaxWindow = 4 << 20
	// MinWindow and MaxWindow bound Config.MaxWindow.
	MinWindow = baseWindow
	MaxWindow = 256 << 20
	// growthFactor is the factor by which a window or a bounce buffer grows.
	growthFactor = 4
	// nearChunks is the most chunks in a window whose peer is not distant, and
	// minNearChunk the size below which there are fewer.
	nearChunks   = 4
	minNearChunk = 128 << 10

	// maxLockedCopy is the longest copy that is cheaper than dropping the lock for it.
	maxLockedCopy = 2 << 10

	// guaranteedBuffer is how much a peer can always write before anything is read.
	guaranteedBuffer = 256 << 10

	// activeBudget bounds the grown windows and bounce buffers of all active streams
	// together, and totalBudget those of all streams.
	activeBudget = 256 << 20
	totalBudget  = 1 << 30
	// crowdedShares is the part of the remaining budget that one window may take, once
	// paused streams hold more than activeBudget.
	crowdedShares = 128
	// pausedFraction is the part of its memory that a stream must move between two
	// checks to count as active.
	pausedFraction = 16
)

// Time.
const (
	// distantRoundTrip is the round trip from which a peer counts as distant.
	distantRoundTrip = 500 * time.Microsecond
	// maxRoundTrip bounds the round trip from which timers are set.
	maxRoundTrip = 5 * time.Second
	// roundTripLifetime is how long a measurement of the round trip is used.
	roundTripLifetime = 100 * time.Millisecond

	// A window grows if half of it is read within growRoundTrips, or within minGrowPeriod.
	growRoundTrips = 3
	minGrowPeriod  = 125 * time.Millisecond

	// idlePeriod is the shortest idle period. Grown memory is freed after one or two
	// of these without traffic.
	idlePeriod          = time.Second
	checksPerIdlePeriod = 10
	// A stream is trimmed after one or two of these delays without traffic. The later delay is
	// long, so that sparse traffic does not pay for trimming again and again.
	firstTrimDelay = 2 * time.Second
	laterTrimDelay = 30 * time.Second
	// pauseRoundTrips is the fewest round trips between two idle checks.
	pauseRoundTrips = 2

	// proofDelay is how long writing must pause before a proof of delivery is asked for.
	// It grows to maxProofDelay while shorter pauses keep recurring.
	proofDelay    = 10 * time.Millisecond
	maxProofDelay = 250 * time.Millisecond
	// graceRoundTrips is the fewest round trips for which a peer that has closed is
	// told that this end has too.
	graceRoundTrips = 4
	// localCompletionWait bounds a wait for a completion that needs nothing of the peer.
	localCompletionWait = 10 * time.Millisecond

	// rapidWrites is the time within which writes must use up messages to count as rapid.
	rapidWrites = time.Millisecond
	// minHoldTime is the shortest time for which small writes may be held to join them.
	minHoldTime = 250 * time.Microsecond
	// spillDelay is how long a full window goes unread before it spills to the heap.
	// It measures the reader, and so does not depend on the round trip.
	spillDelay = 5 * time.Millisecond
)
