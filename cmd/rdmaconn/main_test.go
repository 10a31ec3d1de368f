package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// asCommand makes the test binary the command, which bench starts as its server.
const asCommand = "RDMACONN_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	os.Setenv(asCommand, "1")
	os.Exit(m.Run())
}

// A transcript is output that can be read while it is written.
type transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (t *transcript) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}

// An invocation is one run of the command, in this process.
type invocation struct {
	t              *testing.T
	stdout, stderr transcript
	interrupt      context.CancelFunc
	done           chan struct{}
	code           int
}

// start runs the command until it ends, or the test does. A nil stdin is empty.
func start(t *testing.T, stdin io.Reader, args ...string) *invocation {
	return startRoot(t, newRoot(), stdin, args...)
}

func startRoot(t *testing.T, root *cobra.Command, stdin io.Reader, args ...string) *invocation {
	if stdin == nil {
		stdin = strings.NewReader("")
	}
	ctx, cancel := context.WithCancel(t.Context())
	in := &invocation{t: t, interrupt: cancel, done: make(chan struct{})}
	root.SetArgs(append([]string{}, args...))
	root.SetIn(stdin)
	root.SetOut(&in.stdout)
	root.SetErr(&in.stderr)
	go func() {
		defer close(in.done)
		in.code = run(ctx, root)
	}()
	t.Cleanup(func() { <-in.done })
	return in
}

// exits waits for the command to end with code.
func (in *invocation) exits(code int) *invocation {
	in.t.Helper()
	<-in.done
	require.Equal(in.t, code, in.code, "stderr: %s", &in.stderr)
	return in
}

// says waits for pattern on standard error, and returns its last group.
func (in *invocation) says(pattern string) string {
	in.t.Helper()
	var match []string
	re := regexp.MustCompile(pattern)
	require.Eventually(in.t, func() bool {
		match = re.FindStringSubmatch(in.stderr.String())
		return match != nil
	}, time.Minute, time.Millisecond, "no %q in: %s", pattern, &in.stderr)
	return match[len(match)-1]
}

// prints waits for standard output to be text.
func (in *invocation) prints(text string) {
	in.t.Helper()
	require.Eventually(in.t, func() bool { return in.stdout.String() == text }, time.Minute, time.Millisecond)
}

// address waits for the command to listen.
func (in *invocation) address() string { return in.says(`listening on (\S+)\n`) }

func TestEveryCommandHasHelpAndExamples(t *testing.T) {
	for _, cmd := range newRoot().Commands() {
		help := start(t, nil, cmd.Name(), "--help").exits(exitOK).stdout.String()
		require.Contains(t, help, "Examples:\n  rdmaconn "+cmd.Name())
		require.NotEmpty(t, cmd.Long, cmd.Name())
	}
}

func TestWrongCommandLines(t *testing.T) {
	for line, says := range map[string]string{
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
		require.Contains(t, in.stderr.String(), says, line)
		require.Contains(t, in.stderr.String(), "--help' for usage", line)
		require.Empty(t, in.stdout.String(), line)
	}
}

func TestCompletion(t *testing.T) {
	require.Contains(t, start(t, nil, "completion", "bash").exits(exitOK).stdout.String(), "__complete")
	require.Contains(t, start(t, nil, "__complete", "cat", "--network", "").exits(exitOK).stdout.String(), "rdma\nib\nroce\niwarp\n")
}

func TestVersion(t *testing.T) {
	require.Regexp(t, `^rdmaconn version \S+\n$`, start(t, nil, "--version").exits(exitOK).stdout.String())
}

func TestByteCounts(t *testing.T) {
	for text, want := range map[string]byteCount{"512": 512, "512B": 512, "64KiB": 64 << 10, "4 k": 4 << 10, "1mib": 1 << 20} {
		var got byteCount
		require.NoError(t, got.Set(text))
		require.Equal(t, want, got, text)
	}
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
