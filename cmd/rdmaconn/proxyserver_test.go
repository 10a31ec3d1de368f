//go:build unix

package main

import (
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// A proxyProcess is a proxy in a process of its own, so that it can be sent signals. The
// test plays its clients and its target.
type proxyProcess struct {
	*invocation
	process *os.Process
	clients clientKind
	target  net.Listener
}

// A clientKind says how clients reach a proxy.
type clientKind string

const (
	fromTCP   clientKind = "tcp"   // with --from-tcp
	fromRDMA  clientKind = "rdma"  // with --listen
	fromPlain clientKind = "plain" // over TCP, with --listen and --plain-tcp
)

func startProxyProcess(t *testing.T, clients clientKind, flags ...string) *proxyProcess {
	p := &proxyProcess{invocation: &invocation{t: t, done: make(chan struct{})}, clients: clients}
	// No other test can take a port at this address once the proxy has freed it.
	address := conntest.Loopback().String() + ":0"
	args := append([]string{"proxy", "--network", "iwarp", "--failure-timeout", "1m"}, flags...)
	var err error
	if clients == fromPlain {
		args = append(args, "--plain-tcp", "--plain-tcp-wait", "1ms")
	}
	if clients == fromTCP {
		p.target, err = conn.Listen("iwarp", "127.0.0.1:0")
		require.NoError(t, err)
		args = append(args, "--from-tcp", address, p.target.Addr().String())
	} else {
		p.target, err = net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		args = append(args, "--listen", address, "--to-tcp", p.target.Addr().String())
	}
	t.Cleanup(func() { p.target.Close() })
	require.NoError(t, p.target.(interface{ SetDeadline(time.Time) error }).SetDeadline(time.Now().Add(time.Minute)))

	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, args...)
	cmd.Stderr = &p.stderr
	require.NoError(t, cmd.Start())
	p.process = cmd.Process
	go func() {
		defer close(p.done)
		_ = cmd.Wait() // the tests check the exit code
		p.code = cmd.ProcessState.ExitCode()
	}()
	t.Cleanup(func() { <-p.done })
	return p
}

var allClients = []clientKind{fromTCP, fromRDMA, fromPlain}

// forEach runs test in parallel for each of kinds.
func forEach(t *testing.T, kinds []clientKind, test func(*testing.T, clientKind)) {
	for _, clients := range kinds {
		t.Run(string(clients), func(t *testing.T) {
			t.Parallel()
			test(t, clients)
		})
	}
}

func (p *proxyProcess) signal(s syscall.Signal) { require.NoError(p.t, p.process.Signal(s)) }

func (p *proxyProcess) dial() (net.Conn, error) {
	if p.clients == fromRDMA {
		return conn.Dial("iwarp", p.address())
	}
	return net.Dial("tcp", p.address())
}

// A halfCloser is a TCP or an RDMA connection.
type halfCloser interface {
	net.Conn
	CloseWrite() error
}

func (p *proxyProcess) opened(c net.Conn, err error) halfCloser {
	require.NoError(p.t, err)
	p.t.Cleanup(func() { reset(c) })
	require.NoError(p.t, c.SetDeadline(time.Now().Add(time.Minute)))
	return c.(halfCloser)
}

func (p *proxyProcess) connect() (client, server halfCloser) {
	return p.opened(p.dial()), p.opened(p.target.Accept())
}

// sendAndEnd writes data in the background, and then ends that direction.
func sendAndEnd(t *testing.T, c halfCloser, data []byte) (wait func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		_, err := c.Write(data)
		assert.NoError(t, err)
		assert.NoError(t, c.CloseWrite())
	}()
	return func() { <-done }
}

func TestProxyDrainsOnSIGTERM(t *testing.T) {
	t.Parallel()
	forEach(t, allClients, func(t *testing.T, clients clientKind) {
		p := startProxyProcess(t, clients, "--drain-timeout", "10m")
		client, server := p.connect()
		request, reply := conntest.Bytes(1, 2<<20), conntest.Bytes(2, 2<<20)
		sent := sendAndEnd(t, client, request)
		p.signal(syscall.SIGTERM)
		p.waitForStderr("draining for up to 10m0s, .*connections open: 1\n")

		// The proxy listens no more, so a successor can have the port while the connection carries on.
		require.Eventually(t, func() bool {
			l, err := net.Listen("tcp", p.address())
			return err == nil && l.Close() == nil
		}, time.Minute, time.Millisecond)

		conntest.RequireStream(t, server, request)
		sent()
		sent = sendAndEnd(t, server, reply)
		conntest.RequireStream(t, client, reply)
		sent()
		p.exits(exitOK).waitForStderr("drained in ")
	})
}

// The clients connect while the process is stopped, so they are in the kernel's accept queue
// when it gets the signal.
func TestProxyDrainsItsAcceptQueue(t *testing.T) {
	t.Parallel()
	forEach(t, []clientKind{fromTCP, fromPlain}, testAcceptQueue)
}

func testAcceptQueue(t *testing.T, kind clientKind) {
	p := startProxyProcess(t, kind, "--drain-timeout", "10m")
	p.address()
	p.signal(syscall.SIGSTOP)
	clients := make([]halfCloser, 32)
	for i := range clients {
		clients[i] = p.opened(p.dial())
		sendAndEnd(t, clients[i], []byte{byte(i)})()
	}
	p.signal(syscall.SIGTERM)
	p.signal(syscall.SIGCONT)

	for range clients {
		server := p.opened(p.target.Accept())
		request, err := io.ReadAll(server)
		require.NoError(t, err)
		sendAndEnd(t, server, request)()
	}
	for i, client := range clients {
		conntest.RequireStream(t, client, []byte{byte(i)})
	}
	p.exits(exitOK)
}

func TestProxyResetsWhatDoesNotDrain(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		drainTimeout  string
		first, second syscall.Signal
		code          int
		says          string
	}{
		"limit":         {"10ms", syscall.SIGTERM, 0, exitFailure, "10ms has passed; connections reset: 1\n"},
		"second signal": {"10m", syscall.SIGTERM, syscall.SIGTERM, exitInterrupted, "draining; connections reset: 1\n"},
		"SIGINT":        {"10m", syscall.SIGINT, 0, exitOK, ""},
		"SIGKILL":       {"10m", syscall.SIGKILL, 0, -1, ""},
		"no drain":      {"0", syscall.SIGTERM, 0, exitOK, ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			forEach(t, allClients, func(t *testing.T, clients clientKind) {
				p := startProxyProcess(t, clients, "--drain-timeout", test.drainTimeout)
				client, server := p.connect()
				_, err := io.WriteString(client, "x")
				require.NoError(t, err)
				_, err = io.ReadFull(server, make([]byte, 1))
				require.NoError(t, err)
				p.signal(test.first)
				if test.second != 0 {
					p.waitForStderr("draining for")
					p.signal(test.second)
				}
				require.Contains(t, p.exits(test.code).stderr.String(), test.says)
				requireReset(t, client)
				requireReset(t, server)
			})
		})
	}
}
