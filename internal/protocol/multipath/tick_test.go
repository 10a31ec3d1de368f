package multipath_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestStandbyIsCheckedWhileIdle(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.echoPair(t)
		r.rail(1).Cut()
		time.Sleep(700 * time.Millisecond)
		requireStates(t, client, conn.PathActive, conn.PathSuspect)
		requireStates(t, server, conn.PathActive, conn.PathSuspect)
		require.Less(t, exchange(t, client), 5*time.Millisecond)
	})
}

func TestConnectionFailsOnlyAfterTheTimeout(t *testing.T) {
	const timeout = qos.DefaultFailureTimeout
	for name, cut := range map[string]func(*rig, int){
		"both ways":   func(r *rig, i int) { r.rail(i).Cut() },
		"only return": func(r *rig, i int) { r.rail(i).To(r.a.Port(i)).Cut() },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, standby, func(t *testing.T, r *rig) {
				client, server := r.echoPair(t)
				exchange(t, client)
				cut(r, 0)
				cut(r, 1)
				time.AfterFunc(timeout*8/10, r.rail(1).Mend)
				require.Greater(t, exchange(t, client), timeout*8/10)

				cut(r, 1)
				start := time.Now()
				_, err := client.Write([]byte("anyone?"))
				require.NoError(t, err)
				_, err = client.Read(make([]byte, 1))
				require.ErrorIs(t, err, conn.ErrPeerLost)
				require.ErrorContains(t, err, "no path has worked for 10s; path 0: ")
				require.Equal(t, timeout, time.Since(start))
				require.ErrorContains(t, client.Close(), "may not have arrived")

				time.Sleep(10 * time.Millisecond)
				_, err = server.Write([]byte{0})
				require.ErrorIs(t, err, conn.ErrPeerLost)
				time.Sleep(time.Minute)
				require.Zero(t, r.queuePairs())
			})
		})
	}
}
