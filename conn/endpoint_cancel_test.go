package conn_test

import (
	"bytes"
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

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
				t.requireSame(make([]byte, 100), got)
				t.requireReceives(server, want)
			} else {
				t.requireSame(want, got)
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
		t.requireTimeout(time.Second, func(ctx context.Context) error {
			_, err := t.listen().Next(ctx)
			return err
		})
		t.sendAndReceive(client, server)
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
				t.requireTimeout(time.Millisecond, func(ctx context.Context) error { return client.Read(ctx, remote, second) })
				t.requireTimeout(0, func(ctx context.Context) error { return client.Send(ctx, []byte("never")) })

				require.NoError(t, t.collect(client, 1)[0].Err)
				t.requireTimeout(time.Millisecond, client.Flush)
				require.NoError(t, client.Err())
				t.sendAndReceive(client, server)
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
				t.requireTimeout(5*time.Millisecond, func(ctx context.Context) error {
					_, err := client.Do(ctx, conn.Work{Op: op, Buf: mine, Remote: x.Remote()})
					return err
				})
				partway := bytes.Count(mine, []byte("t")) + bytes.Count(theirs, []byte("m"))
				require.True(t, 0 < partway && partway < size, "%d bytes had moved", partway)

				// The memory is the caller's again, while packets are still under way.
				reused := bytes.Repeat([]byte("r"), size)
				copy(mine, reused)
				time.Sleep(time.Second)
				t.requireSame(reused, mine)
				requireFatal(t.T, server.Err(), "endpoint", conn.ErrDisconnected)
				require.NotContains(t, string(theirs), "r")
				requireFatal(t.T, t.collect(client, 1)[0].Err, "receive", net.ErrClosed)
				require.ErrorContains(t, client.Err(), "posted work was cancelled")
				require.NoError(t, client.Close())
			})
		})
	}
}
