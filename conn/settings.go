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

const maxBusyPoll = 100 * time.Millisecond

// checkSettings reports the settings that are out of range.
func checkSettings(o verbs.Options, maxWindow int) error {
	return errors.Join(
		verbs.CheckFailureTimeout(o.FailureTimeout),
		verbs.CheckRange("BusyPoll", max(o.BusyPoll, 0), 0, maxBusyPoll),
		verbs.CheckRange("MaxWindow", maxWindow, stream.MinWindow, stream.MaxWindow),
		checkTimers(o.Timers),
	)
}

func checkTimers(t qos.Timers) error {
	if err := t.Validate(); err != nil {
		return fmt.Errorf("%w: %w", os.ErrInvalid, err)
	}
	return nil
}
