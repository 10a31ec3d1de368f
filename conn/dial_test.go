package conn_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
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
	"github.com/rdmaconn/rdmaconn/qos"
)

// handshake is more than two round trips take between twoHosts.
const handshake = 20 * time.Millisecond

var (
	errNobodyThere = &verbs.RejectError{Reason: verbs.RejectNoListener}
	errLostQuery   = verbs.Transient(fmt.Errorf("%w: the query was lost", verbs.ErrUnreachable))
)

func TestDialGoesOnAfterRefusal(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		ps := h.script(failsWith(verbs.ErrNoDevice), failsWith(errNobodyThere), nil, nil)
		l, start := h.Listener(t), time.Now()
		info := h.Dial(t, l).Info()
		require.Less(t, time.Since(start), handshake, "a failure waited for its head start")

		require.Len(t, info.Others, 3)
		require.ErrorIs(t, info.Others[0].Err, conn.ErrNoDevice)
		require.ErrorIs(t, info.Others[1].Err, conn.ErrNoListener)
		require.Same(t, ps[3], info.Others[2].Provider)
		require.EqualError(t, info.Others[2].Err, "not tried")
		require.Zero(t, ps[3].attempts.Load())
	})
}

func TestDialStaggersAndRemembers(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		var secondDown bool
		ps := h.script(hangs, func(ctx context.Context, n int) error {
			if secondDown {
				return hangs(ctx, n)
			}
			return nil
		}, nil)
		l := h.Listener(t)
		dial := func(want time.Duration, remembered bool) {
			t.Helper()
			start := time.Now()
			require.Equal(t, remembered, h.Dial(t, l).Info().Remembered)
			require.InDelta(t, want+handshake/2, time.Since(start), float64(handshake/2))
		}

		dial(250*time.Millisecond, false)
		time.Sleep(40 * time.Second)
		dial(0, true)
		require.EqualValues(t, 1, ps[0].attempts.Load())

		// Use does not extend the memory, so the first choice gets another chance.
		time.Sleep(40 * time.Second)
		dial(250*time.Millisecond, false)

		secondDown = true
		dial(500*time.Millisecond, false)
		dial(0, true)

		h.script(hangs, nil)
		h.Dialer.FallbackDelay = time.Second
		dial(time.Second, false)
	})
}

func TestShortTimeoutLeavesTimeForTheLastCandidate(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.script(hangs, hangs, hangs, hangs, nil)
		h.Dialer.FailureTimeout = 100 * time.Millisecond
		h.Pair(t)
	})
}

func TestLosersOfTheRaceAreNeverAccepted(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		const dials = 20
		l := h.Listener(t)
		for i := range dials {
			// The attempts overlap by a different part of the handshake each time.
			h.script(nil, nil, nil)
			h.Dialer.FallbackDelay = 1 + time.Duration(i)*200*time.Microsecond
			c := h.Dial(t, l)
			_, err := c.Write([]byte{byte(i)})
			require.NoError(t, err)
			require.NoError(t, c.Close())
			conntest.RequireStream(t, conntest.Accept(t, l), []byte{byte(i)})
		}
		requireNoneWaiting(t, l)
		require.Greater(t, h.Stats().ConnectRequests, 2*dials, "the attempts did not race")
		require.Zero(t, h.a.Port(0).Device().QueuePairs())
		require.Zero(t, h.b.Port(0).Device().QueuePairs())
	})
}

func TestWinnerIsAcceptedThoughItNeverWrites(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.script(nil, nil)
		client, server := h.Pair(t)
		require.NoError(t, server.Close())
		_, err := client.Read(make([]byte, 1))
		require.Equal(t, io.EOF, err)
	})
}

func TestDialRetriesOnlyWhatMayPass(t *testing.T) {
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
		"silent host":  {nil, "connect: peer unreachable: its connection manager did not answer"},
		"stuck stage":  {hangs, "resolve route: peer unreachable: no answer within 3s (see FailureTimeout)"},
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

func TestDialReportsTheMostTellingFailure(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.script(failsWith(fmt.Errorf("%w: no library", verbs.ErrNoDevice)), hangs, nil)
		_, err := h.Dialer.Dial("rdma", "10.1.0.2:9")
		requireFatal(t, err, "dial", conn.ErrNoListener)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		require.NotErrorIs(t, err, conn.ErrUnreachable)
		require.NotErrorIs(t, err, conn.ErrRejected)
		require.Regexp(t, `^dial rdma 10.1.0.2:9: roce/simulated: connect: connection refused: nothing is listening \(reason 8\); `+
			`roce/simulated: resolve route: peer unreachable[^;]*$`, err.Error())

		all, ok := errors.AsType[*conn.AttemptsError](err)
		require.True(t, ok)
		require.ErrorIs(t, all.Attempts[0].Err, conn.ErrNoDevice)
		staged, ok := errors.AsType[*conn.StageError](err)
		require.True(t, ok)
		require.Equal(t, conn.StageConnect, staged.Stage)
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

func TestTrace(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		var mu sync.Mutex
		record := func(log *[]string) *conn.Trace {
			note := func(format string, args ...any) {
				mu.Lock()
				defer mu.Unlock()
				*log = append(*log, fmt.Sprintf(format, args...))
			}
			return &conn.Trace{
				StageStart:    func(s conn.Step) { note("start %s", s.Stage) },
				StageDone:     func(s conn.Step, _ time.Duration, err error) { note("end %s: %t", s.Stage, err == nil) },
				Retry:         func(conn.Attempt, time.Duration) { note("retry") },
				AttemptFailed: func(conn.Attempt) { note("failed") },
				Connected:     func(info conn.Info) { note("connected %s", info.Network) },
				Bound:         func(a conn.Attempt) { note("bound %v: %t", a.Addr.Addr(), a.Err == nil) },
			}
		}
		var dialer, listener []string
		h.Dialer.Trace, h.Listen.Trace = record(&dialer), record(&listener)
		h.script(failsWith(errNobodyThere), nil)
		h.a.LoseResolutions(1)
		l := h.Listener(t)
		h.Dial(t, l)
		conntest.Accept(t, l)
		require.NoError(t, l.Close())

		mu.Lock()
		defer mu.Unlock()
		require.Equal(t, []string{
			"failed",
			"start resolve address", "end resolve address: true", "start resolve route", "end resolve route: false", "retry",
			"start resolve address", "end resolve address: true", "start resolve route", "end resolve route: true",
			"start create queue pair", "end create queue pair: true", "start register memory", "end register memory: true",
			"start connect", "end connect: true", "connected roce",
		}, dialer)
		require.Subset(t, listener, []string{"start accept", "end accept: true", "connected roce"})
		require.Equal(t, "bound 10.1.0.2: true", listener[0])
		require.Equal(t, "bound 10.1.0.2: false", listener[len(listener)-1])
	})
}

func TestInfo(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.Dialer.Class, h.Dialer.FailureTimeout = qos.LowLatency, 2*time.Second
		client, server := h.Pair(t)
		for c, timeout := range map[*conn.Conn]time.Duration{client: 2 * time.Second, server: qos.DefaultFailureTimeout} {
			info := c.Info()
			require.Equal(t, "roce", info.Network)
			require.Equal(t, provider.Simulated, info.Backend)
			require.Equal(t, qos.LowLatency.DSCP(), info.Class.DSCP())
			require.True(t, info.ClassApplied)
			require.Equal(t, timeout, info.FailureTimeout)
			require.InDelta(t, timeout*3/4, info.DetectionTime, float64(timeout/4))
			require.Empty(t, info.Unapplied)
		}
	})
}

func TestBadArguments(t *testing.T) {
	type foreign struct{ provider.Provider }
	for says, tc := range map[string]struct {
		d                conn.Dialer
		network, address string
	}{
		"unknown network tcp (want rdma, ib, roce or iwarp)": {network: "tcp", address: "127.0.0.1:9"},
		"missing address":                       {network: "rdma"},
		"missing port":                          {network: "rdma", address: "127.0.0.1"},
		"invalid port":                          {network: "rdma", address: "127.0.0.1:65536"},
		"too many colons":                       {network: "rdma", address: "::1:9"},
		"FailureTimeout 1ms is outside 10ms to": {conn.Dialer{FailureTimeout: time.Millisecond}, "rdma", "127.0.0.1:9"},
		"FailureTimeout -1s is outside":         {conn.Dialer{FailureTimeout: -time.Second}, "rdma", "127.0.0.1:9"},
		"BusyPoll 1s is outside 0s to 100ms":    {conn.Dialer{BusyPoll: time.Second}, "rdma", "127.0.0.1:9"},
		"MaxWindow 1 is outside 16384 to":       {conn.Dialer{MaxWindow: 1}, "rdma", "127.0.0.1:9"},
		"FallbackDelay -1ns is outside":         {conn.Dialer{FallbackDelay: -1}, "rdma", "127.0.0.1:9"},
		"Providers[0] is a <nil>":               {conn.Dialer{Providers: []provider.Provider{nil}}, "rdma", "127.0.0.1:9"},
		"which no provider package returned":    {conn.Dialer{Providers: []provider.Provider{foreign{}}}, "rdma", "127.0.0.1:9"},
	} {
		c, err := tc.d.Dial(tc.network, tc.address)
		require.Nil(t, c)
		require.IsType(t, &net.OpError{}, err)
		require.ErrorContains(t, err, says)

		if tc.address != "" && tc.d.FallbackDelay == 0 {
			lc := conn.ListenConfig{FailureTimeout: tc.d.FailureTimeout, BusyPoll: tc.d.BusyPoll, MaxWindow: tc.d.MaxWindow, Providers: tc.d.Providers}
			l, err := lc.Listen(t.Context(), tc.network, tc.address)
			require.Nil(t, l)
			require.IsType(t, &net.OpError{}, err)
			require.ErrorContains(t, err, says)
		}
	}
}
