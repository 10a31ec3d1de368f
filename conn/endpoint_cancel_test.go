package conn_test

import (
	"bytes"
	"context"
	"errors"
	"math"
	"net"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// inVirtualTime runs test between two simulated hosts, 2 ms apart.
func inVirtualTime(t *testing.T, test func(endpointTest, *twoHosts)) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) { test(newEndpointTest(t, h.Setup), h) })
}

// expires checks that call, given d, ends as a timeout just then.
func (t endpointTest) expires(d time.Duration, call func(context.Context) error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.ctx, d)
	defer cancel()
	start := time.Now()
	err := call(ctx)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.True(t, err.(*net.OpError).Timeout()) //nolint:errorlint // it has to be outermost
	require.Equal(t, d, time.Since(start))
}

func TestCancelledReceiveLosesNothing(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		client, server := t.pair()
		// The deadlines fall before, on and after each message's arrival.
		for i := range 40 {
			want, got := conntest.Bytes(byte(i), 100), make([]byte, 100)
			require.NoError(t, client.Post(conn.Work{Op: conn.OpSend, Buf: want}))
			ctx, cancel := context.WithTimeout(t.ctx, time.Duration(i)*100*time.Microsecond)
			_, err := server.Receive(ctx, got)
			cancel()
			require.NoError(t, t.collect(client, 1)[0].Err)
			if err != nil {
				require.ErrorIs(t, err, context.DeadlineExceeded)
				require.Less(t, i, 25)
				t.same(make([]byte, 100), got)
				t.receives(server, want)
			} else {
				t.same(want, got)
			}
		}
	})
}

func TestEveryWaitEndsWithItsContext(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		client, server := t.pair()
		// There are more contexts here than an endpoint keeps watches for.
		ended := make(chan time.Time)
		start := time.Now()
		for i := range 10 {
			go func() {
				ctx, cancel := context.WithTimeout(t.ctx, time.Duration(i+1)*time.Second)
				defer cancel()
				if i%2 == 0 {
					_, _ = server.Receive(ctx)
				} else {
					_, _ = server.Wait(ctx, make([]conn.Completion, 1))
				}
				ended <- time.Now()
			}()
		}
		for i := range 10 {
			require.Equal(t, time.Duration(i+1)*time.Second, (<-ended).Sub(start))
		}
		t.expires(time.Second, func(ctx context.Context) error {
			_, err := t.listen().Next(ctx)
			return err
		})
		t.tell(client, server)
	})
}

func TestPostWakesAnotherGoroutinesWait(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		client, server := t.pair()
		require.NoError(t, client.Send(t.ctx, []byte("early")))
		time.AfterFunc(time.Second, func() { _ = server.Post(conn.Work{ID: 9, Op: conn.OpReceive, Buf: make([]byte, 8)}) })
		start := time.Now()
		require.Equal(t, conn.Completion{ID: 9, Op: conn.OpReceive, Len: 5}, t.collect(server, 1)[0])
		require.Equal(t, time.Second, time.Since(start))
	})
}

func TestCancellingUnpostedWorkLosesNothing(t *testing.T) {
	for name, cfg := range map[string]conn.EndpointConfig{"SendDepth": {SendDepth: 1}, "InitiatorDepth": {InitiatorDepth: 1}} {
		t.Run(name, func(t *testing.T) {
			inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
				client, server := t.pairWith(cfg, conn.EndpointConfig{})
				remote := t.expose(server, []byte("data"), conn.RemoteRead).Remote()
				first, second := make([]byte, 4), make([]byte, 4)
				require.NoError(t, client.Post(conn.Work{Op: conn.OpRead, Remote: remote, Buf: first}))
				t.expires(time.Millisecond, func(ctx context.Context) error { return client.Read(ctx, remote, second) })
				t.expires(0, func(ctx context.Context) error { return client.Send(ctx, []byte("never")) })

				require.NoError(t, t.collect(client, 1)[0].Err)
				t.expires(time.Millisecond, client.Flush)
				require.NoError(t, client.Err())
				t.tell(client, server)
				require.EqualValues(t, 1, client.Stats().Reads)
				require.Equal(t, "data\x00\x00\x00\x00", string(first)+string(second))
			})
		})
	}
}

func TestCancellingPostedWorkEndsTheEndpoint(t *testing.T) {
	const size = 4 << 20
	for _, op := range []conn.Op{conn.OpRead, conn.OpWrite} {
		t.Run(op.String(), func(t *testing.T) {
			inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
				client, server := t.pair()
				mine, theirs := bytes.Repeat([]byte("m"), size), bytes.Repeat([]byte("t"), size)
				x := t.expose(server, theirs, conn.RemoteRead|conn.RemoteWrite)
				require.NoError(t, client.Post(conn.Work{ID: 1, Op: conn.OpReceive}))
				t.expires(5*time.Millisecond, func(ctx context.Context) error {
					_, err := client.Do(ctx, conn.Work{Op: op, Buf: mine, Remote: x.Remote()})
					return err
				})
				partway := bytes.Count(mine, []byte("t")) + bytes.Count(theirs, []byte("m"))
				require.True(t, 0 < partway && partway < size, "%d bytes had moved", partway)

				// The memory is the caller's again, while packets are still under way.
				reused := bytes.Repeat([]byte("r"), size)
				copy(mine, reused)
				time.Sleep(time.Second)
				t.same(reused, mine)
				requireFatal(t.T, server.Err(), "endpoint", conn.ErrDisconnected)
				require.NotContains(t, string(theirs), "r")
				requireFatal(t.T, t.collect(client, 1)[0].Err, "receive", net.ErrClosed)
				require.ErrorContains(t, client.Err(), "posted work was cancelled")
				require.NoError(t, client.Close())
			})
		})
	}
}

func TestDelayedReadSeesNothingAfterRevoke(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, h *twoHosts) {
		client, server := t.pair()
		theirs, got := []byte("old"), []byte("...")
		x := t.expose(server, theirs, conn.RemoteRead)
		h.a.Port(0).Link().Impair(simfabric.Faults{Delay: time.Second})
		require.NoError(t, client.Post(conn.Work{Op: conn.OpRead, Remote: x.Remote(), Buf: got}))
		time.Sleep(time.Second / 2)
		require.NoError(t, x.Revoke())
		copy(theirs, "new")
		requireFatal(t.T, t.collect(client, 1)[0].Err, "read", conn.ErrAccess)
		require.Equal(t, "...", string(got))
	})
}

func TestEndpointNoticesADeadPeer(t *testing.T) {
	const timeout = 2 * time.Second
	for name, call := range map[string]func(endpointTest, *conn.Endpoint) error{
		"idle":  func(t endpointTest, ep *conn.Endpoint) error { _, err := ep.Receive(t.ctx); return err },
		"send":  func(t endpointTest, ep *conn.Endpoint) error { return ep.Send(t.ctx) },
		"close": func(_ endpointTest, ep *conn.Endpoint) error { return ep.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			inVirtualTime(t, func(t endpointTest, h *twoHosts) {
				t.Dialer.FailureTimeout = timeout
				client, server := t.pair()
				t.tell(client, server)
				h.a.Port(0).Link().Cut()
				start := time.Now()
				require.ErrorIs(t, call(t, client), conn.ErrPeerLost)
				require.LessOrEqual(t, time.Since(start), timeout)
			})
		})
	}
}

func TestCloseWakesWaitersWhileItWaitsForThePeer(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, h *twoHosts) {
		client, server := t.pair()
		t.tell(client, server)
		h.a.Port(0).Link().Cut()
		woken := make(chan error, 3)
		go func() { _, err := client.Receive(t.ctx); woken <- err }()
		go func() { _, err := client.Wait(t.ctx, make([]conn.Completion, 1)); woken <- err }()
		synctest.Wait()
		go func() { _ = client.Close() }()
		start := time.Now()
		require.ErrorIs(t, <-woken, net.ErrClosed)
		require.ErrorIs(t, <-woken, net.ErrClosed)
		require.Zero(t, time.Since(start))
	})
}

func TestSlowReceiverIsNoFailure(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		client, server := t.pairWith(conn.EndpointConfig{}, conn.EndpointConfig{ReceiveDepth: 2})
		require.True(t, client.Limits().ReceiverNotReady)
		for i := range 10 {
			require.NoError(t, client.Post(conn.Work{Op: conn.OpSend, Buf: []byte{byte(i)}}))
		}
		time.Sleep(3 * qos.DefaultFailureTimeout)
		for i := range 10 {
			t.receives(server, []byte{byte(i)})
		}
	})
}

// A planned source is routing's path with the rest of a plan.
type planned conn.PathPlan

func (p planned) Plan(ctx context.Context, req conn.PathRequest) (conn.PathPlan, error) {
	paths, err := (&pathsel.Config{Providers: req.Providers, Probe: pathsel.ProbeNothing}).Enumerate(ctx, req.Network, req.Address)
	p.Paths = paths
	return conn.PathPlan(p), err
}

func TestEndpointRefusesSeveralPaths(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, h *twoHosts) {
		l := t.listen()
		for _, plan := range []planned{{Together: true}, {Survive: qos.Port}} {
			t.Dialer.Paths = plan
			_, err := t.Dialer.DialEndpoint(t.ctx, t.Network, l.Addr().String(), conn.EndpointConfig{})
			requireFatal(t.T, err, "dial", errors.ErrUnsupported)
			require.ErrorContains(t, err, "dial one endpoint on each path")
		}
		require.Zero(t, h.Stats().ConnectRequests)
	})
}

func TestEndpointHonoursClassAndServiceRate(t *testing.T) {
	const size, count = 100_000, 20
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		t.Dialer.Paths = planned{Class: qos.Bulk, ServiceRate: 8 * qos.Mbps}
		client, server := t.pair()
		require.Equal(t, qos.Bulk, client.Info().Class)
		require.Equal(t, qos.Bulk.DSCP(), server.Info().Class.DSCP())

		remote := t.expose(server, make([]byte, 100*size), conn.RemoteRead|conn.RemoteWrite).Remote()
		// Work that is withdrawn costs nothing.
		t.expires(time.Second, func(ctx context.Context) error { return client.Write(ctx, remote, make([]byte, 100*size)) })
		for _, op := range []conn.Op{conn.OpWrite, conn.OpRead} {
			start := time.Now()
			for range count {
				require.NoError(t, client.Post(conn.Work{Op: op, Remote: remote, Buf: make([]byte, size)}))
			}
			require.NoError(t, t.collect(client, count)[count-1].Err)
			require.InEpsilon(t, 1e6, size*count/time.Since(start).Seconds(), 0.03, "bytes a second by %v", op)
		}
	})
}

func TestEndpointAttemptsTakeTurns(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, h *twoHosts) {
		steps := h.script(hangs, nil, nil)
		t.Dialer = h.Dialer
		l := t.listen()
		req, outcome := t.dial(l, conn.EndpointConfig{})
		require.NoError(t, req.Reject(nil))
		_, err := outcome()
		requireFatal(t.T, err, "dial", conn.ErrRejected)
		require.Zero(t, steps[2].attempts.Load(), "attempts after the application's refusal")

		client, _ := t.pair()
		require.Equal(t, steps[0], client.Info().Others[0].Provider)
		require.ErrorIs(t, client.Info().Others[0].Err, conn.ErrUnreachable)
	})
}

func TestEndpointListenerClose(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		l := t.listen()
		req, outcome := t.dial(l, conn.EndpointConfig{})
		time.AfterFunc(time.Second, func() { l.Close() })
		_, err := t.Dialer.DialEndpoint(t.ctx, t.Network, l.Addr().String(), conn.EndpointConfig{})
		require.ErrorIs(t, err, conn.ErrRejected)
		_, err = l.Next(t.ctx)
		requireFatal(t.T, err, "accept", net.ErrClosed)
		requireFatal(t.T, l.Close(), "close", net.ErrClosed)

		server := t.accept(req, conn.EndpointConfig{})
		client, err := outcome()
		require.NoError(t, err)
		t.tell(client, server)
	})
}

func TestEndpointBadArguments(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		for says, cfg := range map[string]conn.EndpointConfig{
			"InitiatorDepth 256 is outside 1 to 255":       {InitiatorDepth: 256},
			"ResponderDepth 256":                           {ResponderDepth: 256},
			"SendDepth -1 is outside 1 to 65536":           {SendDepth: -1},
			"ReceiveDepth 65537":                           {ReceiveDepth: 65537},
			"MaxSegments 33":                               {MaxSegments: 33},
			"ReceiveSize 1048577 is outside 1 to 1048576":  {ReceiveDepth: 1024, ReceiveSize: 1<<20 + 1},
			"ReceiveSize means nothing with DirectReceive": {DirectReceives: true, ReceiveSize: 1},
			"did not come from Endpoint.ShareDomain":       {Domain: new(conn.Domain)},
		} {
			_, err := t.Dialer.DialEndpoint(t.ctx, t.Network, t.Address, cfg)
			require.ErrorContains(t, err, says)
		}
		client, server := t.pair()
		for says, w := range map[string]conn.Work{
			"Op(0) is no kind of work":     {},
			"Op(99) is no kind of work":    {Op: 99},
			"a read has no immediate data": {Op: conn.OpRead, HasImmediate: true},
			"a flush has no memory":        {Op: conn.OpFlush, Buf: []byte{1}},
			"is over the limit of":         {Op: conn.OpSend, More: slices.Repeat([][]byte{make([]byte, 1<<20)}, 1025)},
		} {
			require.ErrorContains(t, client.Post(conn.Work{Op: conn.OpSend}, w), says)
			_, err := client.Do(t.ctx, w)
			require.ErrorContains(t, err, says)
		}
		for _, n := range []int{-1, 0, math.MaxInt} {
			_, err := client.Alloc(n)
			require.ErrorContains(t, err, "is outside 1 to")
		}
		_, err := client.Register(nil)
		require.ErrorContains(t, err, "empty")
		_, err = client.Expose([]byte{1}, 0)
		require.ErrorContains(t, err, "are not RemoteRead, RemoteWrite or both")
		t.tell(client, server)
	})
}
