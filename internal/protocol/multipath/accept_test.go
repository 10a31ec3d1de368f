package multipath_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestListenerMayCloseOnceItHasAccepted(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		l := r.Listener(t)
		accepted := make(chan *conn.Conn, 1)
		go func() {
			defer l.Close()
			c, _ := l.Accept()
			accepted <- c.(*conn.Conn)
		}()
		client, server := r.Dial(t, l), <-accepted
		defer server.Close()
		time.Sleep(time.Second)
		r.rail(0).Cut()
		_, err := client.Write([]byte("by the standby"))
		require.NoError(t, err)
		requireRead(t, server, "by the standby")
	})
}

func TestAcceptWaitsBrieflyForTheFirstPath(t *testing.T) {
	for delay, want := range map[time.Duration]conn.PathState{
		50 * time.Millisecond: conn.PathActive,
		5 * time.Second:       conn.PathDown,
	} {
		simulate(t, standby, func(t *testing.T, r *rig) {
			// The dialer confirms the connection on the second path before the listener
			// has had the end of the first one's handshake.
			r.Filter(func(p simfabric.Packet) (v simfabric.Verdict) {
				if p.From == r.a.Port(0) && p.Type != simfabric.REQ {
					v.Delay = delay
				}
				return v
			})
			start := time.Now()
			_, server := r.Pair(t)
			require.Equal(t, want, states(server)[0])
			require.Less(t, time.Since(start), 300*time.Millisecond)
		})
	}
}

func TestLaterConnectionsDoNotKeepAnUnconfirmedOne(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		m := newManualDialer(t, r)
		unconfirmed, err := m.offer()
		require.NoError(t, err)
		for range 21 {
			time.Sleep(qos.DefaultFailureTimeout / 10)
			r.Dial(t, m.l)
		}
		_, err = unconfirmed.Received()
		require.ErrorIs(t, err, conn.ErrPeerLost)
	})
}
