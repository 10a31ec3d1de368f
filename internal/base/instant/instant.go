// Package instant has min and max for time.Time, which Go's own do not take.
package instant

import "time"

// Earlier returns whichever of a and b comes first.
func Earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}

// Later returns whichever of a and b comes last.
func Later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
