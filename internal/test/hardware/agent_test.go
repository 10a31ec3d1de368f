//go:build linux && (hardware || lab)

package hardware

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider"
)

const (
	// self is this program, even once its file is gone.
	self      = "/proc/self/exe"
	agentFlag = "-agent"
	// agentReady is an agent's first line.
	agentReady = "rdmaconn hardware agent"
	// idleExit is how long an agent waits after its last task before it exits,
	// in case the remote shell never closes its input.
	idleExit = 10 * time.Minute
)

// settings are given to every task of one agent.
type settings struct {
	Addr           netip.Addr
	Network        string
	Quick          bool
	FailureTimeout time.Duration
}

// A request is a line of an agent's input. It starts a task or, if it names none,
// cancels the one with its ID.
type request struct {
	ID       int
	Task     string
	Settings settings
	// Target is the address that the other half of the check listens on.
	Target string
	Limit  time.Duration
}

// An event is a line of an agent's output: a line of a task's output, or its result.
type event struct {
	ID            int
	Line          string
	Done          bool
	Err           string
	NotApplicable bool
}

// A task is one host's part in a check. One that listens prints its address first.
// The rest of its output goes into the report.
type task func(ctx context.Context, e *end) error

// An end holds a task's settings, its peer's address and its output.
type end struct {
	settings
	target string
	printf func(format string, args ...any)
}

func findTask(name string) task {
	for _, x := range exchanges {
		switch name {
		case x.name + listening:
			return x.listen
		case x.name + dialing:
			return x.dial
		}
	}
	if t, ok := soloTasks[name]; ok {
		return t
	}
	return func(context.Context, *end) error { return fmt.Errorf("this build of the suite has no task %q", name) }
}

// serveRequests runs the requested tasks until its input ends.
func serveRequests(in io.Reader, out io.Writer) {
	var mu sync.Mutex
	emit := func(e event) {
		mu.Lock()
		defer mu.Unlock()
		_ = json.NewEncoder(out).Encode(e) // if the output is closed, the input ends too
	}
	fmt.Fprintln(out, "\n"+agentReady)
	idleTimer := time.AfterFunc(idleExit, func() { os.Exit(exitFailed) })
	cancels := make(map[int]context.CancelFunc)
	for requests := json.NewDecoder(in); ; {
		var o request
		if requests.Decode(&o) != nil {
			return
		}
		if o.Task == "" {
			cancels[o.ID]()
			continue
		}
		idleTimer.Reset(o.Limit + idleExit)
		ctx, cancel := context.WithTimeout(context.Background(), o.Limit)
		cancels[o.ID] = cancel
		go func() {
			defer cancel()
			printf := func(format string, args ...any) { emit(event{ID: o.ID, Line: fmt.Sprintf(format, args...)}) }
			last := event{ID: o.ID, Done: true}
			if err := findTask(o.Task)(ctx, &end{o.Settings, o.Target, printf}); err != nil {
				_, last.NotApplicable = errors.AsType[notApplicable](err)
				last.Err = err.Error()
				if ctx.Err() == context.DeadlineExceeded {
					last.Err = fmt.Sprintf("not done in %v: %v", o.Limit, err)
				}
			}
			emit(last)
		}()
	}
}

// startChild starts a process that cannot outlive this one, even if it is paused.
// The channel gives the result of its Wait.
func startChild(cmd *exec.Cmd) (<-chan error, error) {
	cmd.SysProcAttr, cmd.WaitDelay = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}, time.Second
	started, exited := make(chan error), make(chan error, 1)
	go func() {
		// Linux sends that signal when the parent's thread ends.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			exited <- cmd.Wait()
		}
	}()
	return exited, <-started
}

// anyPort is the address to listen on.
func (e *end) anyPort() string { return netip.AddrPortFrom(e.Addr, 0).String() }

func (e *end) dialer() *conn.Dialer { return &conn.Dialer{Backend: provider.Adapter, Source: e.Addr} }

func (e *end) listenConfig() *conn.ListenConfig {
	return &conn.ListenConfig{Backend: provider.Adapter}
}

// adapters returns the provider that every task uses.
func (e *end) adapters() provider.Provider {
	for _, p := range conn.SystemProviders() {
		if p.Backend() == provider.Adapter && p.Network() == e.Network {
			return p
		}
	}
	panic("no adapters for the network " + e.Network)
}
