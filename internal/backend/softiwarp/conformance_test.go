package softiwarp

import (
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
)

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
