package simfabric_test

import (
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func TestConformance(t *testing.T) {
	for _, kind := range simtest.Kinds {
		setup := func(t *testing.T) conformance.Setup {
			r := simtest.Tree(t, simfabric.Config{Kind: kind, LMC: 1}, 2)
			return conformance.Setup{
				Client: simtest.Provider(r.A), Server: simtest.Provider(r.B), ListenAddr: r.B.Port(0).Addr(),
				Cut: func(*testing.T) { r.Uplink().Cut() },
			}
		}
		t.Run(kind.String(), func(t *testing.T) { conformance.RunVirtual(t, setup) })
	}
}

// TestStreams includes nettest.TestConn, and runs in real time.
func TestStreams(t *testing.T) {
	for _, kind := range simtest.Kinds {
		t.Run(kind.String(), func(t *testing.T) {
			t.Parallel()
			conntest.Run(t, func(t *testing.T) conntest.Setup { return simtest.Pair(t, simfabric.Config{Kind: kind}, 1).Setup() })
		})
	}
}
