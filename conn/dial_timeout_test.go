package conn_test

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
)

func TestTheEarliestOfTimeoutDeadlineAndContextEndsADial(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		address := h.Listener(t).Addr().String()
		h.b.Port(0).Link().Cut()
		dials := map[string]func(context.Context) error{
			"stream": func(ctx context.Context) error {
				c, err := h.Dialer.DialContext(ctx, "rdma", address)
				require.True(t, c == nil, "the result is not a nil *Conn") //nolint:testifylint // Nil accepts one
				return err
			},
			"endpoint": func(ctx context.Context) error {
				_, err := h.Dialer.DialEndpoint(ctx, "rdma", address, conn.EndpointConfig{})
				return err
			},
			"packet": func(ctx context.Context) error {
				_, err := h.Dialer.DialPacket(ctx, "rdma", address)
				return err
			},
		}
		for kind, dial := range dials {
			for _, tc := range []struct{ timeout, deadline, context, want time.Duration }{
				{timeout: time.Second, context: time.Hour, want: time.Second},
				{deadline: time.Second, context: time.Hour, want: time.Second},
				{timeout: time.Second, deadline: time.Minute, context: time.Hour, want: time.Second},
				{timeout: time.Minute, deadline: time.Second, context: time.Hour, want: time.Second},
				{timeout: time.Minute, deadline: time.Minute, context: time.Second, want: time.Second},
				{timeout: -1, context: time.Hour},
				{deadline: -1, context: time.Hour},
			} {
				start := time.Now()
				h.Dialer.Timeout, h.Dialer.Deadline = tc.timeout, time.Time{}
				if tc.deadline != 0 {
					h.Dialer.Deadline = start.Add(tc.deadline)
				}
				ctx, cancel := context.WithTimeout(t.Context(), tc.context)
				err := dial(ctx)
				cancel()
				require.ErrorIs(t, err, context.DeadlineExceeded, "%s %+v", kind, tc)
				require.True(t, err.(net.Error).Timeout()) //nolint:errorlint // as callers assert it
				require.Equal(t, tc.want, time.Since(start), "%s %+v", kind, tc)
			}
		}
	})
}

func TestTimeoutCoversTheLookUpAndNotTheConnection(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.Dialer.Timeout = time.Second
		client, server := h.Pair(t)
		time.Sleep(time.Minute)
		_, err := client.Write([]byte("x"))
		require.NoError(t, err)
		_, err = server.Read(make([]byte, 1))
		require.NoError(t, err)
	})

	over := make(chan struct{})
	defer close(over)
	stuck := func(context.Context, string, string) (net.Conn, error) {
		<-over
		return nil, net.ErrClosed
	}
	d := conn.Dialer{Timeout: 10 * time.Millisecond, Resolver: &net.Resolver{PreferGo: true, Dial: stuck}}
	_, err := d.Dial("rdma", "storage.test.:9")
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.True(t, err.(net.Error).Timeout()) //nolint:errorlint // as callers assert it
}
