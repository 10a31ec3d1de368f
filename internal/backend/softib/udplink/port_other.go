//go:build !linux

package udplink

import (
	"fmt"
	"net/netip"
	"runtime"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var errUnsupported = fmt.Errorf("%w: software RoCE needs Linux and is not supported on %s; software iWARP is",
	verbs.ErrNoDevice, runtime.GOOS)

func (Network) open(netip.Addr) (softib.Port, error) { return nil, errUnsupported }
