package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/netip"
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
	"github.com/rdmaconn/rdmaconn/provider"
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

// threeLevels is a fat tree of two pods, with two ports on each host and four LIDs on each port.
// One leaf has two cables to each of its spines, and one cable to a core switch is slow.
func threeLevels() *simfabric.Fabric {
	f := simfabric.New(simfabric.Config{Kind: simfabric.InfiniBand, LMC: 2})
	named := func(level string, n int) *simfabric.Switch { return f.Switch(fmt.Sprint(level, n+1)) }
	for pod := range 2 {
		device := f.Host("ab"[pod : pod+1]).AddDevice()
		device.SetNUMANode(qos.NewNUMANode(0))
		for i := range 2 {
			leaf, spine := named("leaf", 2*pod+i), named("spine", 2*pod+i)
			device.AddPort(leaf, netip.AddrFrom4([4]byte{10, 0, byte(i), byte(1 + pod)}))
			for j := range 2 {
				f.Connect(leaf, named("spine", 2*pod+j))
				f.Connect(spine, named("core", 2*i+j))
			}
		}
	}
	f.Connect(f.Switch("leaf1"), f.Switch("spine1"))
	f.Connect(f.Switch("leaf1"), f.Switch("spine2"))
	f.Switch("core2").LinkTo(f.Switch("spine3")).SetRate(25 * qos.Gbps)
	return f
}

// acrossThreeLevels are the arguments that list all 64 paths of threeLevels.
const acrossThreeLevels = "paths --probe none 10.0.0.2:7471 --also 10.0.1.2 --survive switch --bw 50G"

// decided returns the decision for paths that were made by hand.
func decided(t *testing.T, requirements string, paths ...provider.Path) *decision {
	need, err := qos.ParseRequirements(requirements)
	require.NoError(t, err)
	d := &decision{address: "peer:7471", need: need}
	d.decide(paths)
	return d
}

// ethernetPath returns a path between two numbered ports of 10 Gb/s, with unseen links between them.
func ethernetPath(from, to byte) provider.Path {
	rate := qos.Figure[qos.Rate]{Value: 10 * qos.Gbps, Source: qos.Reported}
	p := provider.Path{
		Provider: conn.SystemProviders()[0], Bandwidth: rate, MiddleUnseen: true, Ethernet: new(provider.EthernetPath),
		Local: netip.AddrFrom4([4]byte{10, 0, 0, from}), Remote: netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, 1, to}), 7471),
	}
	for _, c := range []qos.Component{{Side: qos.Local, Name: fmt.Sprint("eth", from)}, {Side: qos.Remote, Name: fmt.Sprint("eth", to)}} {
		c.Kind, c.Source = qos.Port, qos.Reported
		p.Components = append(p.Components, c)
		p.Limits = append(p.Limits, provider.Limit{Component: c, Rate: rate}, provider.Limit{Component: c, Rate: rate, Return: true})
	}
	return p
}
