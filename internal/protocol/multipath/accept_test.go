package multipath_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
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
