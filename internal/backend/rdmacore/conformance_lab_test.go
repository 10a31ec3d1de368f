//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

func TestLabConformance(t *testing.T) {
	eachDevice(t, func(t *testing.T, rail lab.Rail) {
		conformance.Run(t, func(t *testing.T) conformance.Setup { return ownAddress(t, rail) })
	})
}

func TestLabDatagramConformance(t *testing.T) {
	if lab.InGuest(t, 1) {
		conformance.RunDatagram(t, func(t *testing.T) conformance.Setup { return ownAddress(t, lab.RXE1) })
	}
}
