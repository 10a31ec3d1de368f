//go:build lab && linux

package pathsel_test

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

// Each guest has its rxe device on rail1 and its siw device on rail3 in one subnet. rxe leaves by
// its own interface, and siw by the route, which is rail1's until the remedy has been applied.
//
// It waits for silent paths, so .ci/long runs it and the lab's usual run does not.
func TestLongDevicesInOneSubnet(t *testing.T) {
	const arpSettings = "net.ipv4.conf.{all,rail1,rail3}.arp_{ignore,announce}"
	if lab.Role() == "" && os.Getenv("PORT") == "" {
		for n := 1; n <= 2; n++ {
			guest := lab.Guest(t, n)
			settings := strings.Fields(strings.ReplaceAll(guest.Run(t, "sysctl "+arpSettings), " = ", "="))
			t.Cleanup(func() {
				_, _ = guest.Try(t, `for r in 1 3; do
					ip rule del from 198.19.0.%[1]d$r; ip route flush table all 198.19.0.0/24
					ip addr del 198.19.0.%[1]d$r/24 dev rail$r
				done; sysctl -qw %[2]s`, n, strings.Join(settings, " "))
			})
			guest.Run(t, `set -e; sysctl -qw %s=0
				for r in 1 3; do ip addr add 198.19.0.%d$r/24 dev rail$r; done`, arpSettings, n)
		}
	}
	withServer(t, []netip.Prefix{netip.MustParsePrefix("198.19.0.0/24")}, func(port uint16) {
		if !lab.InGuest(t, 2, lab.Env("PORT", port)) {
			return
		}
		address := fmt.Sprint("198.19.0.11:", port)
		config := pathsel.Config{Providers: []provider.Provider{roce.Adapters(), iwarp.Adapters()}, Timeout: lab.GuestTimeout}
		_, err := selectPair(t, config, address, false)
		require.Error(t, err)
		t.Log(err)
		here, there := commandsIn(err)
		assert.Contains(t, there, "ip rule add from 198.19.0.13")
		lab.Guest(t, 2).Run(t, "set -e; %s", here)
		lab.Guest(t, 1).Run(t, "set -e; %s", there)

		chosen, err := selectPair(t, config, address, true)
		require.NoError(t, err)
		assert.ElementsMatch(t, []string{"rxe1", "siw3"}, []string{chosen[0].Device, chosen[1].Device})
		for _, rail := range []lab.Rail{lab.RXE1, lab.SIW} {
			c, err := (&conn.Dialer{Paths: pathsel.Use(chosen...), FailureTimeout: slowEnough}).Dial("rdma", address)
			require.NoError(t, err)
			restore := lab.Guest(t, 1).Cut(t, rail)
			requireEcho(t, c, "without "+rail.Interface())
			restore()
			require.NoError(t, c.Close())
		}
	})
}
