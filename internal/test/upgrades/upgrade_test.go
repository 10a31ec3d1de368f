package upgrades

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/provider"
)

const near = time.Millisecond

func TestAStreamMovesToTheAdapters(t *testing.T) {
	for _, delay := range []time.Duration{near, 150 * time.Millisecond} {
		withRig(t, 1, delay, func(t *testing.T, r *rig) {
			var failures atomic.Int64
			r.Listen.Trace = &conn.Trace{AttemptFailed: func(conn.Attempt) { failures.Add(1) }}
			client, server := r.pair(t, r.Listener(t))
			for _, c := range []*conn.Conn{client, server} {
				require.True(t, c.Info().Upgraded)
				require.Empty(t, c.Info().Unapplied)
			}
			require.Equal(t, r.server.Port(0).Addr(), client.Info().Path.Remote.Addr())
			require.False(t, client.Info().FellBack)

			time.Sleep(5 * time.Second)
			require.Zero(t, queuePairs(r.serverPort), "the first connection is still open")
			require.Zero(t, failures.Load())
			r.serverPort.Link().Cut()
			time.Sleep(time.Minute)
			requireConnected(t, client, server)
		})
	}
}

func TestAnAddressOfAnAdapterNeedsNoUpgrade(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		l := r.Listener(t)
		direct := netip.AddrPortFrom(r.server.Port(0).Addr(), r.frontOf(l).Port())
		c, err := r.Dialer.Dial("rdma", direct.String())
		require.NoError(t, err)
		defer c.Close()
		requireConnected(t, c, conntest.Accept(t, l))
		info := c.(*conn.Conn).Info()
		require.Equal(t, provider.Simulated, info.Backend)
		require.False(t, info.Upgraded)
		require.Empty(t, info.Unapplied)
	})
}

func TestTheFirstConnectionCarriesOn(t *testing.T) {
	elsewhere := []netip.Prefix{netip.MustParsePrefix("10.9.0.0/16")}
	for name, c := range map[string]struct {
		change func(*rig)
		why    string
	}{
		"the listener has not set Upgrade": {func(r *rig) { r.Listen.Upgrade = false }, "ListenConfig.Upgrade"},
		"the listener has no adapter":      {func(r *rig) { r.Listen.Providers = r.Listen.Providers[1:] }, "no adapter"},
		"the dialer has no adapter":        {func(r *rig) { r.Dialer.Providers = r.Dialer.Providers[1:] }, "adapter"},
		"Advertise.Off":                    {func(r *rig) { r.Listen.Advertise.Off = true }, "no adapter"},
		"Advertise.Only":                   {func(r *rig) { r.Listen.Advertise.Only = elsewhere }, "no adapter"},
		"UpgradeTo":                        {func(r *rig) { r.Dialer.UpgradeTo = elsewhere }, "[10.1.0.2]"},
		"the rail drops everything":        {func(r *rig) { r.server.Port(0).Link().Cut() }, "10.1.0.2"},
		"the listener has no queue pair":   {func(r *rig) { r.server.Port(0).Device().LimitQueuePairs(0) }, "queue pairs"},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, 1, near, func(t *testing.T, r *rig) {
				c.change(r)
				l := r.Listener(t)
				began := time.Now()
				client, server := r.pair(t, l)
				require.Less(t, time.Since(began), 2*time.Second) // pair waits for one of them
				require.Contains(t, whyNot(t, client), c.why)
				require.Equal(t, provider.Software, client.Info().Backend)
				require.False(t, server.Info().Upgraded)
				time.Sleep(5 * time.Minute) // the listener's wait for the claim is over
				requireConnected(t, client, server)
			})
		})
	}
}

func TestAnAddressThatDoesNotResolveGetsHalfOfTheTimeout(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		l := r.Listener(t)
		r.server.Port(0).Link().Down()
		for _, limit := range []time.Duration{5*time.Second + 20*near, 20 * near} {
			began := time.Now()
			client, err := r.tryDial(t.Context(), l)
			require.NoError(t, err)
			require.Less(t, time.Since(began), limit)
			t.Log(whyNot(t, client))
			require.Contains(t, whyNot(t, client), "10.1.0.2")
			requireConnected(t, client, conntest.Accept(t, l))
			client.Abort()
		}
	})
}

func TestAnOfferIsMadeOnlyOnRequest(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		r.Dialer.Upgrade = false
		client, server := r.pair(t, r.Listener(t))
		require.False(t, client.Info().Upgraded)
		require.Empty(t, client.Info().Unapplied)
		require.Empty(t, server.Info().Unapplied)
	})
}

func TestUpgradeNeedsAProviderOverTCP(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		r.Dialer.Providers, r.Listen.Providers = r.client.Providers(), r.server.Providers()
		_, err := r.Dialer.Dial("rdma", "10.1.0.2:1")
		require.ErrorContains(t, err, "Providers leaves out")
		_, err = r.Listen.Listen(t.Context(), "rdma", ":0")
		require.ErrorContains(t, err, "Providers leaves out")
	})
}

func TestUpgradeToChoosesTheRail(t *testing.T) {
	withRig(t, 3, near, func(t *testing.T, r *rig) {
		r.Dialer.UpgradeTo = []netip.Prefix{netip.MustParsePrefix("10.2.0.0/16")}
		client, _ := r.pair(t, r.Listener(t))
		require.Equal(t, r.server.Port(1).Addr(), client.Info().Path.Remote.Addr())
		require.Zero(t, r.server.Port(0).Link().Stats().Packets+r.server.Port(2).Link().Stats().Packets)

		r.Dialer.UpgradeTo = []netip.Prefix{{}}
		_, err := r.Dialer.Dial("rdma", "192.0.2.2:1")
		require.ErrorContains(t, err, "UpgradeTo[0]")
	})
}

func TestAnotherRailIsTakenIfTheFirstIsCut(t *testing.T) {
	withRig(t, 2, near, func(t *testing.T, r *rig) {
		r.server.Port(0).Link().Cut()
		client, _ := r.pair(t, r.Listener(t))
		require.True(t, client.Info().Upgraded)
		require.Equal(t, r.server.Port(1).Addr(), client.Info().Path.Remote.Addr())
	})
}

func TestASilentRailIsWaitedForOnceAMinute(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		l := r.Listener(t)
		r.server.Port(0).Link().Cut()
		r.pair(t, l)
		r.server.Port(0).Link().Mend()

		began := time.Now()
		client, err := r.tryDial(t.Context(), l)
		require.NoError(t, err)
		defer client.Abort()
		require.Less(t, time.Since(began), 20*near)
		require.Contains(t, whyNot(t, client), "in the last minute")
		require.True(t, client.Info().FellBack)
		conntest.Accept(t, l)

		time.Sleep(time.Minute)
		again, _ := r.pair(t, l)
		require.True(t, again.Info().Upgraded)
	})
}

func TestTheCallersDeadlineLeavesTimeToCarryOn(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		l := r.Listener(t)
		r.server.Port(0).Link().Cut()
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		client, err := r.tryDial(ctx, l)
		require.NoError(t, err)
		defer client.Abort()
		require.Contains(t, whyNot(t, client), "in the time")
		requireConnected(t, client, conntest.Accept(t, l))
	})
}

// TestACancelledDialLeavesNothing cancels at each step of an upgrade in turn.
func TestACancelledDialLeavesNothing(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		l := r.Listener(t)
		cancelled := 0
		for after := near / 2; ; after += near {
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(after, cancel)
			client, err := r.tryDial(ctx, l)
			if err == nil {
				require.True(t, client.Info().Upgraded)
				requireConnected(t, client, conntest.Accept(t, l))
				client.Abort()
				break
			}
			cancelled++
			require.ErrorIs(t, err, context.Canceled)
			requireNoneWaiting(t, l, 2*time.Minute)
			require.Zero(t, queuePairs(r.serverPort, r.server.Port(0), r.client.Port(0)))
		}
		require.Greater(t, cancelled, 6)
	})
}

func TestAnEndThatRulesOutSoftwareOnlyMeetsOverTCP(t *testing.T) {
	for _, end := range []string{"dialer", "listener"} {
		t.Run(end, func(t *testing.T) {
			withRig(t, 1, near, func(t *testing.T, r *rig) {
				if end == "dialer" {
					r.Dialer.Backend = provider.Simulated
				} else {
					r.Listen.Backend = provider.Simulated
				}
				l := r.Listener(t)
				client, _ := r.pair(t, l)
				require.True(t, client.Info().Upgraded)

				r.server.Port(0).Link().Cut()
				_, err := r.tryDial(t.Context(), l)
				require.ErrorContains(t, err, "no upgrade")
				require.ErrorContains(t, err, "10.1.0.2")
				requireNoneWaiting(t, l, 2*time.Minute)
				if end == "listener" {
					require.ErrorContains(t, err, "leave out software iWARP")
				}
			})
		})
	}
}

// TestADialThatMeetsADrainIsRefusedOrServed drains at each step of an upgrade in turn.
func TestADialThatMeetsADrainIsRefusedOrServed(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		served := 0
		for after := near / 2; after < 30*near; after += near {
			l := r.Listener(t)
			time.AfterFunc(after, func() { assert.NoError(t, l.Drain()) })
			client, err := r.tryDial(t.Context(), l)
			if err != nil {
				require.ErrorIs(t, err, conn.ErrNoListener)
				continue
			}
			served++
			requireConnected(t, client, conntest.Accept(t, l))
			client.Abort()
			time.Sleep(30 * near)
		}
		require.Greater(t, served, 20)
	})
}

func TestABurstIsUpgradedThroughASmallBacklog(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		dials := testsize.FewerIfSlow(400)
		r.Listen.Backlog = 16
		l := r.Listener(t)
		var wg sync.WaitGroup
		for range dials {
			wg.Go(func() {
				if c, err := r.tryDial(t.Context(), l); assert.NoError(t, err) {
					t.Cleanup(c.Abort)
					assert.True(t, c.Info().Upgraded, c.Info().Unapplied)
				}
			})
		}
		for range dials {
			require.True(t, conntest.Accept(t, l).Info().Upgraded)
		}
		wg.Wait()
		requireNoneWaiting(t, l, time.Second)
		require.Zero(t, queuePairs(r.serverPort))
	})
}
