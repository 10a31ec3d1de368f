package dial_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// oneAtATime is a listener that takes d over each request, in the order of their arrival.
func oneAtATime(d time.Duration) behaviour {
	var mu sync.Mutex
	var free time.Time
	return func(ctx context.Context, _ int) error {
		mu.Lock()
		free = time.Now().Add(max(time.Until(free), 0) + d)
		wait := time.Until(free)
		mu.Unlock()
		return sleep(ctx, wait)
	}
}

func TestWaitingForATurnIsNotSilence(t *testing.T) {
	for _, network := range []string{"roce", "iwarp", ""} {
		t.Run(network, func(t *testing.T) {
			eachOpener(t, func(t *testing.T, how opener) {
				withHost(t, network, ms, func(t *testing.T, h *host) {
					best := h.Providers[0].(*wire)
					best.listener = oneAtATime(100 * ms)
					h.softRoCE.listener = fails(errNoListener)
					start := time.Now()
					for _, r := range h.dialMany(t.Context(), how, 250) {
						requireWinner(t, best, r)
					}
					assert.Greater(t, time.Since(start), 25*time.Second)
					assert.Less(t, best.checks.Load(), int64(50))
				})
			})
		})
	}
}

func TestAQueueBehindAStoppedListenerKeepsTheAdapter(t *testing.T) {
	for _, network := range []string{"roce", "iwarp"} {
		eachOpener(t, func(t *testing.T, how opener) {
			withHost(t, network, ms, func(t *testing.T, h *host) {
				h.adapter.listener = stoppedFor(7 * time.Second)
				for _, r := range h.dialMany(t.Context(), how, 100) {
					requireWinner(t, h.adapter, r)
				}
			})
		})
	}
}

func TestAQueueAtAFilteredAdapterFallsBackTogether(t *testing.T) {
	for within, how := range map[time.Duration]opener{2 * time.Second: racing, 8 * time.Second: inTurn} {
		withHost(t, "roce", ms, func(t *testing.T, h *host) {
			h.adapter.filtered.Store(true)
			for _, r := range h.dialMany(t.Context(), how, 400) {
				requireWinner(t, h.softIWARP, r)
				require.Less(t, r.took, within)
				require.True(t, r.FellBack)
			}
		})
	}
}

func TestAQueueAtADeadHostFailsTogether(t *testing.T) {
	eachOpener(t, func(t *testing.T, how opener) {
		withHost(t, "roce", ms, func(t *testing.T, h *host) {
			for _, w := range h.Providers {
				w.(*wire).filtered.Store(true)
			}
			for _, r := range h.dialMany(t.Context(), how, 100) {
				require.ErrorIs(t, r.err, verbs.ErrUnreachable)
				require.Equal(t, 10*time.Second, r.took)
			}
		})
	})
}

func TestAListenerThatStaysBusyEndsEveryDial(t *testing.T) {
	eachOpener(t, func(t *testing.T, how opener) {
		withHost(t, "roce", 100*ms, func(t *testing.T, h *host) {
			h.adapter.listener = fails(fmt.Errorf("%w: %w", errRejected, verbs.ErrBusy))
			for _, r := range h.dialMany(t.Context(), how, 40) {
				require.ErrorIs(t, r.err, verbs.ErrBusy)
				require.Less(t, r.took, 11*time.Second)
			}
			assert.Zero(t, h.softIWARP.requests.Load())

			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			err := h.dial(ctx, how).err
			assert.ErrorIs(t, err, context.DeadlineExceeded)
			assert.ErrorContains(t, err, "while the listener is busy")
		})
	})
}
