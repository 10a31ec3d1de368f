package dial_test

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

var oldServers = []serverKind{likeHTTP, likeRedis, likeTLS}

func TestWhatAPlainServerCosts(t *testing.T) {
	for _, c := range []struct {
		kind             serverKind
		roundTrip, first time.Duration
		checks           int
	}{
		{likeHTTP, ms, 3 * ms, 0},
		{likeTLS, ms, 5 * ms, 1},
		{likeRedis, ms, 53 * ms, 1},
		{mute, ms, 2056 * ms, 1},
		{likeHTTP, 300 * ms, 900 * ms, 0},
		{likeRedis, 300 * ms, 1825 * ms, 1},
	} {
		withServer(t, c.kind, func(t *testing.T, r *plainRig) {
			r.roundTrip = c.roundTrip
			first := r.requirePlain()
			require.Equal(t, c.first, first.took, c.kind)
			require.False(t, first.Remembered)

			second := r.requirePlain()
			require.Equal(t, c.roundTrip, second.took)
			require.True(t, second.Remembered)
			require.ErrorContains(t, second.Others[0].Err, "an earlier dial found that the server at")
			require.EqualValues(t, c.checks, r.checks.Load())
		})
	}
}

func TestADistantListenerIsNotChecked(t *testing.T) {
	withServer(t, listener, func(t *testing.T, r *plainRig) {
		r.roundTrip = 300 * ms
		r.requireRDMA()
		require.Zero(t, r.checks.Load())
	})
}

func TestAThousandDialsProbeAPlainServerOnce(t *testing.T) {
	for _, kind := range oldServers {
		withServer(t, kind, func(t *testing.T, r *plainRig) {
			for _, got := range r.dialMany(1000) {
				require.NotNil(t, got.Plain, got.err)
				require.Less(t, got.took, 100*ms)
			}
			require.EqualValues(t, 1, r.requests.Load())
			require.LessOrEqual(t, r.checks.Load(), int64(1))
		})
	}
}

func TestAListenerThatTurnsPlainFailsNoDial(t *testing.T) {
	for _, kind := range oldServers {
		withServer(t, listener, func(t *testing.T, r *plainRig) {
			r.requireRDMA()
			r.serve(kind)
			for _, got := range r.dialMany(200) {
				require.NotNil(t, got.Plain, got.err)
				require.Less(t, got.took, 100*ms)
			}
			require.Less(t, r.requests.Load(), int64(50), "the dials that wait for a turn send nothing")
		})
	}
}

func TestAnUpgradedServerIsNoticedInAMinute(t *testing.T) {
	withServer(t, likeHTTP, func(t *testing.T, r *plainRig) {
		for range 150 {
			require.Less(t, r.requirePlain().took, 4*ms)
			time.Sleep(time.Second)
		}
		require.EqualValues(t, 5, r.requests.Load(), "the first dial, and rechecks at 1, 9, 69 and 129 s")

		r.serve(listener)
		upgraded := time.Now()
		for r.dial(t.Context()).Plain != nil {
			time.Sleep(time.Second)
			require.Less(t, time.Since(upgraded), time.Minute)
		}
		time.AfterFunc(time.Minute, func() { r.listener.Close() })
		_, err := r.listener.Accept()
		require.NoError(t, err)
		_, err = r.listener.Accept()
		require.Error(t, err, "the recheck's stream must not reach the application")
	})
}

func TestOneRequestThatWasTakenForPlainCostsASecond(t *testing.T) {
	withServer(t, likeHTTP, func(_ *testing.T, r *plainRig) {
		r.requirePlain()
		r.serve(listener)
		time.Sleep(time.Second)
		r.requirePlain()
		time.Sleep(100 * ms)
		r.requireRDMA()
	})
}

// closeUnanswered has the server close c, which is the latest plain connection.
func (r *plainRig) closeUnanswered(c plainResult) {
	require.NoError(r.t, r.serverEnd.Close())
	_, err := c.Plain.Read(make([]byte, 1))
	require.Error(r.t, err)
}

func TestAListenerThatServesNoPlainClientsFailsOneStream(t *testing.T) {
	withServer(t, likeHTTP, func(_ *testing.T, r *plainRig) {
		r.requirePlain()
		r.serve(listener)
		r.closeUnanswered(r.requirePlain())
		r.requireRDMA()
	})
}

func TestAServerThatNeverAnswersIsNotProbedByEachDial(t *testing.T) {
	withServer(t, likeTLS, func(t *testing.T, r *plainRig) {
		for range 100 {
			r.closeUnanswered(r.requirePlain())
		}
		require.EqualValues(t, 2, r.requests.Load())
	})
}

func TestAServerIsForgottenWhenNobodyDialsIt(t *testing.T) {
	withServer(t, likeHTTP, func(t *testing.T, r *plainRig) {
		r.requirePlain()
		r.serve(listener)
		time.Sleep(10 * time.Minute)
		require.EqualValues(t, 1, r.requests.Load())
		r.requireRDMA()
	})
}

func TestAPlainServerThatHasGoneIsAnErrorAndIsForgotten(t *testing.T) {
	for kind, want := range map[serverKind]error{closedPort: verbs.ErrNoListener, blackHole: verbs.ErrUnreachable} {
		withServer(t, likeHTTP, func(t *testing.T, r *plainRig) {
			r.requirePlain()
			r.serve(kind)
			got := r.dial(t.Context())
			require.ErrorIs(t, got.err, want)
			require.LessOrEqual(t, got.took, 10*time.Second)
			r.serve(listener)
			r.requireRDMA()
		})
	}
}

func TestDialsThatWaitForAnotherKeepTheFailureTimeout(t *testing.T) {
	withServer(t, blackHole, func(t *testing.T, r *plainRig) {
		for _, got := range r.dialMany(5) {
			require.ErrorIs(t, got.err, verbs.ErrUnreachable)
			require.Equal(t, 10*time.Second, got.took)
		}
		require.Zero(t, r.plainDials.Load())
	})
}

func TestASlowListenerGetsNoPlainStream(t *testing.T) {
	withServer(t, slow, func(t *testing.T, r *plainRig) {
		for _, got := range r.dialMany(3) {
			require.NotNil(t, got.Single, got.err)
			require.Less(t, got.took, 5100*ms, "no dial waits for another's handshake")
		}
		require.LessOrEqual(t, r.checks.Load(), int64(5*time.Second/(125*ms)+1))
	})
}

func TestAPausedListener(t *testing.T) {
	t.Run("that is known is waited for", func(t *testing.T) {
		withServer(t, listener, func(_ *testing.T, r *plainRig) {
			r.requireRDMA()
			r.serve(paused)
			time.AfterFunc(9*time.Second, func() { close(r.resumed) })
			r.requireRDMA()
		})
	})
	t.Run("is waited for a fifth of the timeout", func(t *testing.T) {
		withServer(t, paused, func(_ *testing.T, r *plainRig) {
			time.AfterFunc(2*time.Second, func() { close(r.resumed) })
			r.requireRDMA()
		})
	})
	t.Run("that was taken for plain is noticed when it resumes", func(t *testing.T) {
		withServer(t, paused, func(_ *testing.T, r *plainRig) {
			r.requirePlain()
			time.Sleep(5 * time.Second)
			close(r.resumed)
			time.Sleep(100 * ms)
			r.requireRDMA()
		})
	})
}

func TestAListenerThatTurnsMuteFailsOneDial(t *testing.T) {
	withServer(t, listener, func(t *testing.T, r *plainRig) {
		r.requireRDMA()
		r.serve(mute)
		require.ErrorIs(t, r.dial(t.Context()).err, verbs.ErrUnreachable)
		r.requirePlain()
	})
}

func (r *plainRig) dialWithin(limit time.Duration) plainResult {
	ctx, cancel := context.WithTimeout(r.t.Context(), limit)
	defer cancel()
	return r.dial(ctx)
}

func TestAShortDeadlineFailsNoDialToAnOldServer(t *testing.T) {
	for _, kind := range []serverKind{mute, likeRedis} {
		withServer(t, kind, func(t *testing.T, r *plainRig) {
			var got plainResult
			for range 100 {
				got = r.dialWithin(40 * ms)
				require.NotNil(t, got.Plain, got.err)
			}
			require.True(t, got.Remembered)
		})
	}
}

func TestAGuessIsNotRemembered(t *testing.T) {
	withServer(t, paused, func(t *testing.T, r *plainRig) {
		require.NotNil(t, r.dialWithin(100*ms).Plain)
		time.AfterFunc(time.Second, func() { close(r.resumed) })
		r.requireRDMA()
	})
}

func TestShortDeadlinesNoticeAListenerThatTurnsMute(t *testing.T) {
	withServer(t, listener, func(t *testing.T, r *plainRig) {
		r.requireRDMA()
		r.serve(mute)
		began := time.Now()
		for r.dialWithin(time.Second).err != nil {
			require.Less(t, time.Since(began), 12*time.Second)
		}
		require.Greater(t, time.Since(began), 10*time.Second, "a pause is waited for")
	})
}

func TestAServerThatLeavesRequestsUnansweredIsRecheckedWithoutOne(t *testing.T) {
	withServer(t, likeRedis, func(t *testing.T, r *plainRig) {
		for range 20 {
			r.requirePlain()
			time.Sleep(time.Second)
		}
		require.EqualValues(t, 1, r.requests.Load())
		r.serve(listener)
		time.Sleep(time.Minute)
		r.requirePlain()
		time.Sleep(time.Second)
		r.requireRDMA()
	})
}

func TestAListenerThatClosesOneRequestIsTriedAgain(t *testing.T) {
	withServer(t, listener, func(_ *testing.T, r *plainRig) {
		r.serve(likeTLS, listener, listener)
		r.requireRDMA()
	})
}

func TestAListenerThatClosesEveryRequestFailsTheDial(t *testing.T) {
	withServer(t, listener, func(t *testing.T, r *plainRig) {
		r.serve(likeTLS, listener)
		got := r.dial(t.Context())
		require.ErrorIs(t, got.err, verbs.ErrHungUp)
		require.Less(t, got.took, 4*time.Second)
	})
}

func TestOneAddressWithServersOfBothKinds(t *testing.T) {
	for _, kind := range oldServers {
		for _, percentOld := range []int{10, 50, 90} {
			withServer(t, kind, func(t *testing.T, r *plainRig) {
				random := rand.New(rand.NewPCG(1, uint64(percentOld)))
				r.serveBy(func(netip.AddrPort) serverKind {
					if random.IntN(100) < percentOld {
						return kind
					}
					return listener
				})
				for range 20 {
					got := r.dial(t.Context())
					require.NoError(t, got.err, "%d%% %s", percentOld, kind)
					if got.Single != nil {
						got.Single.Abort()
					}
					time.Sleep(11 * time.Minute) // so that each dial has to find out afresh
				}
			})
		}
	}
}

func TestTheFirstAddressThatHasAServerIsUsed(t *testing.T) {
	for _, c := range []struct {
		ipv4, ipv6 serverKind
		plainAt    string // empty for RDMA
	}{
		{likeHTTP, listener, "127.0.0.1"},
		{listener, likeHTTP, ""},
		{closedPort, likeHTTP, "::1"},
		{blackHole, likeRedis, "::1"},
	} {
		withServer(t, closedPort, func(t *testing.T, r *plainRig) {
			r.Address = ":7471"
			r.serveBy(func(remote netip.AddrPort) serverKind {
				if remote.Addr().Is4() {
					return c.ipv4
				}
				return c.ipv6
			})
			if c.plainAt == "" {
				r.requireRDMA()
				return
			}
			require.Less(t, r.requirePlain().took, 400*ms)
			second := r.requirePlain()
			require.Equal(t, ms, second.took)
			require.Equal(t, c.plainAt, second.Plain.Info().Remote.Addr().String())
		})
	}
}

func TestAdaptersAndAPlainServer(t *testing.T) {
	roce := func(r *plainRig, backend provider.Backend) streamWire {
		return streamWire{&wire{network: "roce", backend: backend, roundTrip: ms, listener: fails(errHostRefused)}, r.fakeTCP}
	}
	for name, c := range map[string]struct {
		adapter func(*plainRig) provider.Provider
		within  time.Duration
	}{
		"RoCE is refused": {func(r *plainRig) provider.Provider { return roce(r, provider.Adapter) }, 5 * ms},
		"RoCE is ignored": {func(r *plainRig) provider.Provider {
			w := roce(r, provider.Adapter)
			w.filtered.Store(true)
			return w
		}, 505 * ms},
		"iWARP gets no answer": {func(r *plainRig) provider.Provider {
			adapter := &fakeTCP{Provider: r.Provider, fabricAddr: r.fabricAddr, backend: provider.Adapter, roundTrip: ms}
			adapter.serve(mute)
			return struct{ verbs.Provider }{adapter} // it has no plain connections
		}, 255 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			withServer(t, likeHTTP, func(t *testing.T, r *plainRig) {
				softRoCE := roce(r, provider.Software)
				r.Providers = []provider.Provider{c.adapter(r), r.fakeTCP, softRoCE}
				first := r.requirePlain()
				require.Less(t, first.took, c.within)
				require.True(t, first.FellBack)
				require.Len(t, first.Others, 3)

				time.Sleep(time.Minute)
				second := r.requirePlain()
				require.Equal(t, ms, second.took)
				require.True(t, second.FellBack)
				time.Sleep(time.Minute)
				require.Zero(t, softRoCE.requests.Load())
			})
		})
	}
}

func TestSettingsThatRuleOutPlainTCP(t *testing.T) {
	for why, set := range map[string]func(*plainRig){
		"Paths is set": func(r *plainRig) {
			answerWith(&r.Config, planOf(provider.Path{Provider: r.fakeTCP, Remote: peer}))
		},
		"the network, Backend or Providers rules out software iWARP": func(r *plainRig) {
			r.Providers = append(r.Providers, newFake(fails(errNoListener)))
			r.Filter = dial.Filter{Network: "roce"}
		},
	} {
		withServer(t, likeHTTP, func(t *testing.T, r *plainRig) {
			set(r)
			require.ErrorContains(t, r.dial(t.Context()).err, "PlainTCP does not apply, since "+why)
			require.Zero(t, r.plainDials.Load())
		})
	}
}

func TestAnUpgradeFallsBackToo(t *testing.T) {
	withServer(t, likeHTTP, func(t *testing.T, r *plainRig) {
		r.Upgrade = true
		r.Providers = []provider.Provider{newFake(fails(errNoListener)), r.fakeTCP}
		require.Equal(t, "the server speaks no RDMA", r.requirePlain().NotUpgraded)
	})
}

func TestWithoutPlainTCPASilentServerIsNamed(t *testing.T) {
	withServer(t, likeRedis, func(t *testing.T, r *plainRig) {
		r.PlainTCP = false
		const remedy = "for a plain TCP server, set Dialer.PlainTCP"
		require.ErrorContains(t, r.dial(t.Context()).err, remedy)

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		err := r.dial(ctx).err
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorContains(t, err, remedy)
		require.Zero(t, r.checks.Load())
	})
}
