//go:build lab

package rollout

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"os/exec"
	"strings"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// requestLimit is short enough for a request that hangs to be reported before the lab gives up.
const requestLimit = lab.Patience / 2

// A route says which server answered a request, and what each end took the connection for.
type route struct {
	Server             int
	AtClient, AtServer string
	// Others is what the client's dial passed over, and why.
	Others string
}

// A report says what a client has seen since its last report.
type report struct {
	Routes   []route // one for each request that succeeded
	Failures []string
	Slowest  time.Duration
}

// A worker makes one request at a time.
type worker interface {
	request() (route, error)
	// pause is the time between its requests.
	pause() time.Duration
}

// A load runs workers without a break.
type load struct {
	running sync.WaitGroup

	mu       sync.Mutex
	changed  sync.Cond
	stopping bool
	rounds   int   // how many have been asked for
	finished []int // for each worker, what rounds was when its last finished request began
	report   report
}

func startLoad(workers ...worker) *load {
	l := &load{finished: make([]int, len(workers))}
	l.changed.L = &l.mu
	for i, w := range workers {
		l.running.Go(func() {
			for l.step(i, w) {
				time.Sleep(w.pause())
			}
		})
	}
	return l
}

// step has worker i make a request, and reports whether it should go on.
func (l *load) step(i int, w worker) bool {
	l.mu.Lock()
	round := l.rounds
	l.mu.Unlock()

	began := time.Now()
	r, err := w.request()

	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil {
		l.report.Failures = append(l.report.Failures, err.Error())
	} else if r != (route{}) {
		l.report.Routes = append(l.report.Routes, r)
	}
	l.report.Slowest = max(l.report.Slowest, time.Since(began))
	l.finished[i] = round
	l.changed.Broadcast()
	return !l.stopping
}

// round waits until each worker has begun and finished a request.
func (l *load) round() report {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.rounds++
	for i := range l.finished {
		for l.finished[i] < l.rounds {
			l.changed.Wait()
		}
	}
	r := l.report
	l.report = report{}
	return r
}

// stop lets the requests in progress finish.
func (l *load) stop() report {
	l.mu.Lock()
	l.stopping = true
	l.mu.Unlock()
	l.running.Wait()
	return l.report
}

// A caller is a worker that keeps each connection for so many requests.
type caller struct {
	version         version
	protocol        protocol
	requestsPerConn int

	conn     *countingConn
	session  session // nil between connections
	requests int
}

func (*caller) pause() time.Duration { return 10 * time.Millisecond }

func (c *caller) request() (route, error) {
	if c.session == nil {
		if err := c.connect(); err != nil {
			return route{}, err
		}
	}
	r, err := c.exchange()
	c.requests++
	if err != nil || r.Draining || c.requests%c.requestsPerConn == 0 {
		_ = c.session.Close() // the request has its outcome, and TLS may find that the server has closed first
		c.session = nil
	}
	taken := route{Server: r.Server, AtClient: networkOf(c.conn.Conn), AtServer: r.Network}
	if ours, ok := c.conn.Conn.(*conn.Conn); ok {
		taken.Others = fmt.Sprint(ours.Info().Others)
	}
	return taken, err
}

func (c *caller) connect() error {
	ctx, cancel := context.WithTimeout(context.Background(), requestLimit)
	defer cancel()
	dialed, err := c.version.dial(ctx, service.String())
	if err != nil {
		return err
	}
	c.conn = &countingConn{Conn: dialed}
	_ = dialed.SetDeadline(time.Now().Add(requestLimit))
	opened, err := c.protocol.open(c.conn)
	if err != nil {
		_ = dialed.Close()
		return fmt.Errorf("opening a session on %s: %w", networkOf(dialed), err)
	}
	c.session = opened
	return nil
}

func (c *caller) exchange() (reply, error) {
	// The shortest request of SMTP's is shorter than an MPA Request, and the longest takes three packets.
	text := strings.Repeat(rand.Text(), 150)[:[]int{4, 300, 3900}[c.requests%3]]
	_ = c.conn.SetDeadline(time.Now().Add(requestLimit))
	data, err := c.session.send(text)
	if err != nil {
		return reply{}, fmt.Errorf("a request on %s: %w", networkOf(c.conn.Conn), err)
	}
	r, err := parseReply(data, text)
	if c.protocol == protocols["https"] {
		return r, err // TLS checks each byte itself, and may have written its closing alert by now
	}
	if written := c.conn.written.Load(); err == nil && r.Received != written {
		err = fmt.Errorf("the client has written %d bytes, and the server has read %d", written, r.Received)
	}
	return r, err
}

// curl is a worker that runs that program.
type curl struct{ protocol protocol }

func (curl) pause() time.Duration { return 100 * time.Millisecond }

func (c curl) request() (route, error) {
	text := rand.Text()
	args := []string{"--disable", "--no-progress-meter", "--noproxy", "*", "--max-time", fmt.Sprint(requestLimit.Seconds())}
	out, err := exec.Command("curl", append(args, c.protocol.curlArgs(text)...)...).CombinedOutput()
	if err != nil {
		return route{}, fmt.Errorf("%w: %s", err, out)
	}
	r, err := parseReply(out, text)
	return route{Server: r.Server, AtClient: "net", AtServer: r.Network}, err
}

// healthCheck is a worker that connects, and closes or resets the connection at once.
type healthCheck struct{ reset bool }

func (healthCheck) pause() time.Duration { return 50 * time.Millisecond }

func (h healthCheck) request() (route, error) {
	c, err := net.DialTimeout("tcp", service.String(), requestLimit)
	if err != nil {
		return route{}, fmt.Errorf("a health check: %w", err)
	}
	if h.reset {
		_ = c.(*net.TCPConn).SetLinger(0)
	}
	return route{}, c.Close()
}
