//go:build !linux

package doctor

import (
	"errors"
	"net/netip"
)

func descriptorLimit() uint64 { return 0 }

func largestSocketBuffer() (int, error) { return 0, errors.ErrUnsupported }

func udpPortUsers() (roce, mapper []netip.Addr, err error) { return nil, nil, errors.ErrUnsupported }
