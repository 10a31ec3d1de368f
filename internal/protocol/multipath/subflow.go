package multipath

import (
	"io"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A nonblockingStream has the methods of stream.Conn that a subflow uses. It is an
// interface so that the fuzzer can supply the bytes.
type nonblockingStream interface {
	io.Reader
	Received() (int64, error)
	WriteSpace() int
	Joining() bool
	TryWrite(head, body []byte) int
	SetObserver(func())
	PlacesDirectly() bool
	WaitEvent(*stream.DirectRead) int
	InterruptWait()
	CatchUp()
	Abort()
	Info() verbs.Info
	Delivery() verbs.Delivery
	PortClosed() bool
}

// A slot is one path of a connection, which successive subflows fill. Slots with
// lower indexes are preferred.
type slot struct {
	index    int
	subflow  *subflow    // nil while the path is down
	info     verbs.Info  // of the latest subflow
	path     *sharedPath // that info describes; nil before the first subflow or dial
	reported State       // the state that was last reported
	err      error       // the last thing that went wrong
	// providerEnded means that the provider in info will never work again.
	providerEnded bool
	end           pathEnd // what the peer's host has said of the path
	Counters
	// roundTrip outlasts the subflow that measured it. It is at most maxRoundTrip.
	roundTrip time.Duration

	faults        int // in a row, each within faultMemory of the one before
	lastFault     time.Time
	holdDownUntil time.Time // when a recovering subflow may be preferred again

	// joinNumber is the number of the last join that the dialer made, or that the
	// listener admitted.
	joinNumber uint32
	lastJoin   *Join       // at the listener's end
	redial     redialState // at the dialer's end
}

// A subflow is one stream of a connection. Its positions count all the bytes of
// that stream, including headers. Offsets, in contrast, count the connection's data.
type subflow struct {
	stream         nonblockingStream
	slot           *slot
	member         membership
	placesDirectly bool

	// Receiving.
	arrived       int64 // the position up to which bytes are known to have arrived
	consumed      int64 // the position up to which they have been read from the stream
	arrivedAtTick int64 // the value of arrived at the last tick
	headerBuf     [headerLen]byte
	frameOffset   int64 // the offset of the current frame's next byte of data
	frameLeft     int64 // how many bytes of its data have not been consumed
	frameFlags    flags
	deferred      bool // data has been left in the stream, for Read to take from there

	// Sending.
	written    int64  // the position after the last frame
	acked      int64  // the position up to which the peer has acknowledged
	ackWanted  int64  // the position up to which the peer has been asked to acknowledge
	dataEnd    int64  // the position after the last frame with data
	neededEnd  int64  // the position after the last frame with data or an update
	checkedEnd int64  // the position after the last probe of Conn.Check
	lastUrgent int64  // the position after the last frame with flagUrgent
	unsent     []byte // the rest of a frame that did not fit in the stream
	unacked    spans  // the data to retransmit if this subflow fails
	ackDelayed bool   // the peer is owed an ack, which the next tick sends
	due        dueFrame
	doubts     uint8 // for the next header

	meter       meter
	transport   transportState
	silentSince time.Time // when the current wait for an ack began
	crossCheck  crossCheck
	lastWorked  time.Time
	health      health
	suspicion   suspicion // valid while health is healthSuspect
}

// A dueFrame is what the next flush must send on a subflow. Each value includes
// the one before it.
type dueFrame uint8

const (
	dueNothing dueFrame = iota
	dueAck              // a frame, whose header acknowledges what has arrived
	dueProbe            // a frame that also asks for an ack at once
)

func (sf *subflow) lost() bool        { return sf.slot.subflow != sf }
func (sf *subflow) suspect() bool     { return sf.health == healthSuspect }
func (sf *subflow) recovering() bool  { return sf.health == healthRecovering }
func (sf *subflow) awaitingAck() bool { return sf.acked < sf.ackWanted }
func (sf *subflow) inFlight() int64   { return sf.written - sf.acked }

// untested reports whether sf is suspect with its path, and has not been probed since.
func (sf *subflow) untested() bool { return sf.suspect() && !sf.awaitingAck() }

func (sf *subflow) hasDataInFlight() bool { return sf.acked < sf.dataEnd }

// ackNow has the next flush send a frame on sf.
func (sf *subflow) ackNow() {
	if sf.due == dueNothing {
		sf.due = dueAck
	}
}

// subflows yields the subflows in order of preference. The loop's body may release c.mu.
func (c *Conn) subflows(yield func(*subflow) bool) {
	for i := range c.slots {
		if sf := c.slots[i].subflow; sf != nil && !yield(sf) {
			return
		}
	}
}

// roundTrip returns the longest round trip of any path, as it was last measured.
func (c *Conn) roundTrip() (longest time.Duration) {
	for i := range c.slots {
		longest = max(longest, c.slots[i].roundTrip)
	}
	return longest
}

func (c *Conn) hasSubflow() bool {
	for range c.subflows {
		return true
	}
	return false
}

// attachMayUnlock makes st the subflow of s, in place of any that is there. Joining
// took joinLen bytes of st in each direction, of which unsent have yet to be written.
func (c *Conn) attachMayUnlock(s *slot, st nonblockingStream, joinLen int64, unsent []byte) {
	now := time.Now()
	if s.subflow != nil {
		c.dropSubflow(s.subflow, errReplaced)
	}
	sf := &subflow{
		stream: st, slot: s, placesDirectly: st.PlacesDirectly(), unsent: unsent, lastWorked: now,
		arrived: joinLen, consumed: joinLen, written: joinLen, acked: joinLen,
	}
	if hadSubflow := s.info.Remote.IsValid(); hadSubflow {
		s.Rejoins++
		s.holdDownUntil = now.Add(s.holdDown())
		sf.health = healthRecovering
	}
	s.subflow = sf
	s.info = st.Info()
	s.err = nil
	s.providerEnded = false
	c.enterPath(s)
	sf.member = membership{conn: c, failures: s.path.lastFailure().failures}
	c.updateMembership(sf)
	if first := &c.firstInfo; first.Path.Provider == nil {
		// A listener knows only the addresses until it has a subflow.
		local, remote := first.Local, first.Remote
		*first = s.info
		first.Local, first.Remote = local, remote
	}
	if c.started {
		c.markWorking(sf, now)
		c.probe(sf)
	}
	c.updateActive()
	st.SetObserver(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.serveMayUnlock(sf)
	})
	c.serveMayUnlock(sf)
}

// expectAck records that the peer owes an ack of sf up to pos.
func (c *Conn) expectAck(sf *subflow, pos int64, now time.Time) {
	wasUntested := sf.untested()
	if !sf.awaitingAck() {
		sf.silentSince = now
	}
	sf.ackWanted = max(sf.ackWanted, pos)
	if wasUntested {
		c.updateMembership(sf)
	}
	if !sf.suspect() || wasUntested {
		c.tickSoon()
	}
}

// probe has the next flush ask for an ack on sf. That ack has come when sf.acked
// reaches the position returned.
func (c *Conn) probe(sf *subflow) (pos int64) {
	sf.due = dueProbe
	pos = sf.written + 1
	c.expectAck(sf, pos, time.Now())
	return pos
}

// probeAll probes every subflow, so that the peer learns this end's state as long
// as any path works.
func (c *Conn) probeAll() {
	for sf := range c.subflows {
		c.probe(sf)
	}
}
