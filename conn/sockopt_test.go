package conn_test

import (
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestSocketOptionsThatAStreamDoesNotMeetAreListed(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.Listen.Timers.Keepalive = -1
		client, unprobed := h.Pair(t)
		unapplied := func() (names []string) {
			for _, note := range client.Info().Unapplied {
				names = append(names, strings.Fields(note)[0])
			}
			return names
		}
		require.NoError(t, client.SetNoDelay(false))
		require.NoError(t, client.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true}))
		require.Empty(t, unapplied(), "the defaults are stricter than package net's")

		require.NoError(t, client.SetKeepAlivePeriod(time.Second))
		require.Equal(t, []string{"KeepAlive"}, unapplied())
		require.Contains(t, client.Info().Unapplied[0], "set Timers.Keepalive")
		require.NoError(t, client.SetKeepAliveConfig(net.KeepAliveConfig{
			Enable: true, Idle: 8 * time.Second, Interval: time.Second, Count: 1,
		}))
		require.Equal(t, []string{"KeepAlive"}, unapplied())
		require.Contains(t, client.Info().Unapplied[0], "FailureTimeout")
		require.NoError(t, client.SetKeepAlive(false))
		require.NoError(t, client.SetReadBuffer(1<<20))
		require.NoError(t, client.SetWriteBuffer(1<<20))
		require.Equal(t, []string{"KeepAlive", "SetReadBuffer", "SetWriteBuffer"}, unapplied())

		require.NoError(t, unprobed.SetKeepAlive(false))
		require.Empty(t, unprobed.Info().Unapplied)
		require.NoError(t, unprobed.SetKeepAlive(true))
		require.Len(t, unprobed.Info().Unapplied, 1)
	})
}
