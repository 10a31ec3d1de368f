package conn_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
)

func TestBoundHookMayAskForBindings(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		var l *conn.Listener
		var seen []conn.Attempt
		h.Listen.Trace = &conn.Trace{Bound: func(a conn.Attempt) {
			if a.Err != nil {
				seen = l.Bindings()
			}
		}}
		l = h.Listener(t)
		require.NoError(t, l.Close())
		require.Len(t, seen, 1)
		require.Error(t, seen[0].Err)
	})
}
