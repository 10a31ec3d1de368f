package conn_test

import (
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/conn"
)

func allowAll(string, string, syscall.RawConn) error { return nil }

// redisKeepAlive is what go-redis asks for.
var redisKeepAlive = net.KeepAliveConfig{Enable: true, Idle: 30 * time.Second, Interval: 5 * time.Second, Count: 3}

func TestKeepAliveOnlyHastensProbesOverRDMA(t *testing.T) {
	const derived = 2500 * time.Millisecond
	for name, tc := range map[string]struct {
		d         conn.Dialer
		want      time.Duration
		unapplied string
	}{
		"HTTP":           {d: conn.Dialer{KeepAlive: 30 * time.Second}, want: derived},
		"Redis":          {d: conn.Dialer{KeepAliveConfig: redisKeepAlive, KeepAlive: time.Second}, want: derived},
		"GRPC":           {d: conn.Dialer{KeepAlive: -1, Control: allowAll}, want: derived},
		"Longest":        {d: conn.Dialer{KeepAlive: 1<<63 - 1}, want: derived},
		"Short":          {d: conn.Dialer{KeepAlive: 2 * time.Second}, want: 2 * time.Second},
		"LacksItsUnit":   {d: conn.Dialer{KeepAlive: 30}, want: time.Second, unapplied: "probed after 1s"},
		"LongTimeout":    {d: conn.Dialer{KeepAlive: time.Minute, FailureTimeout: 3 * time.Minute}, want: time.Minute},
		"Off":            {d: conn.Dialer{KeepAlive: -1}, want: derived, unapplied: "negative Timers.Keepalive"},
		"ConfigDisabled": {d: conn.Dialer{KeepAliveConfig: net.KeepAliveConfig{Idle: time.Second}}, want: derived},
		"GivesUpSooner": {
			d: conn.Dialer{KeepAliveConfig: net.KeepAliveConfig{
				Enable: true, Idle: time.Second, Interval: time.Second, Count: 2,
			}},
			want: time.Second, unapplied: "set FailureTimeout",
		},
	} {
		t.Run(name, func(t *testing.T) {
			withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
				tc.d.Providers = h.Dialer.Providers
				h.Dialer = tc.d
				h.Listen.KeepAlive, h.Listen.KeepAliveConfig = tc.d.KeepAlive, tc.d.KeepAliveConfig
				h.Listen.FailureTimeout, h.Listen.Control = tc.d.FailureTimeout, tc.d.Control
				client, server := h.Pair(t)
				for _, info := range []conn.Info{client.Info(), server.Info()} {
					assert.Equal(t, tc.want, info.Timers.Keepalive)
					assert.LessOrEqual(t, info.DetectionTime, info.FailureTimeout)
					notes := strings.Join(info.Unapplied, " ")
					assert.Contains(t, notes, tc.unapplied)
					assert.Equal(t, tc.unapplied == "", notes == "", notes)
				}
			})
		})
	}
}
