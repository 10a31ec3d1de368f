package softiwarp

// siw miscounts when the padding and CRC of a frame reach it in two TCP
// segments, and ends the connection for a bad CRC. Towards a peer that may be
// siw, frames with CRCs are therefore laid out so that TCP has no reason to cut
// there. Each batch is a record, which TCP begins with a new segment. If
// segments are multiples of four bytes, only a padded frame is at risk, and it
// goes at the start of its record. If not, a record is one segment.
const (
	// paddedWithin is how far into a record a padded frame may reach: less than
	// any segment holds.
	paddedWithin = 480
	// optionRoom is the most by which TCP's options can shorten a segment.
	optionRoom = 40
)

// A layout says how messages are cut into frames and batches.
type layout struct {
	maxPayload int
	// aligned means that the above is in force.
	aligned bool
	// maxRecord, unless zero, bounds a batch.
	maxRecord int
}

// align prepares l for siw. oddSegment is TCP's segment size if that is not a
// multiple of four, and otherwise zero.
func (l *layout) align(oddSegment int) {
	l.aligned = true
	if oddSegment > 0 {
		l.maxRecord = max(oddSegment-optionRoom, minFPDU)
		l.maxPayload = min(l.maxPayload, Config{MaxFPDU: l.maxRecord}.maxPayload())
	}
}

// payload returns the size of the next segment of a message with left bytes to go.
func (l *layout) payload(left int) int {
	if l.aligned && left%4 != 0 && left+maxOverhead > paddedWithin {
		return left % 4
	}
	return min(left, l.maxPayload)
}

// admits reports whether n bytes of payload may follow size bytes of a batch.
func (l *layout) admits(size, n int) bool {
	end := size + n + maxOverhead
	return !l.aligned || size == 0 || (n%4 == 0 || end <= paddedWithin) && (l.maxRecord == 0 || end <= l.maxRecord)
}
