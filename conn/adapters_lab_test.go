//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package conn_test

import (
	"flag"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/test/adapters"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/ib"
)

var wholeSuites = flag.Bool("whole-suites", false, "leave no check out of TestLabAdapters")

// slowChecks are left out without that flag. They mostly wait, repeat, move bulk or
// compute above the back end, and they always run on plain rxe and siw.
var slowChecks = []string{
	"Conformance/^(ConnectGivesUp|SlowAcceptor|ManyAtOnce|ClientSpeaksFirst|ListenerClose|BothClose|IdleThenCut)$",
	"Conformance/^(BothWaysAtOnce|Interrupt|BusyPoll|NoAllocation|Delivery|FlushThenClose|CloseAbandonsWork)$",
	"Conformance/^(Access|RevokeUnderWrites|SharedDomain)$",
	"Datagrams/^(ResolveGivesUp|Deadline|Overflow|Concurrent)$",
	"Streams/^(nettest|AbsorbsBeforeAccept|BothWays|BothClose|Copy|WriteBuffers|ConcurrentWrites|HTTP|HTTPS|HTTP2)$",
	"Endpoints/^(OversizedPrivateData|Concurrent|Protection|RevokeUnderReads|OpenedDomain)$",
}

// withoutSlowChecks returns the option that leaves them out under every profile.
func withoutSlowChecks() lab.Option {
	const anyProfile = "TestLabAdapters/././"
	return lab.Args("-test.skip=" + lab.Quote(anyProfile+strings.Join(slowChecks, "|"+anyProfile)))
}

// TestLabAdapters runs the suites of back ends, streams and endpoints under each
// adapter's profile, with both ends on one device. It keeps both guests busy.
func TestLabAdapters(t *testing.T) {
	var busy [2]sync.Mutex
	for _, group := range []struct {
		network  string
		guest    int
		profiles []adapters.Profile
	}{
		{rdmacore.RoCE, 1, []adapters.Profile{adapters.MLX5, adapters.IRDMA, adapters.BnxtRE, adapters.MANA}},
		{rdmacore.IWARP, 2, []adapters.Profile{adapters.IRDMAIWARP, adapters.CXGB4}},
		{rdmacore.InfiniBand, 2, []adapters.Profile{adapters.MLX5VF, adapters.HFI1}},
	} {
		t.Run(group.network, func(t *testing.T) {
			t.Parallel()
			busy[group.guest-1].Lock()
			defer busy[group.guest-1].Unlock()

			options := []lab.Option{adapters.Layer(t)}
			if group.network == rdmacore.InfiniBand {
				options = adapters.StartSubnet(t).Options(t, group.guest)
			}
			if !*wholeSuites {
				options = append(options, withoutSlowChecks())
			}
			if guest := lab.Guest(t, group.guest); guest.Enter(t, options...) {
				adapters.Each(t, group.profiles, func(t *testing.T, p adapters.Profile) {
					t.Cleanup(ib.CloseIdle)
					runSuites(t, p, group.network, guest.Addr(p.Rail))
				})
			}
		})
	}
}

func runSuites(t *testing.T, p adapters.Profile, network string, addr netip.Addr) {
	picksDepths := p == adapters.IRDMAIWARP
	backEnd := func(t *testing.T) conformance.Setup {
		adapters.Check(t)
		device := rdmacore.New(network, nil)
		return conformance.Setup{Client: device, Server: device, ListenAddr: addr, ServerPicksDepths: picksDepths}
	}
	setup := func(t *testing.T) conntest.Setup {
		adapters.Check(t)
		return conntest.Setup{
			Network: network, Address: netip.AddrPortFrom(addr, 0).String(),
			Listen: conn.ListenConfig{Backend: provider.Adapter, FailureTimeout: time.Minute},
			Dialer: conn.Dialer{Backend: provider.Adapter, FailureTimeout: time.Minute},

			ServerPicksDepths: picksDepths,
		}
	}
	setup(t).Listener(t) // keeps the device open, which saves each check from opening it

	t.Run("Faults", func(t *testing.T) { checkAdapterFaults(t, p, setup) })
	t.Run("Conformance", func(t *testing.T) { conformance.Run(t, backEnd) })
	if network != rdmacore.IWARP && p != adapters.MANA {
		t.Run("Datagrams", func(t *testing.T) { conformance.RunDatagram(t, backEnd) })
	}
	t.Run("Streams", func(t *testing.T) { conntest.Run(t, setup) })
	t.Run("Endpoints", func(t *testing.T) { checkEndpoints(t, setup) })
}
