package softiwarp

// siw miscounts when an FPDU's trailer (its padding and CRC) arrives in two TCP
// segments, and ends the connection for a bad CRC. If CRCs are on and the peer may
// be siw, FPDUs are therefore laid out so that TCP never splits a trailer.
//
// Each batch is written as a record, which means that TCP begins a new segment
// with it. If TCP's segment size is a multiple of four, only a padded FPDU is at
// risk, so it goes at the start of its record. With any other segment size, a
// record is limited to one segment.
const (
	// maxPaddedEnd is how far into a record a padded FPDU may reach. Every TCP
	// segment holds more than this.
	maxPaddedEnd = 480
	// maxTCPOptions is the most by which TCP's options can shorten a segment.
	maxTCPOptions = 40
)

// A layout says how messages are cut into FPDUs and batches.
type layout struct {
	maxPayload int
	// keepTrailersWhole turns on the workaround for siw.
	keepTrailersWhole bool
	// maxRecord is the most bytes in a batch, or zero for no such limit.
	maxRecord int
}

// adaptToSIW turns on the workaround for siw. unalignedMSS is TCP's segment size
// if that is not a multiple of four, and otherwise zero.
func (l *layout) adaptToSIW(unalignedMSS int) {
	l.keepTrailersWhole = true
	if unalignedMSS > 0 {
		l.maxRecord = max(unalignedMSS-maxTCPOptions, minFPDU)
		l.maxPayload = min(l.maxPayload, Config{MaxFPDU: l.maxRecord}.maxPayload())
	}
}

// nextPayload returns the payload size of the next FPDU of a message that has left
// bytes to go.
func (l *layout) nextPayload(left int) int {
	if l.keepTrailersWhole && left%4 != 0 && left+maxOverhead > maxPaddedEnd {
		return left % 4 // the odd bytes go first, so that no later FPDU is padded
	}
	return min(left, l.maxPayload)
}

// allows reports whether an FPDU with n bytes of payload may be added to a batch
// of size bytes.
func (l *layout) allows(size, n int) bool {
	end := size + n + maxOverhead
	return !l.keepTrailersWhole || size == 0 ||
		((n%4 == 0 || end <= maxPaddedEnd) && (l.maxRecord == 0 || end <= l.maxRecord))
}
