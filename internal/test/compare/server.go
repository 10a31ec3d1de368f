//go:build linux

package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"runtime/pprof"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/compare/samehost"
)

// serverEnv holds the job of a process that is the passive end.
const serverEnv = "COMPARE_SERVER"

type job struct {
	Transport transport
	Service   service
}

// A service is what a server does with its connections.
type service string

const (
	benchStreams   service = "streams"
	benchEndpoints service = "endpoints"
	benchTransfers service = "transfers"
	hangUp         service = "hang up"
	answer         service = "answer"
	echo           service = "echo"
	smallEcho      service = "small echo"
	httpEcho       service = "HTTP echo"
	sink           service = "sink"
)

// A report is what a server prints at its start, and for each line of its input.
type report struct {
	Address string
	CPU     time.Duration
	// Received has the bytes that each connection to a sink has brought.
	Received []int64
}

// serve runs until its input ends.
func serve(settings string) {
	var j job
	check(json.Unmarshal([]byte(settings), &j))
	check(samehost.StartProfile("server"))
	defer pprof.StopCPUProfile()
	var counts counters
	address := j.start(&counts).String()
	for asked, more := bufio.NewScanner(os.Stdin), true; more; more = asked.Scan() {
		check(json.NewEncoder(os.Stdout).Encode(report{address, bench.CPUTime(), counts.read()}))
	}
}

func (j job) start(counts *counters) net.Addr {
	// The active end reports what goes wrong.
	ctx, server := context.Background(), bench.Server{Failed: func(net.Addr, error) {}}
	if j.Service == benchEndpoints {
		l := must(j.Transport.listenConfig().ListenEndpoint(ctx, j.Transport.Network, udplink.RandomLoopback().String()+":0"))
		go func() { check(server.ServeEndpoints(ctx, l)) }()
		return l.Addr()
	}
	if j.Service == benchTransfers {
		server.Node = sync.OnceValues(j.Transport.listenNode)
		j.Transport, j.Service = tcp, benchStreams // the tickets go over TCP
	}
	l := must(j.Transport.listen())
	go func() {
		if j.Service == benchStreams {
			check(server.Serve(ctx, l))
		}
		if j.Service == httpEcho {
			check(http.Serve(l, http.HandlerFunc(echoBody)))
		}
		for {
			go j.Service.handle(must(l.Accept()), counts)
		}
	}()
	return l.Addr()
}

func (s service) handle(c net.Conn, counts *counters) {
	defer c.Close()
	switch s {
	case answer:
		_, _ = io.CopyN(struct{ io.Writer }{c}, c, 1)
	case echo:
		_, _ = io.Copy(c, c)
	case smallEcho:
		// The wrappers make every network do the same. TCP would splice, through a pipe for each connection.
		_, _ = io.CopyBuffer(struct{ io.Writer }{c}, struct{ io.Reader }{c}, make([]byte, 4<<10))
	case sink:
		count, buf := counts.add(), make([]byte, 64<<10)
		for {
			n, err := c.Read(buf)
			count.Add(int64(n))
			if err != nil {
				return
			}
		}
	}
}

var bodies = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// echoBody reads a request's whole body, and sends it back. The client checks its length.
func echoBody(w http.ResponseWriter, r *http.Request) {
	body := bodies.Get().(*bytes.Buffer)
	defer bodies.Put(body)
	body.Reset()
	_, _ = body.ReadFrom(r.Body)
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Length", strconv.Itoa(body.Len()))
	_, _ = w.Write(body.Bytes())
}

type counters struct {
	mu  sync.Mutex
	all []*atomic.Int64
}

func (c *counters) add() *atomic.Int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.all = append(c.all, new(atomic.Int64))
	return c.all[len(c.all)-1]
}

func (c *counters) read() (counts []int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, count := range c.all {
		counts = append(counts, count.Load())
	}
	return counts
}

// A rig holds what one measurement has started.
type rig struct{ cleanups []func() }

func (r *rig) cleanup(f func()) { r.cleanups = append(r.cleanups, f) }

func (r *rig) close() {
	for _, f := range slices.Backward(r.cleanups) {
		f()
	}
}

// A server is a passive end, as the active end sees it.
type server struct {
	address string
	pid     int
	in      io.Writer
	out     *json.Decoder
}

func (r *rig) serve(t transport, s service) *server {
	cmd := exec.Command(must(os.Executable()))
	cmd.Env, cmd.Stderr = append(os.Environ(), serverEnv+"="+string(must(json.Marshal(job{t, s})))), os.Stderr
	in, out := must(cmd.StdinPipe()), json.NewDecoder(must(cmd.StdoutPipe()))
	check(cmd.Start())
	r.cleanup(func() {
		in.Close()
		check(cmd.Wait())
	})
	var first report
	check(out.Decode(&first))
	return &server{first.Address, cmd.Process.Pid, in, out}
}

func (s *server) report() (r report) {
	must(io.WriteString(s.in, "\n"))
	check(s.out.Decode(&r))
	return r
}

// charge returns test with the server's processor time added.
func (s *server) charge(test bench.Test) bench.Test {
	return func(d time.Duration) (bench.Sample, error) {
		before := s.report().CPU
		sample, err := test(d)
		sample.CPU += s.report().CPU - before
		return sample, err
	}
}

// connect returns a connection that lasts as long as r.
func (r *rig) connect(dial func() (net.Conn, error)) net.Conn {
	c := must(dial())
	r.cleanup(func() { c.Close() })
	return c
}
