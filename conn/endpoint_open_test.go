package conn_test

import (
	"context"
	"errors"
	"math"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A planned source returns its own settings, with the paths that routing chooses.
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
		t.requireTimeout(time.Second, func(ctx context.Context) error { return client.Write(ctx, remote, make([]byte, 100*size)) })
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

func TestEndpointAttemptsRunOneAtATime(t *testing.T) {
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
		t.sendAndReceive(client, server)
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
			"did not come from OpenDomain":                 {Domain: new(conn.Domain)},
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
		t.sendAndReceive(client, server)
	})
}
