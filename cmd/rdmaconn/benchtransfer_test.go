package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// quickTransfers has small pages, of which a batch is only 256 KiB.
const quickTransfers = "bench --backend software -m transfer --rounds 1 -t 1ms -s 64 "

func TestBenchTransfers(t *testing.T) {
	networks := softwareNetworks()
	if runtime.GOOS == "linux" {
		networks = append(networks, "shm")
	}
	for _, network := range networks {
		t.Run(network, func(t *testing.T) {
			in := start(t, nil, strings.Fields(quickTransfers+"--json -n "+network)...).exits(exitOK)
			var report benchReport
			require.NoError(t, json.Unmarshal([]byte(in.stdout.String()), &report))
			var measured []string
			for _, c := range report.Comparisons {
				measured = append(measured, fmt.Sprint(c.Name, " ", c.Size))
				require.Equal(t, "tcp transfer", contenders(c.Results))
				require.InEpsilon(t, c.Results[1].OperationsPerSecond*64, c.Results[1].BytesPerSecond, 1e-9)
			}
			require.Equal(t, []string{"write pages 64", "read pages 64"}, measured)
			require.Len(t, report.Rails, 1)
			rail := report.Rails[0]
			require.Regexp(t, "^"+network+"/software ", rail.Path)
			require.Equal(t, 1.0, rail.Share)
			const checkWarmUpAndRound = 3 * 256 << 10
			require.GreaterOrEqual(t, min(rail.BytesWritten, rail.BytesRead), int64(checkWarmUpAndRound))
		})
	}
}

func TestBenchTransfersWithAServer(t *testing.T) {
	t.Parallel()
	server := start(t, nil, "bench", "--listen", "127.0.0.1:0")
	in := start(t, nil, "bench", "--backend", "software", "-m", "transfer", "--rounds", "1", "-t", "1ms", server.address())
	want := `^iwarp/software from .*\n`
	for _, title := range []string{"write pages, 16 KiB", "read pages, 16 KiB", "write pages, 1 MiB", "read pages, 1 MiB"} {
		want += `\n` + title + ` .*\n  tcp .*\n  transfer .*\n`
	}
	want += `\nrails +share .*\n  iwarp/software .* 100% .* up\n$`
	require.Regexp(t, want, in.exits(exitOK).stdout.String())
}

func TestBenchTransfersAreRefused(t *testing.T) {
	t.Parallel()
	in := start(t, nil, strings.Fields(quickTransfers+"--busy-poll 1ms")...).exits(exitUsage)
	require.Contains(t, in.stderr.String(), "--busy-poll does not apply to --mode transfer")

	server := start(t, nil, "bench", "--listen", "127.0.0.1:0", "--advertise", "none")
	in = start(t, nil, strings.Fields(quickTransfers+server.address())...).exits(exitFailure)
	require.Contains(t, in.stderr.String(), "--advertise none")
}

func TestRailShares(t *testing.T) {
	to := func(address string) provider.Path { return provider.Path{Remote: netip.MustParseAddrPort(address)} }
	var out strings.Builder
	require.NoError(t, writeRailShares(&out, shareRails([]transfer.Rail{
		{Path: to("10.0.1.2:1"), State: transfer.RailUp, BytesWritten: 2e9, BytesRead: 1e9, BytesResent: 5e6},
		{Path: to("10.0.2.2:1"), State: transfer.RailDown, BytesRead: 1e9, Err: errors.New("no answer")},
	})))
	require.Equal(t, `
rails             share   GB written   GB read   GB resent   state
  -> 10.0.1.2:1   75%     2.000        1.000     0.005       up
  -> 10.0.2.2:1   25%     0.000        1.000     0.000       down: no answer
`, out.String())
}
