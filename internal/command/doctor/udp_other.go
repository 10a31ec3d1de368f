//go:build !linux

package doctor

import (
	"errors"
	"net/netip"
)

func lookAtUDP() (buffer int, users []netip.Addr, err error) { return 0, nil, errors.ErrUnsupported }
