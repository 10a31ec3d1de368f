package conn_test

import (
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestEndpointNoticesADeadPeer(t *testing.T) {
	const timeout = 2 * time.Second
	for name, call := range map[string]func(endpointTest, *conn.Endpoint) error{
		"idle": func(t endpointTest, ep *conn.Endpoint) error {
			_, err := ep.Receive(t.ctx)
			return err
		},
		"send":  func(t endpointTest, ep *conn.Endpoint) error { return ep.Send(t.ctx) },
		"flush": func(t endpointTest, ep *conn.Endpoint) error { return ep.Flush(t.ctx) },
	} {
		t.Run(name, func(t *testing.T) {
			inVirtualTime(t, func(t endpointTest, h *twoHosts) {
				t.Dialer.FailureTimeout = timeout
				client, server := t.pair()
				t.sendAndReceive(client, server)
				h.a.Port(0).Link().Cut()
				start := time.Now()
				require.ErrorIs(t, call(t, client), conn.ErrPeerLost)
				require.LessOrEqual(t, time.Since(start), timeout)
			})
		})
	}
}

func TestEndpointErrKeepsItsCause(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		client, _ := t.pair()
		require.ErrorIs(t, client.Read(t.ctx, conn.Remote{Key: 1}, make([]byte, 1)), conn.ErrAccess)
		before := client.Err()
		client.Abort()
		require.ErrorIs(t, client.Err(), conn.ErrAccess)
		require.ErrorIs(t, client.Err(), net.ErrClosed)
		require.EqualError(t, client.Err(), before.Error())
	})
}

func TestEndpointCloseWakesWaiters(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, h *twoHosts) {
		client, server := t.pair()
		t.sendAndReceive(client, server)
		h.a.Port(0).Link().Cut()
		woken := make(chan error, 3)
		go func() {
			_, err := client.Receive(t.ctx)
			woken <- err
		}()
		go func() {
			_, err := client.Wait(t.ctx, make([]conn.Completion, 1))
			woken <- err
		}()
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
			t.requireReceives(server, []byte{byte(i)})
		}
	})
}
