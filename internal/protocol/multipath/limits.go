package multipath

import "time"

// MaxPaths is the most paths in one connection.
const MaxPaths = 8

// Memory.
const (
	// firstWindow is what may be sent before the peer has said anything.
	firstWindow = 256 << 10
	// A window grows by this factor when all of it is read within growPeriod.
	growth     = 4
	growPeriod = 250 * time.Millisecond

	// Data up to smallFrame is copied behind its header, to make one request.
	smallFrame = 1 << 10
)

// Sharing out data.
const (
	// A frame takes about frameTime on its path, within these sizes, so that a
	// working path is never silent for long, and its data is still in the
	// processor's cache when it is copied for replay.
	frameTime = time.Millisecond
	minFrame  = 64 << 10
	maxFrame  = 256 << 10
	// minRun is the least that goes on one path before striping turns to another.
	// It bounds the gaps that a receiver has to keep track of.
	minRun = 16 << 10
	// queueTime is how much work a striped path is given beyond two round trips.
	queueTime = 4 * time.Millisecond
	// A path's rate is measured while at least minBusy is in flight, and over the
	// last rateMemory of that. It is measured afresh after rateLife without data.
	minBusy    = 8 << 10
	rateMemory = 100 * time.Millisecond
	rateLife   = time.Second
)

// Watching paths. A short failure timeout shortens these too.
const (
	// tickPeriod is the longest that an answer is put off.
	tickPeriod = 4 * time.Millisecond
	// A path is suspect after a silence of answerSlack and either two round trips
	// or half as much again as it has lately needed, but not before minPatience. It
	// has firstPatience until it has been measured, and a standby has standbyFactor
	// times as long.
	answerSlack   = 10 * time.Millisecond
	minPatience   = 20 * time.Millisecond
	firstPatience = 250 * time.Millisecond
	standbyFactor = 4
	// peakHalfLife is how fast a long silence is forgotten.
	peakHalfLife = 500 * time.Millisecond
	// A silence that ends within falseAlarmFactor times the patience was no fault.
	falseAlarmFactor = 8

	// probePeriod is how long a path goes unchecked.
	probePeriod = 500 * time.Millisecond
	// redialAfter is how long a suspect path has before another is dialed.
	redialAfter = time.Second
	// The wait between dials doubles from firstBackoff to maxBackoff.
	firstBackoff = 10 * time.Millisecond
	maxBackoff   = 5 * time.Second

	// A path that comes back rests before it is preferred again: for shortRest after
	// a false alarm, and otherwise from firstRest to maxRest, doubling with each
	// fault that comes within faultMemory of the last.
	shortRest   = 100 * time.Millisecond
	firstRest   = 500 * time.Millisecond
	maxRest     = 16 * time.Second
	faultMemory = time.Minute

	// maxEvents bounds the events that wait for a slow hook. The oldest give way.
	maxEvents = 256
)
