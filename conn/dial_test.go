package conn_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func TestDialGoesOnAfterRefusal(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		ps := h.script(failsWith(verbs.ErrNoDevice), failsWith(errNobodyThere), nil, nil)
		l := h.Listener(t)
		start := time.Now()
		info := h.Dial(t, l).Info()
		require.Less(t, time.Since(start), handshake, "the dial waited for the fallback delay after a failure")

		require.Len(t, info.Others, 3)
		require.ErrorIs(t, info.Others[0].Err, conn.ErrNoDevice)
		require.ErrorIs(t, info.Others[1].Err, conn.ErrNoListener)
		require.Same(t, ps[3], info.Others[2].Provider)
		require.EqualError(t, info.Others[2].Err, "not tried")
		require.Zero(t, ps[3].attempts.Load())
	})
}

func TestFallbackDelayIsPaidOnlyOnce(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.script(hangs, nil)
		h.Dialer.FallbackDelay = time.Second
		l := h.Listener(t)

		start := time.Now()
		require.False(t, h.Dial(t, l).Info().Remembered)
		require.InDelta(t, time.Second+handshake/2, time.Since(start), float64(handshake/2))

		start = time.Now()
		require.True(t, h.Dial(t, l).Info().Remembered)
		require.Less(t, time.Since(start), handshake)
	})
}

func TestDialRetriesOnlyTransientErrors(t *testing.T) {
	for name, tc := range map[string]struct {
		err      error
		attempts int64
	}{
		"lost query":  {errLostQuery, 4},
		"stale":       {&verbs.RejectError{Reason: verbs.RejectStale}, 4},
		"no listener": {errNobodyThere, 1},
		"no QPs":      {verbs.ErrNoQueuePairs, 1},
		"no memory":   {&verbs.MemoryLimitError{Limit: 8 << 20, Used: 8 << 20, Need: 4096}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
				ps := h.script(func(_ context.Context, n int) error {
					if n <= 3 {
						return tc.err
					}
					return nil
				})
				var delays []time.Duration
				h.Dialer.Trace = &conn.Trace{Retry: func(a conn.Attempt, delay time.Duration) {
					assert.ErrorIs(t, a.Err, tc.err)
					delays = append(delays, delay)
				}}
				c, err := h.Dialer.Dial("rdma", h.Listener(t).Addr().String())
				require.Equal(t, tc.attempts, ps[0].attempts.Load())
				if tc.attempts == 1 {
					requireFatal(t, err, "dial", tc.err)
					return
				}
				require.NoError(t, err)
				require.NoError(t, c.Close())
				require.Len(t, delays, 3)
				require.IsIncreasing(t, delays)
			})
		})
	}
}

func TestDialEndsOnTime(t *testing.T) {
	const timeout = 3 * time.Second
	for name, tc := range map[string]struct {
		step func(context.Context, int) error
		says string
	}{
		"silent host":  {nil, "its connection manager did not answer in 2.147s [roce/simulated: connect]"},
		"stuck stage":  {hangs, "no answer within 3s (see FailureTimeout) [roce/simulated: resolve route]"},
		"lost queries": {failsWith(errLostQuery), "the query was lost"},
	} {
		t.Run(name, func(t *testing.T) {
			withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
				h.script(tc.step)
				address := h.Listener(t).Addr().String()
				h.Filter(func(simfabric.Packet) simfabric.Verdict { return simfabric.Verdict{Drop: true} })
				h.Dialer.FailureTimeout = timeout
				dial := func(ctx context.Context, within time.Duration) error {
					start := time.Now()
					c, err := h.Dialer.DialContext(ctx, "rdma", address)
					require.Nil(t, c)
					require.LessOrEqual(t, time.Since(start), within)
					require.GreaterOrEqual(t, time.Since(start), within/2)
					return err
				}

				err := dial(t.Context(), timeout)
				requireFatal(t, err, "dial", conn.ErrUnreachable)
				require.ErrorIs(t, err, syscall.EHOSTUNREACH)
				require.ErrorContains(t, err, tc.says)

				ctx, cancel := context.WithCancel(t.Context())
				time.AfterFunc(time.Second, cancel)
				requireFatal(t, dial(ctx, time.Second), "dial", context.Canceled)
				requireFatal(t, dial(ctx, 0), "dial", context.Canceled)

				ctx, cancel = context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				err = dial(ctx, time.Second)
				require.ErrorIs(t, err, context.DeadlineExceeded)
				require.True(t, err.(net.Error).Timeout()) //nolint:errorlint // as callers assert it
			})
		})
	}
}

func TestContextDoesNotOutliveDial(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		l := h.Listener(t)
		ctx, cancel := context.WithCancel(t.Context())
		c, err := h.Dialer.DialContext(ctx, "rdma", l.Addr().String())
		require.NoError(t, err)
		cancel()
		time.Sleep(time.Minute)
		_, err = c.Write([]byte("still here"))
		require.NoError(t, err)
		require.NoError(t, c.Close())
		conntest.RequireStream(t, conntest.Accept(t, l), []byte("still here"))
	})
}

func TestBackendIsNeverDowngraded(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		ps := h.script(failsWith(fmt.Errorf("%w on eth0", verbs.ErrNoDevice)), nil)
		ps[0].backend = provider.Adapter
		l := h.Listener(t)
		require.ErrorContains(t, h.Dial(t, l).Info().Others[0].Err, "no RDMA device on eth0")

		h.Dialer.Backend = provider.Adapter
		_, err := h.Dialer.Dial("rdma", l.Addr().String())
		requireFatal(t, err, "dial", conn.ErrNoDevice)
		require.ErrorContains(t, err, "on eth0")
		require.EqualValues(t, 1, ps[1].attempts.Load())

		h.Dialer.Backend = provider.Software
		_, err = h.Dialer.Dial("rdma", l.Addr().String())
		require.ErrorContains(t, err, `no provider of network "rdma" has the back end "software"`)
	})
}

func TestSource(t *testing.T) {
	withTwoHosts(t, 2, func(t *testing.T, h *twoHosts) {
		second := netip.MustParseAddr("10.1.0.77")
		h.a.AddDevice().AddPort(h.Switch("rail1"), second)
		h.Dialer.Source = second
		client, server := h.Pair(t)
		require.Equal(t, second, client.LocalAddr().(*net.TCPAddr).AddrPort().Addr().Unmap())
		require.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())

		_, err := h.Dialer.Dial("rdma", "[fd00::1]:9")
		require.ErrorContains(t, err, "no address of the same family as Source")
	})
}
