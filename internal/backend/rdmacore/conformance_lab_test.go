//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

func TestLabConformance(t *testing.T) {
	for i, rail := range rails {
		t.Run(rail.Device(), func(t *testing.T) {
			t.Parallel() // each has a guest to itself
			if guest := lab.Guest(t, 1+i); guest.Enter(t) {
				s := ownAddress(t, rail)
				s.ListenAddr = guest.Addr(rail)
				conformance.Run(t, func(*testing.T) conformance.Setup { return s })
			}
		})
	}
}

func TestLabDatagramConformance(t *testing.T) {
	if lab.InGuest(t, 1) {
		conformance.RunDatagram(t, func(t *testing.T) conformance.Setup { return ownAddress(t, lab.RXE1) })
	}
}
