package multipath

import "time"

// MaxPaths is the most paths in one connection.
const MaxPaths = 8

// Memory.
const (
	// initialWindow is how much may be sent before the peer has announced a window.
	initialWindow = 256 << 10
	// A window grows by growthFactor when half of it is read within growRoundTrips, or
	// within minGrowPeriod.
	growthFactor   = 4
	growRoundTrips = 3
	minGrowPeriod  = 125 * time.Millisecond

	// smallFrame is the most data that is copied behind its header, so that the
	// frame takes one work request.
	smallFrame = 1 << 10
	// joinedFrame is how much of such small writes is joined before it is sent.
	joinedFrame = 8 << 10

	// maxEvents bounds the events that wait for a slow Config.Notify. The oldest
	// are dropped.
	maxEvents = 256
	// maxChanges does the same for a provider's network changes. A connection that
	// misses one is only slower to notice it.
	maxChanges = 256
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
	// startGain is how many times more than that it gets in each round trip, until a
	// queue forms. A stream's window grows as fast.
	startGain = 4
	// A subflow is busy while at least minBusy bytes are in flight. Its rate is
	// measured over about the last rateWindow of busy time, or rateRoundTrips if that
	// is longer. It is discarded after rateExpiry without data, or twice rateRoundTrips.
	minBusy        = 8 << 10
	rateWindow     = 100 * time.Millisecond
	rateRoundTrips = 4
	rateExpiry     = time.Second
	// slowFactor is how many times slower than the fastest a subflow can be, and still
	// be worth a long wait for its data.
	slowFactor = 32
)

// Bounds on waiting.
const (
	// maxRoundTrip bounds the round trip from which timers are set.
	maxRoundTrip = 5 * time.Second
	// maxWait bounds the waits for one path, however long the failure timeout is.
	maxWait = 15 * time.Second
	// graceRoundTrips is the least that Close goes on for a peer that has closed too.
	graceRoundTrips = 4
	// Accept waits for the first path for firstPathGrace, after the dialer has
	// confirmed the connection on another.
	firstPathGrace = 250 * time.Millisecond
)

// Watching subflows. A short failure timeout shortens these times too.
const (
	// tickPeriod is the longest that an ack is delayed.
	tickPeriod = 4 * time.Millisecond
	// maxLateTicks is how many late ticks in a row may skip the ack timeouts.
	maxLateTicks = 2
	// A tick that is over maxLateness late shows that the process did not run. That
	// time does not count towards the failure timeout.
	maxLateness = 100 * time.Millisecond

	// The ack timeout is ackSlack plus the longer of two round trips and 1.5 times
	// the longest recent silence. It is at least minAckTimeout.
	ackSlack      = 10 * time.Millisecond
	minAckTimeout = 20 * time.Millisecond
	// It is at least initialAckTimeout until a frame has been answered, and is
	// unknownAckTimeout while not even the transport knows the round trip.
	initialAckTimeout = 250 * time.Millisecond
	unknownAckTimeout = time.Second
	// standbyFactor multiplies the ack timeout of a subflow that carries no data.
	standbyFactor = 4
	// A long silence is half forgotten after silenceHalfLife, or after silenceHalfLives
	// times its own length if that is longer.
	silenceHalfLife  = 500 * time.Millisecond
	silenceHalfLives = 4
	// timerSlack is how late a timer may fire in a process that is running.
	timerSlack = 1500 * time.Microsecond
	// A subflow is cross-checked after a silence of maxAckDelay and two round trips.
	maxAckDelay = tickPeriod + time.Millisecond
	// It waits loadFactor times as much longer as its usual silence is longer than that.
	loadFactor = 3
	// Its answer may then lag behind another subflow's by minAnswerLag, or by twice the
	// longest recent lag. That is half forgotten after lagHalfLife, so a lag that keeps
	// recurring causes less than one false alarm in twice that time.
	minAnswerLag = 2 * time.Millisecond
	lagHalfLife  = 30 * time.Second
	// maxPeerPause is how long all subflows may be silent together before any is suspect.
	maxPeerPause = 250 * time.Millisecond
	// A suspicion that ends within falseAlarmFactor ack timeouts was a false alarm,
	// and not a fault.
	falseAlarmFactor = 8

	// probePeriod is how often a shared path probes one of its subflows.
	probePeriod = 500 * time.Millisecond
	// A path is dialed again when its suspect subflow has been silent for redialAfter.
	// A distant one gets redialRoundTrips, in which its transport can retransmit twice.
	redialAfter      = time.Second
	redialRoundTrips = 8
	// joinRoundTrips is the least time that a dial is given.
	joinRoundTrips = 10
	// The wait between dials doubles from firstBackoff to maxBackoff.
	firstBackoff = 10 * time.Millisecond
	maxBackoff   = 5 * time.Second

	// The hold-down is how long a path that comes back must work before it is
	// preferred again. After a fault it is firstHoldDown. It doubles, up to
	// maxHoldDown, with each fault that comes within faultMemory of the last. On a
	// distant path, it begins at holdDownRoundTrips.
	falseAlarmHoldDown = 100 * time.Millisecond
	firstHoldDown      = 500 * time.Millisecond
	holdDownRoundTrips = 4
	maxHoldDown        = 16 * time.Second
	faultMemory        = time.Minute
)
