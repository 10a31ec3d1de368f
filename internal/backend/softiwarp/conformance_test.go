package softiwarp

import (
	"net/netip"
	"testing"

	"go.uber.org/goleak"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var loopback = netip.MustParseAddr("127.0.0.1")

func setup(client, server Config) conformance.Setup {
	return conformance.Setup{Client: New(client), Server: New(server), ListenAddr: loopback}
}

func TestConformance(t *testing.T) {
	for name, c := range map[string]Config{
		"Default":               {},
		"NoCRC":                 {DisableCRC: true},
		"PortableInSmallFrames": {portable: true, MaxFPDU: 1448},
	} {
		t.Run(name, func(t *testing.T) {
			conformance.Run(t, func(*testing.T) conformance.Setup { return setup(c, c) })
		})
	}
}
