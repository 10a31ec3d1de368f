package dial_test

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func requireWinner(t *testing.T, want *wire, r hostResult) {
	t.Helper()
	require.NoError(t, r.err)
	require.Equal(t, verbs.Name(want), verbs.Name(r.winner), "after %v, and not %v", r.took, r.Others)
}

func TestBeingSlowIsNoEvidence(t *testing.T) {
	busyFor := func(d time.Duration) behaviour {
		until := time.Now().Add(d)
		return func(context.Context, int) error {
			if time.Now().Before(until) {
				return fmt.Errorf("%w: %w", errRejected, verbs.ErrBusy)
			}
			return nil
		}
	}
	for name, slowDown := range map[string]func(*wire){
		"the device takes 3 s to open":    func(w *wire) { w.setup.Store(int64(3 * time.Second)) },
		"the listener is stopped for 3 s": func(w *wire) { w.listener = stoppedFor(3 * time.Second) },
		"each Accept takes 6 s":           func(w *wire) { w.listener = takes(6 * time.Second) },
		"the listener is busy for 9 s":    func(w *wire) { w.listener = busyFor(9 * time.Second) },
		"the peer is 300 ms away":         func(w *wire) { w.roundTrip = 300 * ms },
	} {
		for _, network := range []string{"roce", "iwarp"} {
			t.Run(network+"/"+name, func(t *testing.T) {
				eachOpener(t, func(t *testing.T, how opener) {
					withHost(t, network, ms, func(t *testing.T, h *host) {
						slowDown(h.adapter)
						for range 2 {
							r := h.dial(t.Context(), how)
							requireWinner(t, h.adapter, r)
							assert.False(t, r.FellBack)
						}
						assert.Zero(t, h.softIWARP.requests.Load(), "the listener saw a software attempt")
					})
				})
			})
		}
	}
}

func TestTheBestProviderWinsAtAnyDistance(t *testing.T) {
	for _, network := range []string{"roce", "iwarp", ""} {
		for _, roundTrip := range []time.Duration{0, 40 * ms, 300 * ms, 700 * ms, 2 * time.Second} {
			t.Run(fmt.Sprint(network, "/", roundTrip), func(t *testing.T) {
				withHost(t, network, roundTrip, func(t *testing.T, h *host) {
					requireWinner(t, h.Providers[0].(*wire), h.dial(t.Context(), racing))
					requireWinner(t, h.Providers[0].(*wire), h.dial(t.Context(), inTurn))
				})
			})
		}
	}
}

func TestAQuickDialChecksNothing(t *testing.T) {
	eachOpener(t, func(t *testing.T, how opener) {
		withHost(t, "roce", 100*ms, func(t *testing.T, h *host) {
			requireWinner(t, h.adapter, h.dial(t.Context(), how))
			time.Sleep(time.Minute)
			assert.Zero(t, h.adapter.checks.Load())
		})
	})
}

func TestLossIsNoEvidence(t *testing.T) {
	withHost(t, "roce", 20*ms, func(t *testing.T, h *host) {
		h.adapter.lose = losing(5)
		for range 200 {
			r := h.dial(t.Context(), racing)
			require.NoError(t, r.err)
			require.False(t, r.Remembered)
			if r.FellBack {
				require.Greater(t, r.took, 2*cmRetransmission, "there was time to send the request again")
			}
		}
		assert.NotZero(t, h.adapter.checks.Load(), "no request was lost")
	})
}

func TestASlowEndpointListenerKeepsSoftwareIWARP(t *testing.T) {
	withHost(t, "", ms, func(t *testing.T, h *host) {
		h.softIWARP.listener = takes(6 * time.Second)
		requireWinner(t, h.softIWARP, h.dial(t.Context(), inTurn))
	})
}

func TestAFilteredAdapterCostsOneWaitAMinute(t *testing.T) {
	for name, tc := range map[string]struct {
		network string
		how     opener
		wait    time.Duration
	}{
		"RoCE streams":    {"roce", racing, 500 * ms},
		"RoCE endpoints":  {"roce", inTurn, 5 * time.Second},
		"iWARP streams":   {"iwarp", racing, 5 * time.Second},
		"iWARP endpoints": {"iwarp", inTurn, 8750 * ms},
	} {
		t.Run(name, func(t *testing.T) {
			withHost(t, tc.network, ms, func(t *testing.T, h *host) {
				h.adapter.filtered.Store(true)
				r := h.dial(t.Context(), tc.how)
				requireWinner(t, h.softIWARP, r)
				assert.InDelta(t, tc.wait, r.took, float64(10*ms))
				assert.True(t, r.FellBack)
				assert.False(t, r.Remembered)

				time.Sleep(59 * time.Second)
				r = h.dial(t.Context(), tc.how)
				requireWinner(t, h.softIWARP, r)
				assert.Equal(t, 2*ms, r.took)
				assert.True(t, r.FellBack, "a remembered fallback counts too")
				assert.True(t, r.Remembered)
				assert.Contains(t, fmt.Sprint(r.Others), "not tried, since it failed in the last minute")

				h.adapter.filtered.Store(false)
				time.Sleep(time.Second)
				requireWinner(t, h.adapter, h.dial(t.Context(), tc.how))
			})
		})
	}
}

func TestAShortDeadlineStillReachesAFilteredHost(t *testing.T) {
	for _, network := range []string{"roce", "iwarp"} {
		withHost(t, network, ms, func(t *testing.T, h *host) {
			h.adapter.filtered.Store(true)
			ctx, cancel := context.WithTimeout(t.Context(), 300*ms)
			defer cancel()
			requireWinner(t, h.softIWARP, h.dial(ctx, racing))
			cancel()

			time.Sleep(10 * time.Second)
			assert.True(t, h.dial(t.Context(), racing).Remembered, "the attempt that carried on timed out")
		})
	}
}

func TestAnEndpointReachesAFilteredHostBeforeItsDeadline(t *testing.T) {
	withHost(t, "roce", ms, func(t *testing.T, h *host) {
		h.adapter.filtered.Store(true)
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		r := h.dial(ctx, inTurn)
		requireWinner(t, h.softIWARP, r)
		assert.InDelta(t, time.Second, r.took, float64(10*ms))
	})
}

func TestAnOutrunAdapterThatConnectsIsUsedAgain(t *testing.T) {
	for name, outrun := range map[string]func(*host){
		"by FallbackDelay": func(h *host) {
			h.FallbackDelay = 100 * ms
			h.adapter.setup.Store(int64(time.Second))
		},
		"during an outage": func(h *host) {
			h.adapter.filtered.Store(true)
			time.AfterFunc(time.Second, func() { h.adapter.filtered.Store(false) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			withHost(t, "roce", ms, func(t *testing.T, h *host) {
				outrun(h)
				ctx, cancel := context.WithCancel(t.Context())
				r := h.dial(ctx, racing)
				cancel()
				requireWinner(t, h.softIWARP, r)
				assert.Less(t, r.took, 510*ms)
				assert.True(t, h.dial(t.Context(), racing).Remembered)

				time.Sleep(cmRetransmission)
				assert.EqualValues(t, 1, h.adapter.discarded.Load())
				requireWinner(t, h.adapter, h.dial(t.Context(), racing))
			})
		})
	}
}

func TestSoftwareIsDroppedWhenTheAdapterIsHeardLate(t *testing.T) {
	withHost(t, "roce", 300*ms, func(t *testing.T, h *host) {
		h.adapter.roundTrip = 1200 * ms
		h.adapter.listener = takes(5 * time.Second)
		h.softRoCE.filtered.Store(true)
		time.AfterFunc(2*time.Second, func() { assert.EqualValues(t, 1, h.softIWARP.discarded.Load()) })
		requireWinner(t, h.adapter, h.dial(t.Context(), racing))
	})
}

func TestAListenerThatAnswersOnlyInSoftwareIsReachedInTheEnd(t *testing.T) {
	withHost(t, "roce", ms, func(t *testing.T, h *host) {
		h.adapter.listener = hangs
		r := h.dial(t.Context(), racing)
		requireWinner(t, h.softIWARP, r)
		assert.InDelta(t, 8750*ms, r.took, float64(10*ms))

		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		r = h.dial(ctx, racing)
		requireWinner(t, h.softIWARP, r)
		assert.InDelta(t, 1750*ms, r.took, float64(10*ms))
	})
}

func TestWhatIsNoEvidenceIsNotRemembered(t *testing.T) {
	for _, err := range []error{
		errHostRefused, verbs.ErrNoQueuePairs, verbs.ErrForeignDomain, &verbs.SizeError{Size: 57, Limit: 56},
	} {
		eachOpener(t, func(t *testing.T, how opener) {
			withHost(t, "roce", ms, func(t *testing.T, h *host) {
				h.adapter.listener = fails(err)
				r := h.dial(t.Context(), how)
				requireWinner(t, h.softIWARP, r)
				assert.True(t, r.FellBack)
				assert.Less(t, r.took, 10*ms)

				h.adapter.listener = connects
				requireWinner(t, h.adapter, h.dial(t.Context(), how))
			})
		})
	}
}

func TestARefusalDoesNotWaitForAHostThatIgnoresRoCE(t *testing.T) {
	for roundTrip, want := range map[time.Duration]time.Duration{ms: 502 * ms, 200 * ms: 2 * time.Second} {
		eachOpener(t, func(t *testing.T, how opener) {
			withHost(t, "", roundTrip, func(t *testing.T, h *host) {
				h.softIWARP.listener = fails(errNoListener)
				h.softRoCE.filtered.Store(true)
				r := h.dial(t.Context(), how)
				assert.ErrorIs(t, r.err, verbs.ErrNoListener)
				assert.NotErrorIs(t, r.err, verbs.ErrUnreachable)
				assert.LessOrEqual(t, r.took, want)
			})
		})
	}
}

func TestARefusalWaitsForASlowListenerOnRoCE(t *testing.T) {
	eachOpener(t, func(t *testing.T, how opener) {
		for _, roundTrip := range []time.Duration{ms, 300 * ms} {
			withHost(t, "", roundTrip, func(t *testing.T, h *host) {
				h.softIWARP.listener = fails(errNoListener)
				h.softRoCE.listener = takes(8 * time.Second)
				requireWinner(t, h.softRoCE, h.dial(t.Context(), how))
			})
		}
	})
}

func TestARefusalOnRoCEWaitsForTCP(t *testing.T) {
	withHost(t, "", ms, func(t *testing.T, h *host) {
		h.softIWARP.filtered.Store(true)
		time.AfterFunc(time.Second, func() { h.softIWARP.filtered.Store(false) })
		h.softRoCE.listener = fails(errNoListener)
		requireWinner(t, h.softIWARP, h.dial(t.Context(), racing))
	})
}

func TestASilentServerOnTheTCPPort(t *testing.T) {
	eachOpener(t, func(t *testing.T, how opener) {
		withHost(t, "", ms, func(t *testing.T, h *host) {
			h.softIWARP.listener = hangs
			h.softRoCE.listener = fails(errNoListener)
			err := h.dial(t.Context(), how).err
			assert.ErrorIs(t, err, verbs.ErrUnreachable)
			assert.NotErrorIs(t, err, syscall.ECONNREFUSED)
			assert.Regexp(t, `^peer unreachable: .*the TCP port is open.*HTTP.*; nothing is listening \[roce/software`, err)

			h.softRoCE.listener = connects
			requireWinner(t, h.softRoCE, h.dial(t.Context(), how))
			assert.Less(t, h.dial(t.Context(), how).took, 300*ms)
		})
	})
}

// siw takes any bad Reply for a transient fault.
func TestAnotherProtocolIsReportedPromptlyThroughAnAdapter(t *testing.T) {
	errHTTP := fmt.Errorf("%w: HTTP", verbs.ErrProtocol)
	eachOpener(t, func(t *testing.T, how opener) {
		withHost(t, "iwarp", ms, func(t *testing.T, h *host) {
			h.adapter.listener = fails(verbs.Transient(verbs.ErrProtocol))
			h.softIWARP.listener = fails(errHTTP)
			h.softRoCE.filtered.Store(true)
			r := h.dial(t.Context(), how)
			assert.ErrorIs(t, r.err, errHTTP)
			assert.Less(t, r.took, time.Second)
		})
	})
}

func TestADialThatItsContextEndedSaysSo(t *testing.T) {
	eachOpener(t, func(t *testing.T, how opener) {
		for _, first := range []error{verbs.ErrNoDevice, errNoListener, errors.New("the caller's own reason")} {
			withHost(t, "roce", ms, func(t *testing.T, h *host) {
				ctx, cancel := context.WithCancelCause(t.Context())
				h.adapter.listener = func(context.Context, int) error {
					cancel(first)
					return first
				}
				err := h.dial(ctx, how).err
				assert.ErrorIs(t, err, context.Canceled)
				assert.NotErrorIs(t, err, verbs.ErrNoDevice)
			})
		}
	})
}
