package main

import (
	"bytes"
	"context"
	"io"
	"os"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// asCommand makes the test binary act as the command. bench starts it as its server.
const asCommand = "RDMACONN_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	os.Setenv(asCommand, "1")
	os.Exit(m.Run())
}

// A syncBuffer is output that can be read while it is written.
type syncBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (t *syncBuffer) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *syncBuffer) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}

// An invocation is one run of the command, in this process.
type invocation struct {
	t              *testing.T
	stdout, stderr syncBuffer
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

// waitForStderr waits for pattern on standard error, and returns its last group.
func (in *invocation) waitForStderr(pattern string) string {
	in.t.Helper()
	var match []string
	re := regexp.MustCompile(pattern)
	require.Eventually(in.t, func() bool {
		match = re.FindStringSubmatch(in.stderr.String())
		return match != nil
	}, time.Minute, time.Millisecond, "no %q in: %s", pattern, &in.stderr)
	return match[len(match)-1]
}

// waitForStdout waits for standard output to be text.
func (in *invocation) waitForStdout(text string) {
	in.t.Helper()
	require.Eventually(in.t, func() bool { return in.stdout.String() == text }, time.Minute, time.Millisecond)
}

// address waits for the command to listen.
func (in *invocation) address() string { return in.waitForStderr(`listening on (\S+)\n`) }

// softwareNetworks are those that work on this machine with no device.
func softwareNetworks() []string {
	if runtime.GOOS != "linux" {
		return []string{"iwarp"}
	}
	return []string{"iwarp", "roce"}
}

// onSimulated listens on b, and returns a function that runs a command line on a.
func onSimulated(t *testing.T, f *simfabric.Fabric) func(line string) *invocation {
	t.Cleanup(f.Close)
	l, err := (&conn.ListenConfig{Providers: f.Host("b").Providers()}).Listen(t.Context(), "rdma", ":7471")
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return func(line string) *invocation {
		root := &cobra.Command{Use: "rdmaconn", SilenceUsage: true, SilenceErrors: true}
		root.AddCommand(newPaths(f.Host("a").Providers()), newDevices(f.Host("a").Providers()))
		return startRoot(t, root, nil, strings.Fields(line)...)
	}
}

// unequalRails has a rail that is slow, one that is narrow, and one that is cut.
func unequalRails() *simfabric.Fabric {
	f, a, b := simfabric.Pair(simfabric.Config{Faults: simfabric.Faults{Delay: 5 * time.Microsecond}}, 3)
	a.Port(0).Link().Impair(simfabric.Faults{Delay: time.Millisecond})
	b.Port(1).Link().SetRate(25 * qos.Gbps)
	b.Port(2).Link().Cut()
	return f
}
