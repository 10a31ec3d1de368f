package conn

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The limits on the settings that Dialer and ListenConfig share.
const (
	minFailureTimeout = 10 * time.Millisecond
	maxFailureTimeout = 24 * time.Hour
	maxBusyPoll       = 100 * time.Millisecond
)

// checkSettings reports the settings that are out of range.
func checkSettings(o verbs.Options, maxWindow int) error {
	return errors.Join(
		checkRange("FailureTimeout", o.FailureTimeout, minFailureTimeout, maxFailureTimeout),
		checkRange("BusyPoll", o.BusyPoll, 0, maxBusyPoll),
		checkRange("MaxWindow", maxWindow, stream.MinWindow, stream.MaxWindow),
		checkTimers(o.Timers),
	)
}

func checkTimers(t qos.Timers) error {
	if err := t.Validate(); err != nil {
		return fmt.Errorf("%w: %w", os.ErrInvalid, err)
	}
	return nil
}

// checkRange reports a setting that is outside least to most. It accepts zero,
// which asks for the default.
func checkRange[T int | time.Duration](name string, v, least, most T) error {
	if v != 0 && (v < least || v > most) {
		return fmt.Errorf("%w: %s %v is outside %v to %v", os.ErrInvalid, name, v, least, most)
	}
	return nil
}
