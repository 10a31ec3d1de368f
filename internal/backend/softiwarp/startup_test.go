package softiwarp

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
)

func TestResponderHoldsItsOutput(t *testing.T) {
	for firstFrame, want := range map[time.Duration]time.Duration{30 * ms: 30 * ms, time.Second: maxOutputHold} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			q, s := openModel(t, verbs.Options{}, negotiated{}, (*qp).holdOutput)
			require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpSend}}))
			time.Sleep(firstFrame)
			s.feed(write(1, 0, nil))
			_, err := q.Poll(nil)
			require.NoError(t, err)
			require.Equal(t, want, s.writeTimes(start)[0])
		})
	}
}

func TestStartupProbes(t *testing.T) {
	for _, c := range []struct {
		rtr   mpa.RTR
		heard time.Duration
		want  []time.Duration
	}{
		{mpa.SendRTR, time.Hour, []time.Duration{0}},
		{mpa.WriteRTR, 20 * ms, []time.Duration{0, 10 * ms, 50 * ms}},
		{mpa.WriteRTR, time.Hour, []time.Duration{0, 10 * ms, 50 * ms, 210 * ms, 850 * ms, 3410 * ms, 13650 * ms}},
	} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			q, s := openModel(t, verbs.Options{}, negotiated{}, func(q *qp) { q.sendReadyToReceive(mpa.Handshake{PeerToPeer: true, RTR: c.rtr}) })
			time.Sleep(c.heard)
			s.feed(write(1, 0, nil))
			_, err := q.Poll(nil)
			require.NoError(t, err)
			time.Sleep(time.Hour)
			require.Equal(t, c.want, s.writeTimes(start))
		})
	}
}
