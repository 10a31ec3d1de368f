//go:build !linux

package rdmacore

import (
	"errors"
	"net/netip"
)

func askKernelForPort(netip.Addr) (kernelPort, error) { return kernelPort{}, errors.ErrUnsupported }
