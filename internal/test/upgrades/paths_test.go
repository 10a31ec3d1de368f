package upgrades

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

func requiring(t *testing.T, text string) conn.PathSource {
	t.Helper()
	need, err := qos.ParseRequirements(text)
	require.NoError(t, err)
	return pathsel.Require(need)
}

func TestAnUpgradedStreamOutlivesEachRail(t *testing.T) {
	withRig(t, 2, near, func(t *testing.T, r *rig) {
		events := make(chan conn.PathEvent, 100)
		trace := &conn.Trace{PathChanged: func(e conn.PathEvent) { events <- e }}
		r.Dialer.Trace = trace
		r.Dialer.Paths = requiring(t, "survive=port")
		client, server := r.pair(t, r.Listener(t))
		for _, c := range []*conn.Conn{client, server} {
			require.True(t, c.Info().Upgraded)
			require.True(t, c.Info().Redundant)
		}
		r.serverPort.Link().Cut()
		for rail := range 2 {
			r.server.Port(rail).Link().Cut()
			requireConnected(t, client, server)
			r.server.Port(rail).Link().Mend()
			time.Sleep(time.Minute)
			require.True(t, client.Info().Redundant)
		}
		require.Equal(t, client.RemoteAddr().String(), (<-events).Remote.String())
	})
}

func TestARequirementChoosesAmongTheOfferedAddresses(t *testing.T) {
	withRig(t, 2, near, func(t *testing.T, r *rig) {
		r.server.Port(0).Link().Impair(simfabric.Faults{Delay: 20 * near})
		r.Dialer.Paths = requiring(t, "latency<=10ms")
		client, _ := r.pair(t, r.Listener(t))
		require.True(t, client.Info().Upgraded)
		require.Equal(t, r.server.Port(1).Addr(), client.Info().Path.Remote.Addr())
	})
}

func TestARequirementIsNotMetBeyondUpgradeTo(t *testing.T) {
	withRig(t, 2, near, func(t *testing.T, r *rig) {
		r.Dialer.UpgradeTo = []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16")}
		config := pathsel.Config{IgnoreAdvertised: true} // for the dial that follows a failed upgrade
		r.Dialer.Paths = config.Require(qos.Requirements{Survive: qos.Port})
		l := r.Listener(t)
		_, err := r.tryDial(t.Context(), l)
		require.ErrorContains(t, err, "survive")
		require.Zero(t, r.server.Port(1).Link().Stats().Packets)
		requireNoneWaiting(t, l, 2*time.Minute)
	})
}

func TestTheDialedAddressIsUsedIfItAloneMeetsTheRequirement(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		r.server.Port(0).Link().Impair(simfabric.Faults{Delay: 20 * near})
		r.Dialer.Paths = requiring(t, "latency<=10ms")
		client, _ := r.pair(t, r.Listener(t))
		require.Contains(t, whyNot(t, client), "latency")
		require.Equal(t, provider.Software, client.Info().Backend)
	})
}

// A straying source plans a path to one address, whatever it is asked.
type straying struct{ path provider.Path }

func (s straying) Plan(context.Context, conn.PathRequest) (conn.PathPlan, error) {
	return conn.PathPlan{Paths: []provider.Path{s.path}}, nil
}

func TestATokenIsNotSentWhereItWasNotOffered(t *testing.T) {
	withRig(t, 2, near, func(t *testing.T, r *rig) {
		r.Listen.Advertise.Only = []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16")}
		l := r.Listener(t)
		unoffered := netip.AddrPortFrom(r.server.Port(1).Addr(), r.frontOf(l).Port())
		config := pathsel.Config{Providers: r.client.Providers(), Probe: pathsel.ProbeNothing}
		paths, err := config.Enumerate(t.Context(), "rdma", unoffered.String())
		require.NoError(t, err)
		r.Dialer.Paths = straying{paths[0]}
		client, err := r.tryDial(t.Context(), l)
		require.NoError(t, err)
		defer client.Abort()
		require.Contains(t, whyNot(t, client), "was not offered")
		requireConnected(t, client, conntest.Accept(t, l))
	})
}
