//go:build !linux && !darwin

package softiwarp

import "errors"

const finLen = 0

func (tcpState) unacked() (int, error) { return 0, errors.ErrUnsupported }
