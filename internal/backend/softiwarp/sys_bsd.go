//go:build unix && !linux && !darwin

package softiwarp

import "errors"

func limitRetransmission(uintptr, schedule) error { return errors.ErrUnsupported }
