package multipath_test

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func TestEndsSurviveACut(t *testing.T) {
	data := conntest.Bytes(2, 200_000)
	for name, end := range map[string]func(*conn.Conn) error{"Close": (*conn.Conn).Close, "CloseWrite": (*conn.Conn).CloseWrite} {
		t.Run(name, func(t *testing.T) {
			simulate(t, standby, func(t *testing.T, r *rig) {
				client, server := r.Pair(t)
				_, err := client.Write(data[:len(data)-100])
				require.NoError(t, err)
				r.rail(0).Cut()
				_, err = client.Write(data[len(data)-100:])
				require.NoError(t, err)
				require.NoError(t, end(client))
				if name == "Close" {
					r.rail(1).Cut() // Close has returned, so everything has arrived
				}
				conntest.RequireStream(t, server, data)
			})
		})
	}
}

func TestAbortIsNotAnEnd(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.Pair(t)
		_, err := client.Write([]byte("arrives"))
		require.NoError(t, err)
		time.Sleep(time.Second)
		r.rail(0).Cut()
		_, err = client.Write([]byte("is lost"))
		require.NoError(t, err)
		require.NoError(t, client.CloseWrite())
		client.Abort()

		start := time.Now()
		got, err := io.ReadAll(server)
		require.ErrorIs(t, err, conn.ErrPeerLost)
		require.Equal(t, "arrives", string(got))
		require.Less(t, time.Since(start), 10*time.Millisecond)
	})
}
