//go:build lab

package conn_test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
)

// These tests stop and end real processes. Those of close_test.go check the exact
// times, in virtual time. Here a bound only separates a prompt return from
// one that has waited for the failure timeout, or for each connection in turn.

// A closeCase says how two processes connect, and what the second one does.
type closeCase struct {
	// Network is "tcp", a network of package conn, or "multipath" for software iWARP
	// and software RoCE together.
	Network string
	Backend provider.Backend
	Address string
	Source  netip.Addr // for "multipath"
	Timeout time.Duration
	TLS     bool

	Clients int // for the role "clients"

	// For the role "writer".
	Size    int
	Reading bool // another goroutine is blocked in Read
	Flush   bool // it flushes, so that Close finds the connection idle
}

func (c closeCase) listen(t *testing.T) net.Listener {
	if c.Network == "tcp" {
		l, err := net.Listen("tcp", c.Address)
		require.NoError(t, err)
		t.Cleanup(func() { l.Close() })
		return l
	}
	s := conntest.Setup{Network: c.Network, Address: c.Address}
	s.Listen = conn.ListenConfig{Backend: c.Backend, FailureTimeout: c.Timeout, SoftwareRoCE: true}
	if c.Network == "multipath" {
		s.Network = "rdma"
	}
	return s.Listener(t)
}

func (c closeCase) dial(ctx context.Context) (net.Conn, error) {
	d := conn.Dialer{Backend: c.Backend, FailureTimeout: c.Timeout}
	switch c.Network {
	case "tcp":
		return new(net.Dialer).DialContext(ctx, "tcp", c.Address)
	case "multipath":
		paths, err := (&pathsel.Config{Probe: pathsel.ProbeNothing}).Enumerate(ctx, "rdma", c.Address)
		if err != nil {
			return nil, err
		}
		paths = slices.DeleteFunc(paths, func(p provider.Path) bool { return p.Local != c.Source })
		if len(paths) != 2 {
			return nil, fmt.Errorf("there are %d paths, not 2", len(paths))
		}
		d.Paths = pathsel.Use(paths...)
		return d.DialContext(ctx, "rdma", c.Address)
	}
	return d.DialContext(ctx, c.Network, c.Address)
}

// spawn starts a process in one of the roles of playCloseRole.
func (c closeCase) spawn(t *testing.T, m lab.Machine, role string) *lab.Process {
	text, err := json.Marshal(c)
	require.NoError(t, err)
	return m.Spawn(t, role, lab.Env("CASE", string(text)))
}

// playCloseRole reports whether this process has a role, and if so has played it. Each
// role prints "ready", and then waits for its input.
func playCloseRole(t *testing.T) bool {
	if lab.Role() == "" {
		return false
	}
	var c closeCase
	require.NoError(t, json.Unmarshal([]byte(os.Getenv("CASE")), &c))
	ready := func() {
		fmt.Println("ready")
		bufio.NewScanner(os.Stdin).Scan()
	}
	switch lab.Role() {
	case "server":
		serveHTTP(t, c.listen(t), c.TLS)
		ready()
	case "clients":
		var clients errgroup.Group
		for range c.Clients {
			clients.Go(func() error {
				_, err := newWebClient(c.dial, c.TLS)
				return err
			})
		}
		require.NoError(t, clients.Wait())
		ready()
	case "writer":
		c.writeCloseAndExit(t, ready)
	}
	return true
}

func (c closeCase) writeCloseAndExit(t *testing.T, ready func()) {
	raw, err := c.dial(t.Context())
	require.NoError(t, err)
	stream := raw
	if c.TLS {
		client := tls.Client(raw, anyServer)
		require.NoError(t, client.Handshake())
		stream = client
	}
	if c.Reading {
		go func() { _, _ = io.Copy(io.Discard, stream) }() // Close ends it
	}
	ready()
	_, err = stream.Write(conntest.Bytes(1, c.Size))
	require.NoError(t, err)
	if ours, ok := raw.(*conn.Conn); ok && c.Flush {
		require.NoError(t, ours.Flush(t.Context()))
	}
	require.NoError(t, stream.Close())
	os.Exit(0)
}

// startWriter connects a process on m that will write, close and exit. The result tells
// it to begin, and checks what arrives. It pauses before each read.
func (c closeCase) startWriter(t *testing.T, m lab.Machine) func(pause time.Duration) error {
	l := c.listen(t)
	writer := c.spawn(t, m, "writer")
	stream, err := l.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { stream.Close() })
	if c.TLS {
		stream = tls.Server(stream, selfSigned(t))
		require.NoError(t, stream.(*tls.Conn).Handshake())
	}
	// TCP itself loses data if the writer exits with input that it has not read.
	if c.Network != "tcp" {
		_, err = stream.Write([]byte("perhaps never read"))
		require.NoError(t, err)
	}
	writer.WaitFor("ready")
	return func(pause time.Duration) error {
		writer.CloseInput()
		var got bytes.Buffer
		var err error
		for err == nil {
			time.Sleep(pause)
			_, err = io.CopyN(&got, stream, 128<<10)
		}
		if err != io.EOF || !bytes.Equal(got.Bytes(), conntest.Bytes(1, c.Size)) {
			return fmt.Errorf("%d of %d bytes arrived, and then: %w", got.Len(), c.Size, err)
		}
		return writer.Exit(lab.Patience)
	}
}

// eachSoftwareNetwork runs test in a namespace of its own for TCP, which is the control,
// and for each kind of software connection.
func eachSoftwareNetwork(t *testing.T, test func(t *testing.T, c closeCase)) {
	if playCloseRole(t) {
		return
	}
	t.Parallel()
	for _, network := range []string{"tcp", "iwarp", "roce", "multipath"} {
		t.Run(network, func(t *testing.T) {
			t.Parallel()
			if lab.Isolate(t) {
				test(t, closeCase{Network: network, Backend: provider.Software})
			}
		})
	}
}

// link gives c the far address of a new link, whose round trip is 20 ms.
func (c *closeCase) link(t *testing.T) *lab.Link {
	link := lab.NewLink(t, lab.Shape{RoundTrip: 20 * time.Millisecond})
	c.Address = netip.AddrPortFrom(link.Far, 7471).String()
	c.Source = link.Near
	return link
}

// checkHTTPTimeout checks a timeout of 300 ms, after silence has made the server silent.
func (c closeCase) checkHTTPTimeout(t *testing.T, m lab.Machine, silence func(server *lab.Process)) {
	server := c.spawn(t, m, "server")
	server.WaitFor("ready")
	client, err := newWebClient(c.dial, c.TLS)
	require.NoError(t, err)
	silence(server)
	took := client.timeOut(t, "/", 300*time.Millisecond)
	t.Logf("with TLS %v, the request returned after %v", c.TLS, took)
	assert.Less(t, took, 3*time.Second)
	server.Kill()
}

func stopProcess(p *lab.Process) { p.Signal("STOP") }

func TestLabCloseInAnHTTPTimeout(t *testing.T) {
	eachSoftwareNetwork(t, func(t *testing.T, c closeCase) {
		c.Timeout = 6 * time.Second
		for _, c.TLS = range []bool{false, true} {
			c.link(t)
			c.checkHTTPTimeout(t, lab.Host, stopProcess)
			link := c.link(t)
			var restore func()
			c.checkHTTPTimeout(t, lab.Host, func(*lab.Process) { restore = link.Cut() })
			restore()
		}
	})
}

func TestLabCloseInAShutdown(t *testing.T) {
	eachSoftwareNetwork(t, func(t *testing.T, c closeCase) {
		for _, test := range []struct {
			clients      int
			stopped, tls bool
			limit        time.Duration
		}{
			{3, true, false, 3 * time.Second},
			{200, false, false, 3 * time.Second},
			{40, true, true, 5 * time.Second},
			{50, false, true, 5 * time.Second},
		} {
			c.Clients, c.TLS = test.clients, test.tls
			link := c.link(t)
			server := serveHTTP(t, c.listen(t), c.TLS)
			clients := c.spawn(t, lab.Host, "clients")
			clients.WaitFor("ready")
			time.Sleep(200 * time.Millisecond) // the last responses are acknowledged
			if test.stopped {
				stopProcess(clients)
			} else if test.tls {
				link.Set(lab.Shape{RoundTrip: 200 * time.Millisecond}) // waiting for each would take 10 s
			}
			start := time.Now()
			require.NoError(t, server.Shutdown(t.Context()))
			took := time.Since(start)
			t.Logf("%+v: Shutdown took %v", test, took)
			assert.Less(t, took, test.limit)
			clients.Kill()
		}
	})
}

func TestLabCloseAndExit(t *testing.T) {
	const roundTrip = 20 * time.Millisecond
	clean, lossy := lab.Shape{RoundTrip: roundTrip}, lab.Shape{RoundTrip: roundTrip, LossPercent: 5}
	slow := lab.Shape{RoundTrip: roundTrip, BitsPerSecond: 400e3}
	eachSoftwareNetwork(t, func(t *testing.T, base closeCase) {
		var runs []func()
		for name, test := range map[string]struct {
			shape lab.Shape
			closeCase
			pause time.Duration
		}{
			// Close has to wait for longer than the failure timeout.
			"slow":                {slow, closeCase{Size: 220 << 10, Timeout: 4 * time.Second}, 0},
			"slow, TLS, reading":  {slow, closeCase{Size: 150 << 10, TLS: true, Reading: true}, 0},
			"lossy":               {lossy, closeCase{Size: 300 << 10}, 0},
			"lossy, TLS, reading": {lossy, closeCase{Size: 300 << 10, TLS: true, Reading: true}, 0},
			"lossy, short":        {lossy, closeCase{Size: 1000, Reading: true}, 0},
			"slow reader":         {clean, closeCase{Size: 640 << 10, Reading: true}, 500 * time.Millisecond},
			"idle":                {clean, closeCase{Size: 1000, Flush: true}, 0},
		} {
			c := test.closeCase
			c.Network, c.Backend = base.Network, base.Backend
			link := c.link(t)
			run := c.startWriter(t, lab.Host)
			link.Set(test.shape)
			runs = append(runs, func() { assert.NoError(t, run(test.pause), name) })
		}
		var running sync.WaitGroup
		for _, run := range runs {
			running.Go(run)
		}
		running.Wait()
	})
}

// Only on iWARP does an endpoint's work finish before it has arrived.
func TestLabCloseOfAnIWARPEndpoint(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	const timeout, size = 2 * time.Second, 160 << 10
	link := lab.NewLink(t, lab.Shape{RoundTrip: 20 * time.Millisecond})
	s := labSoftwareIWARP.setup(netip.AddrPortFrom(link.Far, 0))
	s.Dialer.FailureTimeout = timeout
	test := newEndpointTest(t, s)
	idle, idlePeer := test.pair()
	test.sendAndReceive(idle, idlePeer)
	busy, busyPeer := test.pairWith(conn.EndpointConfig{}, conn.EndpointConfig{ReceiveSize: size})
	data := conntest.Bytes(1, size)
	require.NoError(t, busy.Send(t.Context(), data)) // it opens TCP's buffer
	_, err := busyPeer.Receive(t.Context(), make([]byte, size))
	require.NoError(t, err)

	link.Set(lab.Shape{RoundTrip: 20 * time.Millisecond, BitsPerSecond: 400e3})
	require.NoError(t, busy.Send(t.Context(), data))
	start := time.Now()
	require.NoError(t, busy.Close())
	t.Logf("Close took %v", time.Since(start))
	link.Set(lab.Shape{RoundTrip: 20 * time.Millisecond})
	defer link.Cut()()
	require.NoError(t, idle.Close())
	got := make([]byte, size)
	_, err = busyPeer.Receive(t.Context(), got)
	require.NoError(t, err)
	require.True(t, bytes.Equal(data, got))
}

func TestLabCloseOnDevices(t *testing.T) {
	if playCloseRole(t) || !lab.InGuest(t, 2) {
		return
	}
	here, there := lab.Guest(t, 2), lab.Guest(t, 1)
	eachLabDevice(t, func(t *testing.T, b labBackend) {
		on := func(m lab.Machine, c closeCase) closeCase {
			c.Network, c.Backend = b.rail.Network(), b.backend
			c.Address = netip.AddrPortFrom(m.Addr(b.rail), lab.Port(t)).String()
			return c
		}
		assert.NoError(t, on(here, closeCase{Size: 200 << 10, Reading: true}).startWriter(t, there)(0))
		assert.NoError(t, on(here, closeCase{Size: 1000, Flush: true}).startWriter(t, there)(0))
		var restore func()
		on(there, closeCase{}).checkHTTPTimeout(t, there, func(*lab.Process) { restore = there.Cut(t, b.rail) })
		restore()
	})
}
