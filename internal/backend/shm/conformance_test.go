//go:build linux

package shm

import (
	"net/netip"
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
)

var loopback = netip.MustParseAddr("127.0.0.1")

func setup(*testing.T) conformance.Setup {
	return conformance.Setup{Client: Provider{}, Server: Provider{}, ListenAddr: loopback}
}

func TestConformance(t *testing.T) { conformance.Run(t, setup) }
