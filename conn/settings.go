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
		checkBusyPoll(o.BusyPoll),
		verbs.CheckRange("MaxWindow", maxWindow, stream.MinWindow, stream.MaxWindow),
		checkTimers(o.Timers),
	)
}

// checkBusyPoll has no lower limit, because any negative value turns spinning off.
func checkBusyPoll(d time.Duration) error {
	if d > maxBusyPoll {
		return fmt.Errorf("%w: BusyPoll %v is over the limit of %v", os.ErrInvalid, d, maxBusyPoll)
	}
	return nil
}

func checkTimers(t qos.Timers) error {
	if err := t.Validate(); err != nil {
		return fmt.Errorf("%w: %w", os.ErrInvalid, err)
	}
	return nil
}
