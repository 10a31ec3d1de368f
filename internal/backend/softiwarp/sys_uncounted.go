//go:build !linux && !darwin

package softiwarp

import "errors"

const (
	canCountUnacknowledged = false
	finLen                 = 0
)

func (tcpState) unacknowledged() (int, error) { return 0, errors.ErrUnsupported }
