package multipath

import "time"

// MaxPaths is the most paths in one connection.
const MaxPaths = 8

// Memory.
const (
	// initialWindow is how much may be sent before the peer has announced a window.
	initialWindow = 256 << 10
	// A window grows by growthFactor when all of it is read within growPeriod.
	growthFactor = 4
	growPeriod   = 250 * time.Millisecond

	// smallFrame is the most data that is copied behind its header, so that the
	// frame takes one work request.
	smallFrame = 1 << 10

	// maxEvents bounds the events that wait for a slow Config.Notify. The oldest
	// are dropped.
	maxEvents = 256
)

// Scheduling data.
const (
	// A frame is sized to take about frameTime on its path, between minFrame and
	// maxFrame. A working path is then never silent for long, and the data is still
	// in the processor's cache when it is copied to the send buffer.
	frameTime = time.Millisecond
	minFrame  = 64 << 10
	maxFrame  = 256 << 10
	// minRun is the least that goes on one subflow before striping turns to another.
	// It bounds the gaps that a receiver has to keep track of.
	minRun = 16 << 10
	// queueTime is how much work a striped subflow is given beyond two round trips.
	queueTime = 4 * time.Millisecond
	// A subflow is busy while at least minBusy bytes are in flight. Its rate is
	// measured over about the last rateWindow of busy time, and is discarded after
	// rateExpiry without data.
	minBusy    = 8 << 10
	rateWindow = 100 * time.Millisecond
	rateExpiry = time.Second
)

// Watching subflows. A short failure timeout shortens these times too.
const (
	// tickPeriod is the longest that an ack is delayed.
	tickPeriod = 4 * time.Millisecond
	// maxLateTicks is how many late ticks in a row may skip the ack timeouts.
	maxLateTicks = 2

	// The ack timeout is ackSlack plus the longer of two round trips and 1.5 times
	// the longest recent silence. It is at least minAckTimeout.
	ackSlack      = 10 * time.Millisecond
	minAckTimeout = 20 * time.Millisecond
	// initialAckTimeout applies until the round trip has been measured.
	initialAckTimeout = 250 * time.Millisecond
	// standbyFactor multiplies the ack timeout of a subflow that carries no data.
	standbyFactor = 4
	// silenceHalfLife is how fast a long silence is forgotten.
	silenceHalfLife = 500 * time.Millisecond
	// A suspicion that ends within falseAlarmFactor ack timeouts was a false alarm,
	// and not a fault.
	falseAlarmFactor = 8

	// probePeriod is how long an idle subflow goes without a probe.
	probePeriod = 500 * time.Millisecond
	// redialAfter is how long a subflow is suspect before its path is dialed again.
	redialAfter = time.Second
	// The wait between dials doubles from firstBackoff to maxBackoff.
	firstBackoff = 10 * time.Millisecond
	maxBackoff   = 5 * time.Second

	// The hold-down is how long a path that comes back must work before it is
	// preferred again. After a fault it is firstHoldDown. It doubles, up to
	// maxHoldDown, with each fault that comes within faultMemory of the last.
	falseAlarmHoldDown = 100 * time.Millisecond
	firstHoldDown      = 500 * time.Millisecond
	maxHoldDown        = 16 * time.Second
	faultMemory        = time.Minute
)
