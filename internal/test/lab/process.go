package lab

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Quote makes s one word of a shell command.
func Quote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }

// Run runs a line of bash as root, in the test's directory, and returns its
// output and errors together. The test fails if the line does.
func (m Machine) Run(tb testing.TB, format string, args ...any) string {
	tb.Helper()
	out, err := m.Try(tb, format, args...)
	require.NoError(tb, err, out)
	return out
}

// Try is Run for a line that may fail.
func (m Machine) Try(tb testing.TB, format string, args ...any) (string, error) {
	tb.Helper()
	p := m.launch(tb, fmt.Sprintf(format, args...))
	defer p.Kill()
	p.CloseInput()
	err := p.Exit(Patience)
	return p.Output(), err
}

// Start starts a line of bash, and kills what is left of it when the test ends.
// C programs need "stdbuf -oL" for their output to come before they exit.
func (m Machine) Start(tb testing.TB, format string, args ...any) *Process {
	tb.Helper()
	p := m.launch(tb, fmt.Sprintf(format, args...))
	tb.Cleanup(func() {
		p.Kill()
		if out := p.Output(); tb.Failed() && out != "" && !p.shown {
			tb.Logf("%v:\n%s", p, out)
		}
	})
	return p
}

// WaitListening waits until the kernel has an RDMA or a TCP listener on port.
// For software RoCE, which it does not know of, use [Process.WaitFor].
func (m Machine) WaitListening(tb testing.TB, port uint16) {
	tb.Helper()
	const listening = `[[ $(rdma resource show cm_id state LISTEN 2>&1) == *":%d "* || $(ss -Hltn 'sport = %[1]d') ]]`
	m.Run(tb, "until "+listening+"; do sleep 0.05; done", port)
}

// A Process is a line of bash that has been started, with all that it starts.
type Process struct {
	tb      testing.TB
	machine Machine
	name    string
	conn    shell
	group   int
	shown   bool // its output is in the test's log

	done chan struct{}
	err  error // set before done is closed

	mu      sync.Mutex
	output  []byte
	matched int           // how much of output WaitFor has passed
	grown   chan struct{} // closed and replaced when output grows
}

// The line runs in a process group of its own, whose ID comes first. The trap
// lets its programs finish after a signal before their status is sent.
const (
	script = `set -m; (echo $BASHPID; trap : INT TERM USR1; cd %s 2>/dev/null; eval %s) & ` +
		`set +m; wait $! 2>/dev/null; printf '\0\1exit %%d\n' $?; exit` + "\n"
	trailer = "\x00\x01exit "
)

// A shell is the input and the output of bash.
type shell interface {
	net.Conn
	CloseWrite() error
}

func (m Machine) shell(tb testing.TB) shell {
	tb.Helper()
	if m.isLocal() {
		return localShell(tb)
	}
	root(tb)
	conn, err := net.DialTimeout("tcp", netip.AddrPortFrom(m.Addr(control), 22).String(), Patience)
	require.NoError(tb, err, "%v", m)
	return conn.(*net.TCPConn)
}

func (m Machine) launch(tb testing.TB, line string) *Process {
	tb.Helper()
	dir, _ := os.Getwd()
	name, _, _ := strings.Cut(line, "\n")
	p := &Process{tb: tb, machine: m, name: name, done: make(chan struct{}), grown: make(chan struct{})}

	conn := m.shell(tb)
	p.conn = conn
	_ = conn.SetDeadline(time.Now().Add(Patience))
	r := bufio.NewReaderSize(conn, 1<<16)
	_, err := fmt.Fprintf(conn, script, Quote(dir), Quote(line))
	if err == nil {
		_, err = fmt.Fscanln(r, &p.group)
	}
	if err != nil {
		_ = conn.Close()
		tb.Fatalf("%v: %v", p, err)
	}
	_ = conn.SetDeadline(time.Time{})
	go p.collect(r)
	return p
}

func (p *Process) collect(r *bufio.Reader) {
	defer close(p.done)
	for {
		line, err := r.ReadBytes('\n')
		line, status, exited := bytes.Cut(line, []byte(trailer))
		p.mu.Lock()
		p.output = append(p.output, line...)
		close(p.grown)
		p.grown = make(chan struct{})
		p.mu.Unlock()

		if exited {
			if code, _ := strconv.Atoi(string(bytes.TrimSpace(status))); code != 0 {
				p.err = fmt.Errorf("%v: %w", p, ExitStatus(code))
			}
			return
		}
		if err != nil {
			p.err = fmt.Errorf("%v: no exit status: %w", p, err)
			return
		}
	}
}

// An ExitStatus is a process's, as bash gives it: 128 + n after signal n.
type ExitStatus int

func (s ExitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

func (p *Process) String() string { return fmt.Sprintf("%v: %s", p.machine, p.name) }

// Output returns the whole lines that the process has printed so far, and after
// its exit everything.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return string(p.output)
}

// WaitFor waits for output that matches a regular expression, after the last
// match, and returns the match and its groups.
func (p *Process) WaitFor(pattern string) []string {
	p.tb.Helper()
	re, expired := regexp.MustCompile("(?m)"+pattern), time.After(Patience)
	for exited := false; ; {
		p.mu.Lock()
		rest, grown := string(p.output[p.matched:]), p.grown
		at := re.FindStringIndex(rest)
		if at != nil {
			p.matched += at[1]
		}
		p.mu.Unlock()
		if at != nil {
			return re.FindStringSubmatch(rest)
		}
		if exited {
			p.tb.Fatalf("%v: ended without printing %q (%v)", p, pattern, p.err)
		}
		select {
		case <-grown:
		case <-p.done:
			exited = true
		case <-expired:
			p.tb.Fatalf("%v: did not print %q in %v", p, pattern, Patience)
		}
	}
}

// Wait waits for the process to succeed, and returns its output.
func (p *Process) Wait() string {
	p.tb.Helper()
	require.NoError(p.tb, p.Exit(Patience))
	return p.Output()
}

// Exit waits for the process to end. The error is nil, an [ExitStatus], or
// os.ErrDeadlineExceeded if it is still running after limit.
func (p *Process) Exit(limit time.Duration) error {
	select {
	case <-p.done:
		return p.err
	case <-time.After(limit):
		return fmt.Errorf("%v: still running after %v: %w", p, limit, os.ErrDeadlineExceeded)
	}
}

// Send writes a line to the process's standard input.
func (p *Process) Send(line string) {
	p.tb.Helper()
	_ = p.conn.SetWriteDeadline(time.Now().Add(Patience))
	_, err := io.WriteString(p.conn, line+"\n")
	require.NoError(p.tb, err, "%v", p)
}

// CloseInput ends the process's standard input.
func (p *Process) CloseInput() { _ = p.conn.CloseWrite() }

// Signal sends a signal, such as "INT" or "STOP", unless the process has ended.
func (p *Process) Signal(name string) {
	p.tb.Helper()
	select {
	case <-p.done:
	default:
		kill := p.machine.launch(p.tb, fmt.Sprintf("kill -%s -- -%d", name, p.group))
		_ = kill.Exit(Patience) // fails if the process has just ended
		_ = kill.conn.Close()
	}
}

// Kill ends the process at once.
func (p *Process) Kill() {
	p.tb.Helper()
	defer p.conn.Close()
	p.Signal("KILL")
	_ = p.Exit(Patience)
}
