package transfer

import (
	"math"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
)

// Counts and sizes. docs/transfer.md states them.
const (
	maxPools    = 1 << 10
	maxPoolSize = min(4<<40, math.MaxInt)
	maxLeases   = 1 << 20 // of one node
	maxRanges   = 1 << 18 // in one lease
	maxPeers    = 1 << 14 // of one node, in each role
	maxQueued   = 1 << 22 // blocks in the unfinished transfers of one node
	maxRails    = multipath.MaxPaths

	// maxNotices is how many unread notices of a lease keep their length.
	maxNotices = 1 << 12
	// maxKeptRanges bounds the ranges in a peer's grants that no transfer is using.
	maxKeptRanges = 1 << 20
	// maxUnread is how many bytes of answers may wait for an initiator before its requests do too.
	maxUnread = 1 << 20
	// maxEvents bounds the events that wait for a slow Config.Notify. The oldest are dropped.
	maxEvents = 256

	// regionSize is the most that is registered in one piece. It is rxe's limit, and a huge page.
	regionSize = 1 << 30
)

// A rail's queue pair.
const (
	sendDepth = 1024
	readDepth = 128
)

// Scheduling.
const (
	// A rail is given queueTime of work beyond two round trips, within these bounds.
	queueTime            = 4 * time.Millisecond
	minWindow, maxWindow = 256 << 10, 256 << 20
	// slicesPerWindow keeps a rail busy while one slice completes and the next is posted.
	slicesPerWindow = 4
	maxSlice        = 4 << 20
	// assumedRate, in bytes a second, is that of a new rail whose path has no known bandwidth.
	assumedRate = 1e9
	// The rate that is expected of an idle rail doubles in each rateDoubling.
	rateDoubling     = time.Second
	maxRateDoublings = 16
	// farPenalty is how many times longer a rail is expected to take for memory on another NUMA node.
	farPenalty = 1.5
)

// Waiting. A distant peer lengthens these times.
const (
	// checkPeriod is how often busy rails are checked, and the silence after which the control
	// stream is asked to probe a rail's path.
	checkPeriod = 4 * time.Millisecond
	// minSilence is how long a rail must be silent too before its path's failure ends it.
	minSilence = 15 * time.Millisecond
	// Revoke gives an initiator revokeGrace to answer, or graceRoundTrips if that is longer. One
	// that has answered gets stoppingGraces times as long again for its slices.
	revokeGrace     = 50 * time.Millisecond
	graceRoundTrips = 4
	stoppingGraces  = 2
	// A cancelled transfer waits cancelGrace for its slices, and as long again for a fence.
	cancelGrace = 250 * time.Millisecond
	// The wait between the dials of a rail doubles from firstBackoff to maxBackoff.
	firstBackoff, maxBackoff = 2 * time.Millisecond, time.Second
	// A peer is closed once it has had no transfer for idleTime.
	idleTime = time.Minute
	// relistPeriod is how often a peer that is in use looks for further paths.
	relistPeriod = 30 * time.Second
)
