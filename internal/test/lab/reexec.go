package lab

import (
	"flag"
	"fmt"
	"hash/fnv"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// An Option changes how a test runs again on another machine.
type Option func(*launch)

type launch struct {
	setup   []string // lines to run first
	wrapper string   // what executes the test
	args    string
	output  *string
}

// Env sets an environment variable, as fmt.Sprint prints value. It is how a role
// gets its arguments.
func Env(name string, value any) Option {
	return func(l *launch) { l.setup = append(l.setup, "export "+name+"="+Quote(fmt.Sprint(value))) }
}

// Args passes flags of the test's own, as words of a shell command.
func Args(args string) Option { return func(l *launch) { l.args += " " + args } }

// Wrap runs the test through a command that ends by executing its arguments.
func Wrap(command string) Option { return func(l *launch) { l.wrapper = command + " " + l.wrapper } }

// KeepOutput has [Machine.Enter] store all that the test printed on the machine.
func KeepOutput(output *string) Option { return func(l *launch) { l.output = output } }

func newLaunch(options ...Option) launch {
	var l launch
	for _, option := range options {
		option(&l)
	}
	return l
}

// Unprivileged runs the test as nobody, with a limit in bytes on locked memory.
func Unprivileged(memlock int) Option {
	return func(l *launch) {
		l.setup = append(l.setup, fmt.Sprint("ulimit -l ", memlock>>10))
		l.wrapper += " setpriv --reuid=65534 --regid=65534 --clear-groups"
	}
}

// ObjectLimit runs the test in a guest's rdma cgroup, which allows it so many
// domains, queues and regions in all on the rail's device.
func ObjectLimit(r Rail, objects int) Option {
	return func(l *launch) {
		l.setup = append(l.setup, "group=$(mktemp -d -p /sys/fs/cgroup)", "chmod 755 $group",
			fmt.Sprintf("echo %s hca_object=%d >$group/rdma.max", r.Device(), objects),
			"echo $BASHPID >$group/cgroup.procs")
	}
}

const (
	roleVariable = "LAB_ROLE"
	movedRole    = "moved"
)

// Role returns the role that [Machine.Spawn] gave this process, or "".
func Role() string {
	if role := os.Getenv(roleVariable); role != movedRole {
		return role
	}
	return ""
}

// InGuest moves the test into guest n: see [Machine.Enter].
func InGuest(tb testing.TB, n int, options ...Option) bool {
	tb.Helper()
	return Guest(tb, n).Enter(tb, options...)
}

// Enter moves the test or subtest to the machine. It runs the test again there,
// fails if that does, and returns false; in that second run it returns true.
//
//	if !lab.InGuest(t, 1) {
//		return
//	}
func (m Machine) Enter(tb testing.TB, options ...Option) bool {
	tb.Helper()
	if os.Getenv(roleVariable) != "" {
		return true
	}
	p := m.Spawn(tb, movedRole, options...)
	p.CloseInput()
	err := p.Exit(timeLeft(tb) + 15*time.Second)
	out := p.Output()
	p.shown = true
	if kept := newLaunch(options...).output; kept != nil {
		*kept = out
	}
	if b, ok := tb.(*testing.B); ok && err == nil {
		fmt.Print(out)             // a benchmark's log is cut short, and benchstat reads these lines
		b.ReportMetric(0, "ns/op") // the time of the move means nothing
		return false
	}
	tb.Logf("in %v:\n%s", m, regexp.MustCompile(`(?m)^=== .*\n`).ReplaceAllString(out, ""))
	require.NoError(tb, err)
	require.True(tb, strings.Contains(out, "--- PASS: "+tb.Name()+" "), "the test did not run in %v", m)
	return false
}

// timeLeft leaves a test that hangs elsewhere the time to print its stacks here.
func timeLeft(tb testing.TB) time.Duration {
	if t, ok := tb.(*testing.T); ok {
		if deadline, ok := t.Deadline(); ok {
			return max(time.Until(deadline)*9/10, time.Second)
		}
	}
	return time.Hour
}

// Spawn starts the current test or benchmark again on the machine, where [Role]
// returns role. The test asks for that before it does anything else.
//
//	if lab.Role() == "server" {
//		serve(t, os.Getenv("ADDR")) // prints "listening"
//		return
//	}
//	server := guest.Spawn(t, "server", lab.Env("ADDR", addr))
//	server.WaitFor("listening")
func (m Machine) Spawn(tb testing.TB, role string, options ...Option) *Process {
	tb.Helper()
	l := newLaunch(append([]Option{Env(roleVariable, role)}, options...)...)
	binary := os.Getenv("LAB_BINARY")
	if binary == "" {
		binary = os.Args[0]
	}
	Env("LAB_BINARY", binary)(&l)
	Env("GORACE", os.Getenv("GORACE"))(&l)

	selection := "-test.run=" + Quote(pattern(tb, "test.run"))
	if _, ok := tb.(*testing.B); ok {
		benchtime := "1x"
		if role == movedRole {
			benchtime = flag.Lookup("test.benchtime").Value.String()
		}
		selection = "-test.run='^$' -test.benchtime=" + benchtime + " -test.bench=" + Quote(pattern(tb, "test.bench"))
	}
	install, path := m.installation(tb, binary)
	p := m.Start(tb, "set -e; %s; %s; exec %s %s -test.v -test.timeout=%v %s",
		install, strings.Join(l.setup, "; "), l.wrapper, Quote(path), timeLeft(tb), selection+l.args)
	p.name = tb.Name() + " as " + role
	return p
}

// pattern selects tb alone, and those beneath it that the user's flag does.
func pattern(tb testing.TB, flagName string) string {
	levels := strings.Split(tb.Name(), "/")
	for i, name := range levels {
		levels[i] = "^" + regexp.QuoteMeta(name) + "$"
	}
	if asked := strings.Split(flag.Lookup(flagName).Value.String(), "/"); len(asked) > len(levels) {
		levels = append(levels, asked[len(levels):]...)
	}
	return strings.Join(levels, "/")
}

// Build compiles a main package on the host, for [Machine.Install], and returns
// the program's path. Flags go to go build.
func Build(tb testing.TB, pkg string, flags ...string) string {
	tb.Helper()
	path := filepath.Join(Dir(tb), "program")
	Host.Run(tb, "go build -o %s %s %s", Quote(path), strings.Join(flags, " "), Quote(pkg))
	return path
}

// Install copies one of the host's programs to where any user of the machine
// starts it quickly, and returns that path.
func (m Machine) Install(tb testing.TB, program string) string {
	tb.Helper()
	install, path := m.installation(tb, program)
	m.Run(tb, "%s", install)
	return path
}

// installation returns the line that installs program, and where it puts it. A
// guest's copy is in memory, and goes through the directory that is not cached.
func (m Machine) installation(tb testing.TB, program string) (line, path string) {
	tb.Helper()
	if m.isLocal() && !isolated() {
		return ":", program // there is no lab, and so no shared directory
	}
	id := fnv.New64a()
	_, _ = id.Write([]byte(program))
	name := fmt.Sprintf("%x-%s", id.Sum64(), filepath.Base(program))
	const copyOnce = `[[ -x %[2]s ]] || { install %[1]s %[2]s.$$ && mv %[2]s.$$ %[2]s; }`

	shared := filepath.Join(root(tb), "bin", name)
	Host.Run(tb, copyOnce, Quote(program), Quote(shared))
	if !m.isGuest() {
		return ":", shared
	}
	path = "/run/" + name
	return fmt.Sprintf(copyOnce, Quote(shared), Quote(path)), path
}
