package conn_test

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// statsSince returns a function that gives the change in the process's counters.
// It first waits for the closes of earlier tests, which would change them too.
func statsSince() func() conn.ProcessStats {
	_ = conn.WaitForCloses(context.Background()) // only the context can fail it
	before := reflect.ValueOf(conn.ReadProcessStats())
	return func() conn.ProcessStats {
		s := conn.ReadProcessStats()
		v := reflect.ValueOf(&s).Elem()
		for i := range v.NumField() {
			v.Field(i).SetInt(v.Field(i).Int() - before.Field(i).Int())
		}
		return s
	}
}

func TestProcessStatsOfStreams(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		change := statsSince()
		ps := h.script(failsWith(errNobodyThere), nil)
		ps[0].backend, ps[1].backend = provider.Adapter, provider.Software
		h.a.LoseResolutions(2)
		client, server := h.Pair(t)
		_, err := h.Dialer.Dial("rdma", "10.1.0.2:9")
		require.Error(t, err)
		_, err = client.Write(make([]byte, 100))
		require.NoError(t, err)
		_, err = io.ReadFull(server, make([]byte, 100))
		require.NoError(t, err)
		require.EqualValues(t, 100, client.Stats().BytesSent)

		want := conn.ProcessStats{
			Open: 2, Dialed: 1, Accepted: 1, Fallbacks: 1, FailedDials: 1, Retries: 2, BytesSent: 100, BytesReceived: 100,
		}
		got := change()
		require.GreaterOrEqual(t, got.RegisteredBytes, int64(2*16<<10))
		got.RegisteredBytes = 0
		require.Equal(t, want, got)

		client.Abort()
		for range 2 {
			_, err = server.Read(make([]byte, 1))
			require.ErrorIs(t, err, conn.ErrPeerLost)
		}
		server.Close()
		want.Open, want.Lost = 0, 1
		require.Equal(t, want, change())
	})
}

func TestProcessStatsOfEndpoints(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		change, ctx := statsSince(), t.Context()
		l, err := h.Listen.ListenEndpoint(ctx, h.Network, h.Address)
		require.NoError(t, err)
		defer l.Close()
		var server *conn.Endpoint
		go func() {
			if req, err := l.Next(ctx); err == nil {
				server, _ = req.Accept(ctx, conn.EndpointConfig{})
			}
		}()
		client, err := h.Dialer.DialEndpoint(ctx, h.Network, l.Addr().String(), conn.EndpointConfig{})
		require.NoError(t, err)
		time.Sleep(handshake)
		synctest.Wait()
		exposed, err := server.Expose(make([]byte, 1000), conn.RemoteRead|conn.RemoteWrite)
		require.NoError(t, err)

		require.NoError(t, client.Send(ctx, make([]byte, 1)))
		require.NoError(t, client.Write(ctx, exposed.Remote(), make([]byte, 20)))
		require.NoError(t, client.Read(ctx, exposed.Remote(), make([]byte, 300)))
		_, err = server.Receive(ctx, make([]byte, 8))
		require.NoError(t, err)
		require.ErrorIs(t, client.Read(ctx, exposed.Remote(), make([]byte, 4000)), conn.ErrAccess)
		require.Equal(t, conn.EndpointStats{Sends: 1, Writes: 1, Reads: 1, BytesSent: 21, BytesReceived: 300}, client.Stats())
		require.Equal(t, conn.EndpointStats{Receives: 1, BytesReceived: 1}, server.Stats())

		client.Abort()
		server.Abort()
		require.Equal(t, conn.ProcessStats{Dialed: 1, Accepted: 1, Lost: 2, BytesSent: 21, BytesReceived: 301}, change())
	})
}

func TestLossOfRedundancyIsCountedAndLogged(t *testing.T) {
	withTwoHosts(t, 2, func(t *testing.T, h *twoHosts) {
		var log bytes.Buffer
		change := statsSince()
		h.Dialer.Trace = conn.SlogTrace(slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug})))
		h.Dialer.Paths, h.Address = pathsel.Require(qos.Requirements{Survive: qos.Port}), ":7471"
		l := h.Listener(t)
		c, err := h.Dialer.Dial("rdma", "10.1.0.2:7471")
		require.NoError(t, err)
		defer c.Close()
		conntest.Accept(t, l)
		require.Zero(t, change().Degraded)

		h.a.Port(0).Link().Cut()
		time.Sleep(time.Minute)
		synctest.Wait()
		require.EqualValues(t, 2, change().Degraded)
		require.Regexp(t, `(?s)level=DEBUG msg="rdma stage done" stage=connect provider=roce/simulated addr=10.\d.0.2:7471 took=\d.*`+
			`level=INFO msg="rdma connected" path="roce/simulated sim.*`+
			`level=WARN msg="rdma path changed" path="[^"]*10.1.0.2:7471" was=\w+ state=\w+ redundant=false`, log.String())
	})
}
