package lab

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Outage is a [Machine.Cut] that the kernel ends after d, however loaded the host
// is. It returns afterwards, with the number of frames that were dropped.
func (m Machine) Outage(tb testing.TB, r Rail, d time.Duration) (dropped int) {
	tb.Helper()
	table := fmt.Sprint("bridge lab", rand.Uint32())
	rules := fmt.Sprintf(`table %s { counter lost {}; set cut { type ifname; flags timeout; };
		chain i { type filter hook prerouting priority 0; iifname @cut counter name lost drop; };
		chain o { type filter hook postrouting priority 0; oifname @cut counter name lost drop; }; }`, table)
	defer Host.change(tb, "nft "+Quote(rules), "nft delete table "+table)()
	Host.Run(tb, `nft 'add element %s cut { "%s" timeout %dms }'`, table, m.plug(tb, r), d.Milliseconds())
	time.Sleep(d)
	count := regexp.MustCompile(`packets (\d+)`).FindStringSubmatch(Host.Run(tb, "nft list counter %s lost", table))
	require.NotNil(tb, count)
	dropped, err := strconv.Atoi(count[1])
	require.NoError(tb, err)
	return dropped
}
