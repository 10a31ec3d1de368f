//go:build unix && !linux && !darwin

package softiwarp

import (
	"errors"
	"time"
)

func limitRetransmission(uintptr, time.Duration) error { return errors.ErrUnsupported }
