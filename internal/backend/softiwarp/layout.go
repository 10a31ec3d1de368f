package softiwarp

import "github.com/rdmaconn/rdmaconn/internal/wire/mpa"

// Adapters expect each TCP segment to hold whole FPDUs (RFC 5044 4.5 and 5.1). Those of
// Intel and Marvell reassemble other FPDUs in their drivers, and end the connection if
// one is longer than a packet. So unless the peer has said that it takes long FPDUs, they
// are aligned with TCP's segments.
//
// Each batch is written as a record, which means that TCP begins a new segment with it.
// TCP cuts a record at each multiple of its segment size, so FPDUs are sized to end
// there. A record is limited to one segment where that would not work:
//
//   - The segment size is not a multiple of four, which the size of an FPDU always is.
//   - The record would reach past the peer's window. TCP would cut it at the window's end.
//
// TCP can still cut elsewhere, as when SACK blocks shorten a segment. siw miscounts if
// that splits an FPDU's trailer (its padding and CRC), and reports a bad CRC. Options are
// multiples of four bytes, so only a padded FPDU is at risk. If CRCs are on and the peer
// may be siw, that goes at the start of its record.
const (
	// shortestSegment is less than any TCP segment holds in practice.
	shortestSegment = 480
	// assumedSegment is for a system that does not tell its segment size. It fits in
	// IPv6's smallest MTU, with TCP's timestamps.
	assumedSegment = 1280 - 40 - 32
	// maxTCPOptions is the most by which TCP's options can shorten a segment.
	maxTCPOptions = 40
)

// A segmenting says how TCP will cut the next output into segments.
type segmenting struct {
	// size is the most bytes in a segment, or zero if that is unknown.
	size int
	// uneven means that size is not a multiple of four, or may grow to such a value.
	uneven bool
	// window is how much more the peer's window is sure to hold. It counts only if
	// windowKnown is set.
	window      int
	windowKnown bool
}

// A layout says how messages are cut into FPDUs and batches. tx.mu guards it.
type layout struct {
	maxPayload int
	// maxFPDU is Config.MaxFPDU. If it is over TCP's segment size, the user has said
	// that the peer takes long FPDUs.
	maxFPDU int
	// longFPDUs means that the peer has said so itself.
	longFPDUs bool
	// keepTrailersWhole turns on the workaround for siw.
	keepTrailersWhole bool

	// measured means that the fields below are recent.
	measured bool
	// segment is the distance between the points of a record that no FPDU may span, or
	// zero if there are none.
	segment int
	// If limited is set, a record may have several segments only within window bytes.
	limited bool
	window  int
}

func newLayout(c Config) layout { return layout{maxPayload: c.maxPayload(), maxFPDU: c.MaxFPDU} }

// adapt sets the layout for the way in which TCP cuts its output. hasRecords says
// whether the socket can begin a segment with each batch.
func (l *layout) adapt(s segmenting, hasRecords bool) {
	if s.size == 0 {
		s.size = assumedSegment
	}
	l.measured = true
	l.segment = 0
	l.limited, l.window = false, 0
	switch {
	case s.uneven && hasRecords && l.keepTrailersWhole:
		l.segment = s.size - maxTCPOptions
		l.limited = true
	case l.maxFPDU > s.size:
		return
	case s.uneven:
		l.segment = s.size
		l.limited = hasRecords
	default:
		l.segment = s.size
		l.limited, l.window = hasRecords && s.windowKnown, s.window
	}
	l.segment = max(l.segment&^3, minFPDU)
}

// allowLongFPDUs stops all alignment. The peer is another rdmaconn peer, and so not siw.
func (l *layout) allowLongFPDUs() {
	*l = layout{maxPayload: l.maxPayload, longFPDUs: true}
}

// needsMeasuring reports whether adapt has to be called before a batch of size bytes
// takes left more bytes of payload. Short batches thus cost no system call.
func (l *layout) needsMeasuring(size, left int) bool {
	return !l.longFPDUs && !l.measured && size+left+maxOverhead > shortestSegment
}

// nextPayload returns the payload size of the next FPDU of a message that has left bytes
// to go, and whose DDP header has headerLen bytes. It returns false if that FPDU has to
// begin a new batch, because the present one already has size bytes.
func (l *layout) nextPayload(size, headerLen, left int) (n int, ok bool) {
	n = min(left, l.maxPayload)
	if l.keepTrailersWhole && left%4 != 0 && left+maxOverhead > shortestSegment {
		n = left % 4 // the odd bytes go first, so that no later FPDU is padded
	}
	if l.segment > 0 {
		used := size % l.segment
		if l.limited && size > 0 && used == 0 && size+l.segment > l.window {
			return 0, false
		}
		room := l.segment - used - mpa.FPDULen(headerLen)
		if room < min(n, 1) {
			return 0, false
		}
		n = min(n, room)
	}
	mayBeSplit := n%4 != 0 && size+n+maxOverhead > shortestSegment
	return n, !l.keepTrailersWhole || !mayBeSplit
}
