package cm

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

func TestKeepRetryingExtendsADREQ(t *testing.T) {
	for _, answered := range []bool{true, false} {
		w, keepRetrying := newTestNet(t), true
		client, server := w.connect()
		w.fault = loseAll
		w.sent = nil
		client.KeepRetrying = func() bool { return keepRetrying }
		client.Close(w.now)
		w.run(timers.GiveUp() + 100*extendedDREQInterval)
		assert.InDelta(t, timers.Retries+100, len(w.sent), 5)
		if answered {
			w.fault = nil
		} else {
			keepRetrying = false
		}
		w.run(extendedDREQInterval + 2*latency)
		assert.Zero(t, w.client.Closing())
		assert.Equal(t, answered, server.Err() != nil)
	}
}

func TestStaleConnections(t *testing.T) {
	t.Run("REQ", func(t *testing.T) {
		w := newTestNet(t)
		client, server := w.connect()
		w.client = New(w.client.cfg)
		again := w.dial(func(d *Dial) { d.Params.QPN = client.qpn })
		w.run(3 * latency)
		require.True(t, verbs.Retryable(again.Err()), again.Err())
		server.expect(t, nil, verbs.ErrPeerLost)
		assert.Zero(t, w.server.Closing(), "an unknown DREQ is answered")
		w.connect(func(d *Dial) { d.Params.QPN = client.qpn })
	})
	t.Run("REP", func(t *testing.T) {
		w := newTestNet(t)
		client, server := w.connect()
		w.server = New(w.server.cfg)
		l, err := w.server.Listen(serverAddr, 0, func() {})
		require.NoError(t, err)
		again := w.dial()
		w.run(latency)
		w.qpn = server.qpn - 1
		accepted := w.accept(l.Next())
		w.drain()
		require.True(t, verbs.Retryable(again.Err()), again.Err())
		client.expect(t, nil, verbs.ErrPeerLost)
		accepted.expect(t, verbs.ErrDisconnected)
	})
	t.Run("reused ID", func(t *testing.T) {
		w := newTestNet(t)
		w.server.Receive(w.now, inward, mad.Encode(1, request(1)))
		w.listener.Next().Close(w.now)
		w.server.Receive(w.now, inward, mad.Encode(2, request(1)))
		assert.Equal(t, 1, w.listener.Len())
	})
}
