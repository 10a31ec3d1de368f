package cm

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestResolve(t *testing.T) {
	w := newTestNet(t)
	var asked Query
	s, err := w.server.Serve(serverAddr, func(q Query) (Answer, bool) {
		asked = q
		return Answer{QPN: 5, QKey: DatagramQKey, Data: []byte("why")}, q.Data[0] == 'y'
	})
	require.NoError(t, err)
	_, err = w.server.Serve(serverAddr, nil)
	require.ErrorIs(t, err, syscall.EADDRINUSE)

	no, cancelled, yes := w.resolve([]byte("n")), w.resolve(nil), w.resolve([]byte("y"))
	cancelled.Cancel()
	w.drain()
	assert.Equal(t, Query{Local: serverAddr, Remote: netip.AddrPortFrom(clientAddr, 9), Route: inward, Data: padded("y", MaxResolveData)}, asked)
	assert.Equal(t, Answer{QPN: 5, QKey: DatagramQKey, Data: padded("why", MaxAnswerData)}, yes.Answer)
	assert.Equal(t, []error{&verbs.RejectError{Reason: 28, Data: padded("why", MaxAnswerData)}}, no.events)
	cancelled.expect(t)

	s.Close()
	gone := w.resolve(nil)
	w.drain()
	gone.expect(t, verbs.ErrNoListener)

	w.fault = loseAll
	silent := w.resolve(nil)
	w.run(timers.GiveUp())
	silent.expect(t, verbs.ErrUnreachable)
	_, err = w.client.Resolve(w.now, Query{Local: serverAddr, Remote: serverAddr, Data: make([]byte, 181)}, timers, nil)
	require.ErrorIs(t, err, syscall.EMSGSIZE)
}
