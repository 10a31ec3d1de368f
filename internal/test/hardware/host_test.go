//go:build linux && (hardware || lab)

package hardware

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"
)

const (
	// checkLimit bounds one check, and suiteLimit one of the suites.
	checkLimit = 2 * time.Minute
	suiteLimit = 10 * time.Minute
	// grace is how long something gets to end once it should have.
	grace = 10 * time.Second
	// maxLines bounds the lines of one task.
	maxLines = 1024
)

// A host is a running agent, as seen by the process that controls it.
type host struct {
	name     string
	settings settings
	process  *os.Process
	input    *os.File
	exited   <-chan error
	// gone is closed when the agent's output ends.
	gone chan struct{}

	mu   sync.Mutex
	jobs []*job // by ID
}

func startLocal(ctx context.Context, name string, s settings) (*host, error) {
	return startAgent(ctx, name, s, exec.Command(self, agentFlag), nil)
}

// receiveScript runs the program on its input from a file that is already unlinked,
// so that nothing stays behind however the run ends.
const receiveScript = `f=$(mktemp) || exit; trap "rm -f \"$f\"" EXIT; trap exit HUP INT TERM PIPE; ` +
	`head -c %d >"$f" && chmod 700 "$f" && exec 3<"$f" && rm "$f" && exec /proc/self/fd/3 ` + agentFlag

// startRemote needs one session of the remote shell, and so one password at most.
func startRemote(ctx context.Context, name string, s settings, o options) (*host, error) {
	program, err := os.ReadFile(o.program)
	if err != nil {
		return nil, err
	}
	words := append(strings.Fields(o.shell), o.login, "sh -c '"+fmt.Sprintf(receiveScript, len(program))+"'")
	h, err := startAgent(ctx, name, s, exec.Command(words[0], words[1:]...), program)
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w; see -shell and -host, and -program if the peer has another architecture", o.shell, o.login, err)
	}
	return h, nil
}

func startAgent(ctx context.Context, name string, s settings, cmd *exec.Cmd, program []byte) (*host, error) {
	theirInput, input, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer theirInput.Close()
	output, theirOutput, err := os.Pipe()
	if err != nil {
		return nil, errors.Join(err, input.Close())
	}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = theirInput, theirOutput, os.Stderr
	exited, err := startChild(cmd)
	theirOutput.Close()
	if err != nil {
		return nil, errors.Join(err, input.Close(), output.Close())
	}

	h := &host{name: name, settings: s, process: cmd.Process, input: input, exited: exited, gone: make(chan struct{})}
	ready := make(chan struct{})
	go h.read(output, sync.OnceFunc(func() { close(ready) }))
	go input.Write(program) //nolint:errcheck // the agent then does not start
	select {
	case <-ready:
		return h, nil
	case <-h.gone:
		err = errors.New("the agent did not start")
	case <-time.After(checkLimit):
		err = fmt.Errorf("the agent did not start in %v", checkLimit)
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	if status := h.close(); status != nil {
		err = fmt.Errorf("%w (%w)", err, status)
	}
	return nil, err
}

// read passes events to their jobs, and shows any other output, such as a login
// script's or a crash's.
func (h *host) read(output io.ReadCloser, ready func()) {
	defer close(h.gone)
	defer output.Close()
	lines, stray := bufio.NewScanner(output), report{out: os.Stderr}
	lines.Buffer(nil, 1<<20)
	for lines.Scan() {
		var e event
		switch line := lines.Text(); {
		case line == agentReady:
			ready()
		case json.Unmarshal(lines.Bytes(), &e) == nil && h.deliver(e), line == "":
		default:
			stray.text(h.name + ": " + line)
		}
	}
}

func (h *host) deliver(e event) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if e.ID < 0 || e.ID >= len(h.jobs) {
		return false
	}
	events := h.jobs[e.ID].events
	if len(events) > maxLines || (len(events) == maxLines && !e.Done) {
		return false
	}
	events <- e
	return true
}

// close ends the agent, and returns its exit status.
func (h *host) close() error {
	h.input.Close()
	defer time.AfterFunc(grace, func() { _ = h.process.Kill() }).Stop()
	return <-h.exited
}

func (h *host) send(o request) {
	_ = h.input.SetWriteDeadline(time.Now().Add(grace))
	_ = json.NewEncoder(h.input).Encode(o) // on failure the job times out
}

// A job is a task that has been started.
type job struct {
	host     *host
	id       int
	deadline time.Time
	events   chan event
}

func (h *host) start(task, target string, limit time.Duration) *job {
	h.mu.Lock()
	j := &job{host: h, id: len(h.jobs), deadline: time.Now().Add(limit + grace), events: make(chan event, maxLines+1)}
	h.jobs = append(h.jobs, j)
	h.mu.Unlock()
	h.send(request{ID: j.id, Task: task, Settings: h.settings, Target: target, Limit: limit})
	return j
}

func (j *job) cancel() { j.host.send(request{ID: j.id}) }

// next returns the task's next line of output, or io.EOF once it has succeeded.
func (j *job) next(ctx context.Context) (string, error) {
	var e event
	select {
	case e = <-j.events:
	case <-j.host.gone:
		select {
		case e = <-j.events:
		default:
			return "", fmt.Errorf("%s: the agent has ended", j.host.name)
		}
	case <-time.After(time.Until(j.deadline)):
		return "", fmt.Errorf("%s: stuck past its time limit", j.host.name)
	case <-ctx.Done():
		return "", context.Cause(ctx)
	}
	switch {
	case !e.Done:
		return e.Line, nil
	case e.NotApplicable:
		return "", notApplicable(e.Err)
	case e.Err != "":
		return "", fmt.Errorf("%s: %s", j.host.name, e.Err)
	}
	return "", io.EOF
}

// wait returns the rest of the task's output, and its outcome.
func (j *job) wait(ctx context.Context) (output []string, err error) {
	for {
		line, err := j.next(ctx)
		if err == io.EOF {
			return output, nil
		} else if err != nil {
			return output, err
		}
		output = append(output, line)
	}
}
