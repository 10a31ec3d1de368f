package cm

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestEachExchangeTimesOutOnTime(t *testing.T) {
	for name, start := range map[string]func(w *testNet) *side{
		"REQ": func(w *testNet) *side { w.fault = loseAll; return w.dial() },
		"REP": func(w *testNet) *side {
			w.dial()
			w.run(latency)
			w.fault, w.sent = loseAll, nil
			return w.accept(w.listener.Next())
		},
	} {
		w := newTestNet(t)
		s := start(w)
		w.run(timers.GiveUp() - 1)
		s.expect(t)
		assert.EqualValues(t, timers.Retries, s.m.Stats().Retransmitted, name)
		w.run(1)
		s.expect(t, verbs.ErrUnreachable)
		assert.EqualValues(t, mad.RejectTimeout, w.last().(*mad.REJ).Reason, name)
		w.drain()
	}

	w := newTestNet(t)
	client, _ := w.connect()
	w.fault = loseAll
	client.Close(w.now)
	w.run(timers.GiveUp() - 1)
	assert.Equal(t, 1, w.client.Closing())
	w.run(1)
	assert.Zero(t, w.client.Closing())

	client = w.dial(func(d *Dial) { d.Timers.Retries = -1 })
	w.run(timers.ResponseTimeout)
	client.expect(t, verbs.ErrUnreachable)
}

func TestMRAsCannotHoldARequesterForEver(t *testing.T) {
	w := newTestNet(t)
	client := w.dial()
	w.client.Receive(w.now, outward, mad.Encode(0, &mad.MRA{IDs: swapIDs(client.ids), ServiceTimeout: 31}))
	w.run(qos.Timeout(mraTimeoutExponent) - 1)
	client.expect(t)
	w.run(timers.ResponseTimeout)
	client.expect(t, verbs.ErrUnreachable)
	assert.Zero(t, w.listener.Len(), "the request was withdrawn")
}

func TestUndeliverable(t *testing.T) {
	w := newTestNet(t)
	client, lookup := w.dial(), w.resolve(nil)
	req := client.pending.message
	w.client.Undeliverable(w.now, outward, req[:mad.HeaderSize+3], verbs.ErrNoListener)
	w.client.Undeliverable(w.now, outward, mad.Encode(client.tid+1, w.sent[0]), verbs.ErrNoListener)
	client.expect(t)
	w.client.Undeliverable(w.now, outward, req[:mad.HeaderSize+4], verbs.ErrNoListener)
	client.expect(t, verbs.ErrNoListener)
	w.client.Undeliverable(w.now, outward, lookup.pending.message, verbs.ErrNoListener)
	lookup.expect(t, verbs.ErrNoListener)
	assert.Zero(t, w.client.Deadline())
}
