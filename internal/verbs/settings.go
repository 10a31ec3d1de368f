package verbs

import (
	"fmt"
	"os"
	"time"
)

// The limits on a failure timeout.
const (
	MinFailureTimeout = 10 * time.Millisecond
	MaxFailureTimeout = 24 * time.Hour
)

// CheckFailureTimeout reports a FailureTimeout that is out of range.
func CheckFailureTimeout(d time.Duration) error {
	return CheckRange("FailureTimeout", d, MinFailureTimeout, MaxFailureTimeout)
}

// CheckRange reports a setting that is outside least to most. It accepts zero,
// which asks for the default.
func CheckRange[T int | time.Duration](name string, v, least, most T) error {
	if v != 0 && (v < least || v > most) {
		return fmt.Errorf("%w: %s %v is outside %v to %v", os.ErrInvalid, name, v, least, most)
	}
	return nil
}
