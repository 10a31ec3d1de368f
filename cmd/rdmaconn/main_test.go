package main

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func TestEveryCommandHasHelpAndExamples(t *testing.T) {
	for _, cmd := range newRoot().Commands() {
		help := start(t, nil, cmd.Name(), "--help").exits(exitOK).stdout.String()
		require.Contains(t, help, "Examples:\n  rdmaconn "+cmd.Name())
		require.NotEmpty(t, cmd.Long, cmd.Name())
	}
}

func TestWrongCommandLines(t *testing.T) {
	for line, want := range map[string]string{
		"kat":                                   "Did you mean this?\n\tcat",
		"cat":                                   "give either an address to dial or --listen",
		"cat --listen :1 host:1":                "give either an address to dial or --listen",
		"cat --network tcp host:1":              "want one of rdma, ib, roce, iwarp",
		"cat --class urgent host:1":             "urgent",
		"ping":                                  "accepts 1 arg",
		"ping --count 0 host:1":                 "--count is from 1",
		"bench --rounds 0":                      "--rounds is from 1",
		"bench --size -1":                       "--size is from 1",
		"bench --size 4GB":                      "bytes, KiB or MiB",
		"bench --size 4096MiB":                  "below 2 GiB",
		"cat 127.0.0.1":                         "missing port",
		"cat --listen 127.0.0.1:99999":          "invalid port",
		"cat --failure-timeout 1ns 127.0.0.1:1": "FailureTimeout 1ns is outside",
		"bench --listen :1 host:1":              "not both",
		"ping --failure-timeout 5 a:1":          "missing unit",
		"cat --\x1b]0;owned\x07 host:1":         `\x1b]0;owned\a`,
	} {
		in := start(t, nil, strings.Fields(line)...).exits(exitUsage)
		require.Contains(t, in.stderr.String(), want, line)
		require.Contains(t, in.stderr.String(), "--help' for usage", line)
		require.Empty(t, in.stdout.String(), line)
	}
}

func TestCompletion(t *testing.T) {
	require.Contains(t, start(t, nil, "completion", "bash").exits(exitOK).stdout.String(), "__complete")
	require.Contains(t, start(t, nil, "__complete", "cat", "--network", "").exits(exitOK).stdout.String(), "rdma\nib\nroce\niwarp\nshm\n")
}

func TestVersion(t *testing.T) {
	require.Regexp(t, `^rdmaconn version \S+\n$`, start(t, nil, "--version").exits(exitOK).stdout.String())
}

func TestFailuresAreReportedAsJSON(t *testing.T) {
	nobody := fmt.Sprint(conntest.Loopback(), ":1")
	for _, command := range []string{"ping", "bench", "bench --timeline 1s"} {
		var report failure
		out := start(t, nil, append(strings.Fields(command), "-n", "iwarp", "--json", nobody)...).exits(exitFailure).stdout.String()
		require.NoError(t, json.Unmarshal([]byte(out), &report), command)
		require.Contains(t, report.Error, nobody, command)
	}
}
