package simfabric_test

import (
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func TestConformance(t *testing.T) {
	for _, kind := range kinds {
		setup := func(t *testing.T) conformance.Setup {
			r := tree(t, simfabric.Config{Kind: kind, LMC: 1}, 2)
			return conformance.Setup{
				Client: verbsOf(r.a), Server: verbsOf(r.b), ListenAddr: r.b.Port(0).Addr(),
				Cut: func(*testing.T) { r.uplink().Cut() },
			}
		}
		t.Run(kind.String(), func(t *testing.T) { conformance.RunVirtual(t, setup) })
	}
}

// TestStreams includes nettest.TestConn, and runs in real time.
func TestStreams(t *testing.T) {
	for _, kind := range kinds {
		t.Run(kind.String(), func(t *testing.T) {
			t.Parallel()
			conntest.Run(t, func(t *testing.T) conntest.Setup { return pair(t, simfabric.Config{Kind: kind}, 1).streams() })
		})
	}
}
