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
	// abandoned is how long an agent outlasts its last task, should the remote
	// shell never tell it that its input has ended.
	abandoned = 10 * time.Minute
)

// settings are what every task of one agent is told.
type settings struct {
	Addr           netip.Addr
	Network        string
	Quick          bool
	FailureTimeout time.Duration
}

// An order is a line of an agent's input. It starts a task or, if it names none,
// cancels the one with its ID.
type order struct {
	ID       int
	Task     string
	Settings settings
	// Target is the address that the other half of the check listens on.
	Target string
	Limit  time.Duration
}

// An event is a line of an agent's output: something that a task said, or its end.
type event struct {
	ID            int
	Said          string
	Done          bool
	Err           string
	NotApplicable bool
}

// A task is one host's part in a check. One that listens says its address first.
// All else that it says goes into the report.
type task func(ctx context.Context, e *end) error

// An end is what a task works with.
type end struct {
	settings
	target string
	say    func(format string, args ...any)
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

// serveOrders is an agent's life, which ends with its input.
func serveOrders(in io.Reader, out io.Writer) {
	var mu sync.Mutex
	emit := func(e event) {
		mu.Lock()
		defer mu.Unlock()
		_ = json.NewEncoder(out).Encode(e) // the input ends too
	}
	fmt.Fprintln(out, "\n"+agentReady)
	leash := time.AfterFunc(abandoned, func() { os.Exit(exitFailed) })
	cancels := make(map[int]context.CancelFunc)
	for orders := json.NewDecoder(in); ; {
		var o order
		if orders.Decode(&o) != nil {
			return
		}
		if o.Task == "" {
			cancels[o.ID]()
			continue
		}
		leash.Reset(o.Limit + abandoned)
		ctx, cancel := context.WithTimeout(context.Background(), o.Limit)
		cancels[o.ID] = cancel
		go func() {
			defer cancel()
			say := func(format string, args ...any) { emit(event{ID: o.ID, Said: fmt.Sprintf(format, args...)}) }
			last := event{ID: o.ID, Done: true}
			if err := findTask(o.Task)(ctx, &end{o.Settings, o.Target, say}); err != nil {
				_, last.NotApplicable = errors.AsType[notApplicable](err)
				if last.Err = err.Error(); ctx.Err() == context.DeadlineExceeded {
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
		if started <- err; err == nil {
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
