package main

import (
	"encoding/json"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/shm"
)

func needSharedMemory(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("shared memory needs Linux")
	}
}

// contenders returns the names in results, with spaces between them.
func contenders(results []bench.Result) string {
	var names []string
	for _, r := range results {
		names = append(names, r.Name)
	}
	return strings.Join(names, " ")
}

func TestBenchOnThisHost(t *testing.T) {
	needSharedMemory(t)
	t.Parallel()
	const iwarp, shared = "iwarp/software", "shm/software"
	for _, c := range []struct {
		// server has the flags of a listener, if bench is not to start its own.
		flags, server      string
		provider, sameHost string
		note               string
	}{
		{provider: iwarp, sameHost: "unix " + shared},
		{flags: "--no-crc --busy-poll 20us", provider: iwarp, sameHost: "unix " + shared},
		{flags: "-n shm", provider: shared, sameHost: "unix"},
		{flags: "-n iwarp", provider: iwarp},
		{flags: "-m write", provider: iwarp},
		{flags: "-m write -n shm", provider: shared},
		{server: "-n rdma", provider: iwarp, sameHost: shared},
		{server: "-n rdma", flags: "-m read -n shm", provider: shared},
		{server: "-n iwarp", provider: iwarp, note: "measuring without shared memory: the listener did not offer"},
		{server: "-n shm", provider: shared, note: "measuring no provider but shared memory: "},
	} {
		t.Run(c.flags+"/"+c.server, func(t *testing.T) {
			t.Parallel()
			args := strings.Fields("bench --json --backend software --rounds 1 -t 1ms -s 64 " + c.flags)
			if c.server != "" {
				listen := strings.Fields("bench --listen 127.0.0.1:0 " + c.server)
				args = append(args, start(t, nil, listen...).address())
			}
			in := start(t, nil, args...).exits(exitOK)
			var report benchReport
			require.NoError(t, json.Unmarshal([]byte(in.stdout.String()), &report))
			require.Equal(t, c.provider, report.Provider)
			require.Equal(t, time.Millisecond, report.TestTime)
			require.Len(t, report.Comparisons, 2)
			for _, comparison := range report.Comparisons {
				require.Equal(t, "tcp "+c.provider, contenders(comparison.Results))
				require.Equal(t, c.sameHost, contenders(comparison.SameHost))
				tcp := comparison.Results[0]
				for _, r := range append(comparison.Results, comparison.SameHost...) {
					require.InEpsilon(t, r.OperationsPerSecond/tcp.OperationsPerSecond, r.Speed, 1e-9, r.Name)
					require.Positive(t, r.CPU, r.Name)
				}
			}
			require.Equal(t, c.note == "", in.stderr.String() == "", "stderr: %s", &in.stderr)
			require.Contains(t, in.stderr.String(), c.note)
			require.Equal(t, c.server == "-n iwarp", report.NoSharedMemory != "")
		})
	}
}

func TestBenchTablesShowEveryContender(t *testing.T) {
	needSharedMemory(t)
	t.Parallel()
	want := `^iwarp/software from .*\n`
	for _, title := range []string{"round trip, 64 B", "throughput, 64 KiB", "throughput, 1 MiB"} {
		want += fmt.Sprintf(`\n%s .* cpu/op +cpu ÷ tcp\n`, title)
		for _, name := range []string{"tcp", "iwarp/software", "unix", "shm/software"} {
			want += fmt.Sprintf(`  %s .* [\d.]+ µs +[\d.]+\n`, name)
		}
	}
	in := start(t, nil, "bench", "--rounds", "1", "-t", "1ms").exits(exitOK)
	require.Regexp(t, want+"$", in.stdout.String())
}

func TestBenchDefaultRunDoesNotGrow(t *testing.T) {
	for _, n := range []int{2, 3, 4} {
		var total time.Duration
		test := func(d time.Duration) (bench.Sample, error) {
			total += d
			return bench.Sample{Operations: 1, Elapsed: d}, nil
		}
		m := bench.Measurement{Contenders: slices.Repeat([]bench.Contender{{Test: test}}, n)}
		b := benchCommand{json: true, schedule: bench.Schedule{Rounds: 1, Each: 300 * time.Millisecond}}
		require.NoError(t, b.compare(t.Context(), newBench(), []bench.Measurement{m}))
		require.Equal(t, 2*2*300*time.Millisecond, total, "a round and the warm-up, for %d", n)
	}
}

func TestBenchDoesNotMentionSharedMemoryForAnotherHost(t *testing.T) {
	var b benchCommand
	var stderr strings.Builder
	cmd := new(cobra.Command)
	cmd.SetErr(&stderr)
	b.explainNoSharedMemory(cmd, conn.Info{Others: []conn.Attempt{{Provider: shm.New(shm.Config{}), Err: verbs.ErrNotLocal}}})
	require.Empty(t, stderr.String())
	require.Empty(t, b.report.NoSharedMemory)
}
