package upgrades

import (
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
)

// upgradeCounts adds up the counters of all providers.
type upgradeCounts struct{ connections, upgraded, notUpgraded, failures int64 }

func (c *upgradeCounts) add(sign int64) {
	for _, s := range conn.ReadProviderStats() {
		c.connections += sign * (s.Dialed + s.Accepted)
		c.upgraded += sign * s.Upgraded
		c.notUpgraded += sign * s.NotUpgraded
		c.failures += sign * (s.FailedAttempts + s.FailedAccepts + s.Lost)
	}
}

func TestUpgradesAreCountedListedAndLogged(t *testing.T) {
	for name, c := range map[string]struct {
		offer bool
		want  upgradeCounts
		log   string
	}{
		"taken":     {true, upgradeCounts{connections: 2, upgraded: 2}, `level=INFO .* upgraded=true`},
		"not taken": {false, upgradeCounts{connections: 2, notUpgraded: 2}, `level=WARN .* unapplied="\[Upgrade: `},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, 1, near, func(t *testing.T, r *rig) {
				var log strings.Builder
				r.Dialer.Trace = &conn.Trace{Connected: conn.SlogTrace(slog.New(slog.NewTextHandler(&log, nil))).Connected}
				r.Listen.Advertise.Off = !c.offer
				var got upgradeCounts
				got.add(-1)
				client, _ := r.pair(t, r.Listener(t))
				time.Sleep(time.Minute)
				got.add(1)
				require.Equal(t, c.want, got)
				require.Regexp(t, c.log, log.String())

				// The first connection of an upgrade has no entry of its own.
				var listed []conn.Info
				for s := range conn.Sockets() {
					if s.Dialed && s.Remote.String() == client.RemoteAddr().String() {
						listed = append(listed, s.Info)
					}
				}
				require.Equal(t, []conn.Info{client.Info()}, listed)
			})
		})
	}
}
