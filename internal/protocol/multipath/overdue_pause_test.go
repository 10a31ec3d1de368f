package multipath

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A stalledStream has a transport that delivers nothing.
type stalledStream struct{ fakeStream }

func (*stalledStream) Delivery() verbs.Delivery { return verbs.Delivery{Pending: true} }

// Virtual time cannot hold up a timer, so this test makes the steps of a cross-check itself.
func TestOwnPauseIsNotASilentPath(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newConn(terms{paths: 2}, secret{}, Config{Timeout: time.Hour})
		defer c.Abort()
		c.mu.Lock()
		defer c.mu.Unlock()
		for i := range c.slots {
			c.attachMayUnlock(&c.slots[i], &stalledStream{}, 0, nil)
			c.slots[i].subflow.meter.rtt = 100 * time.Microsecond
		}
		c.start()
		active, standby := c.slots[0].subflow, c.slots[1].subflow
		active.neededEnd = active.ackWanted

		now := c.advanceCrossCheck(active, time.Now())
		c.advanceCrossCheck(active, now)
		now = now.Add(standby.meter.rtt)
		c.recordAnswer(standby, now)
		const pause = 5 * time.Millisecond
		now = c.advanceCrossCheck(active, now.Add(pause))
		require.False(t, active.suspect(), "an ack may have come during the pause")
		c.advanceCrossCheck(active, now)
		require.True(t, active.suspect())
	})
}
