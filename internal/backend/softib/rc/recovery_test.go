package rc_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestLostACKRepeatsNoMessage(t *testing.T) {
	l := newLink(t, defaults())
	l.loseOnce(l.b, 1000)
	l.b.receive(1)
	l.b.receive(1)
	l.a.post(send([]byte{1}))
	l.finish()
	require.Len(t, l.b.done, 1)
	require.EqualValues(t, 1, l.b.stats.Duplicates)
}

func TestReceiverNotReady(t *testing.T) {
	notReady := ib.RNRNAK | ib.Syndrome(defaults().RNRCode)
	t.Run("ForEver", func(t *testing.T) {
		l, data := newLink(t, defaults()), randomBytes(3*mtu)
		l.a.post(send(data))
		wait := 2 * defaults().ProgressTimeout
		l.run(wait)
		require.False(t, l.a.Delivery(l.now).Starved)
		require.InEpsilon(t, int(wait/(qos.RNRDelay(defaults().RNRCode)+2*oneWay)), l.b.count(notReady), 0.01)
		require.Less(t, len(l.a.sent), l.b.count(notReady)+len(data)/mtu+1, "one packet asks each time")
		got := l.b.receive(len(data))
		l.finish()
		requireSame(t, data, got)
	})
	t.Run("Twice", func(t *testing.T) {
		o := defaults()
		o.RNRRetries = 2
		l := newLink(t, o)
		l.a.post(send(nil))
		l.run(time.Second)
		require.Equal(t, 3, l.b.count(notReady))
		require.ErrorContains(t, l.a.Err(), "no receive posted")
	})
}
