package plain

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestWhatCountsAsDead(t *testing.T) {
	for name, test := range map[string]struct {
		state   tcpState
		probing bool
		dead    bool
	}{
		"silent despite retransmissions":        {tcpState{silence: 9 * time.Second, unanswered: 5}, true, true},
		"in a short outage":                     {tcpState{silence: 5 * time.Second, unanswered: 5}, true, false},
		"paused, and rarely probed by now":      {tcpState{silence: 2 * time.Minute, unanswered: 1}, true, false},
		"so distant that it was asked twice":    {tcpState{silence: 20 * time.Second, unanswered: 2}, true, false},
		"idle and unprobed until a fresh write": {tcpState{silence: time.Hour, unanswered: 3}, false, false},
	} {
		var c Conn
		c.settings.timeout = 10 * time.Second
		c.settings.probing.Store(test.probing)
		c.settings.probeAfter.Store(int64(4 * time.Second))
		c.watchdog.started = time.Now()
		assert.Equal(t, test.dead, c.isDead(test.state), name)
	}
}
