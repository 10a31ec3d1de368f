//go:build linux

package shm_test

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
)

// The tests here run themselves again as the peer.

// on returns a Setup whose failure timeout is too long to end anything that a test waits for.
func on(network string) conntest.Setup {
	return conntest.Setup{
		Network: network, Address: "127.0.0.1:0",
		Listen: conn.ListenConfig{FailureTimeout: time.Minute}, Dialer: conn.Dialer{FailureTimeout: time.Minute},
	}
}

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Second)
	t.Cleanup(cancel)
	return ctx
}

func spawn(t *testing.T, role string, options ...lab.Option) *lab.Process {
	// The race detector would otherwise wait for a second at the exit.
	return lab.Host.Spawn(t, role, append(options, lab.Wrap("env GORACE=atexit_sleep_ms=0"))...)
}

// finish lets a peer end, and checks that its own checks have passed.
func finish(p *lab.Process) {
	p.CloseInput()
	p.Wait()
}

var input = bufio.NewScanner(os.Stdin)

func dial(t *testing.T, s conntest.Setup, address string) *conn.Conn {
	c, err := s.Dialer.DialStream(bounded(t), s.Network, address)
	require.NoError(t, err)
	t.Cleanup(c.Abort)
	return c
}

func TestStreamsBetweenProcesses(t *testing.T) {
	s := on("shm")
	if lab.Role() == "relay" {
		serveRelays(t, s)
		return
	}
	t.Parallel()
	relay := spawn(t, "relay")
	s.Relay = func(listener net.Addr) string {
		relay.Send(listener.String())
		return relay.WaitFor(`^relay at (\S+)`)[1]
	}
	conntest.RunRelayed(t, s)
	finish(relay)
}

// serveRelays relays one stream to each address of its input.
func serveRelays(t *testing.T, s conntest.Setup) {
	var copies sync.WaitGroup
	defer copies.Wait()
	for input.Scan() {
		l, back := s.Listener(t), dial(t, s, input.Text())
		fmt.Println("relay at", l.Addr())
		front := conntest.Accept(t, l)
		require.NoError(t, l.Close())
		for from, to := range map[*conn.Conn]*conn.Conn{front: back, back: front} {
			copies.Go(func() {
				_, _ = io.Copy(to, from) // the two ends check what arrives
				_ = to.CloseWrite()
			})
		}
	}
}

func TestSoakBetweenProcesses(t *testing.T) {
	soak := conntest.Soak{Cycles: testsize.Count(400), Setup: func() conntest.Setup { return on("shm") }}
	if lab.Role() == "server" {
		soak.Serve(t, func(s conntest.SoakServer) {
			fmt.Println("serving", s.Streams, s.Endpoints)
			input.Scan()
		})
	} else {
		server := spawn(t, "server")
		addresses := server.WaitFor(`^serving (\S+) (\S+)`)
		soak.Server = &conntest.SoakServer{Streams: addresses[1], Endpoints: addresses[2]}
		soak.Run(t)
		finish(server)
	}
	require.Eventually(t, func() bool {
		maps, err := os.ReadFile("/proc/self/maps")
		return err == nil && !strings.Contains(string(maps), "memfd:rdmaconn")
	}, time.Minute, time.Millisecond, "a mapping is left")
}

// acceptEndpoint prints the address of a listener, and accepts its first request.
func acceptEndpoint(t *testing.T, cfg conn.EndpointConfig) *conn.Endpoint {
	s := on("shm")
	l, err := s.Listen.ListenEndpoint(t.Context(), s.Network, s.Address)
	require.NoError(t, err)
	defer l.Close()
	fmt.Println("endpoint at", l.Addr())
	req, err := l.Next(bounded(t))
	require.NoError(t, err)
	e, err := req.Accept(bounded(t), cfg)
	require.NoError(t, err)
	t.Cleanup(e.Abort)
	return e
}

func dialEndpoint(t *testing.T, peer *lab.Process) *conn.Endpoint {
	s := on("shm")
	e, err := s.Dialer.DialEndpoint(bounded(t), s.Network, peer.WaitFor(`^endpoint at (\S+)`)[1], conn.EndpointConfig{})
	require.NoError(t, err)
	t.Cleanup(e.Abort)
	return e
}

func TestEndpointsBetweenProcesses(t *testing.T) {
	t.Parallel()
	ctx, data := bounded(t), conntest.Bytes(1, 5<<20) // more than a ring holds
	memory := make([]byte, len(data))
	if lab.Role() == "owner" {
		e := acceptEndpoint(t, conn.EndpointConfig{})
		exposure, err := e.Expose(memory, conn.RemoteRead|conn.RemoteWrite)
		require.NoError(t, err)
		remote, err := binary.Append(nil, binary.BigEndian, exposure.Remote())
		require.NoError(t, err)
		require.NoError(t, e.Send(ctx, remote))
		got, err := e.Do(ctx, conn.Work{Op: conn.OpReceive})
		require.NoError(t, err)
		require.Equal(t, conn.Completion{Op: conn.OpReceive, Immediate: 7, HasImmediate: true}, got)
		require.NoError(t, exposure.Revoke())
		require.NoError(t, e.Send(ctx))
		_, err = e.Receive(ctx)
		require.ErrorIs(t, err, conn.ErrAccess)
		require.True(t, string(data) == string(memory))
		return
	}
	owner := spawn(t, "owner")
	e := dialEndpoint(t, owner)
	var remote conn.Remote
	n, err := e.Receive(ctx, memory)
	require.NoError(t, err)
	_, err = binary.Decode(memory[:n], binary.BigEndian, &remote)
	require.NoError(t, err)
	require.NoError(t, e.Write(ctx, remote, data))
	require.NoError(t, e.Read(ctx, remote, memory))
	require.True(t, string(data) == string(memory))
	_, err = e.Do(ctx, conn.Work{Op: conn.OpSend, Immediate: 7, HasImmediate: true})
	require.NoError(t, err)

	_, err = e.Receive(ctx) // the memory has been revoked
	require.NoError(t, err)
	if err = e.Write(ctx, remote, []byte("too late")); err == nil {
		_, err = e.Receive(ctx)
	}
	require.ErrorIs(t, err, conn.ErrAccess)
	finish(owner)
}

func TestAKilledPeerIsAnErrorAtOnce(t *testing.T) {
	t.Parallel()
	s := on("shm")
	if lab.Role() == "peer" {
		fmt.Println("streams at", s.Listener(t).Addr())
		acceptEndpoint(t, conn.EndpointConfig{})
		acceptEndpoint(t, conn.EndpointConfig{})
		input.Scan()
		return
	}
	peer := spawn(t, "peer")
	address := peer.WaitFor(`^streams at (\S+)`)[1]
	reader, writer, idle := dial(t, s, address), dial(t, s, address), dial(t, s, address)
	receiver, poller := dialEndpoint(t, peer), dialEndpoint(t, peer)
	s.Dialer.BusyPoll = 100 * time.Millisecond
	spinner := dial(t, s, address)

	// The waits end before a failure timeout would.
	ctx := bounded(t)
	deadline, _ := ctx.Deadline()
	var waits sync.WaitGroup
	for name, wait := range map[string]func() (int, error){
		"reader":   func() (int, error) { return reader.Read(make([]byte, 1)) },
		"spinner":  func() (int, error) { return spinner.Read(make([]byte, 1)) },
		"writer":   func() (int, error) { return writer.Write(make([]byte, 8<<20)) },
		"receiver": func() (int, error) { return receiver.Receive(ctx) },
		"poller": func() (n int, err error) {
			for ; err == nil && ctx.Err() == nil; time.Sleep(100 * time.Microsecond) {
				n, err = poller.Poll(make([]conn.Completion, 1))
			}
			return n, err
		},
	} {
		waits.Go(func() {
			_, err := wait()
			assert.ErrorIs(t, err, syscall.ECONNRESET, name)
		})
	}
	for _, c := range []*conn.Conn{reader, writer, idle, spinner} {
		assert.NoError(t, c.SetDeadline(deadline))
	}
	peer.Kill()
	waits.Wait()
	_, err := idle.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

func TestASlowReaderGetsAllThatAnExitedWriterWrote(t *testing.T) {
	t.Parallel()
	s, data := on("shm"), conntest.Bytes(1, 200_000)
	if lab.Role() == "writer" {
		c := dial(t, s, os.Getenv("ADDRESS"))
		require.NoError(t, conntest.WriteInPieces(c, data, 3000))
		require.NoError(t, c.Close())
		return
	}
	l := s.Listener(t)
	spawn(t, "writer", lab.Env("ADDRESS", l.Addr())).Wait()
	conntest.RequireStream(t, conntest.Accept(t, l), data)
}

// stop returns once every thread of p has stopped.
func stop(t *testing.T, p *lab.Process, pid string) {
	p.Signal("STOP")
	require.Eventually(t, func() bool {
		threads, _ := filepath.Glob("/proc/" + pid + "/task/*/stat")
		return !slices.ContainsFunc(threads, func(path string) bool {
			stat, _ := os.ReadFile(path) // a thread that has gone is not listed next time
			return !strings.Contains(string(stat), ") T ")
		})
	}, time.Minute, time.Millisecond)
}

// Software iWARP is the control.
func TestAStoppedPeerIsNotDead(t *testing.T) {
	t.Parallel()
	for _, network := range []string{"iwarp", "shm"} {
		t.Run(network, func(t *testing.T) {
			t.Parallel()
			checkStoppedPeer(t, on(network))
		})
	}
}

func checkStoppedPeer(t *testing.T, s conntest.Setup) {
	const failureTimeout = 2 * time.Second
	short, long := conntest.Bytes(1, 1000), conntest.Bytes(2, 8<<20)
	switch lab.Role() {
	case "reader":
		l := s.Listener(t)
		fmt.Println("reader", os.Getpid(), l.Addr())
		fromWriter := conntest.Accept(t, l)
		fmt.Println("accepted")
		fromTest := conntest.Accept(t, l)
		fmt.Println("accepted")
		conntest.RequireStream(t, fromWriter, short)
		conntest.RequireStream(t, fromTest, long)
		return
	case "writer":
		s.Dialer.FailureTimeout = failureTimeout
		c := dial(t, s, os.Getenv("ADDRESS"))
		fmt.Println("dialed")
		input.Scan()
		_, err := c.Write(short)
		require.NoError(t, err)
		require.ErrorIs(t, c.Close(), conn.ErrPeerLost, "nothing has proved the delivery")
		return
	}
	reader := spawn(t, "reader")
	at := reader.WaitFor(`^reader (\d+) (\S+)`)
	writer := spawn(t, "writer", lab.Env("ADDRESS", at[2]))
	writer.WaitFor("^dialed")
	reader.WaitFor("^accepted")
	s.Dialer.FailureTimeout = failureTimeout
	c := dial(t, s, at[2])
	reader.WaitFor("^accepted")
	stop(t, reader, at[1])
	pauseEnds := time.Now().Add(failureTimeout * 9 / 8)

	writer.CloseInput() // it writes, closes and exits

	// Flush and a write that does not fit wait.
	first, err := c.Write(long[:1000])
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, c.Flush(ctx), context.DeadlineExceeded)
	require.NoError(t, c.SetWriteDeadline(pauseEnds))
	second, err := c.Write(long[first:])
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	writer.Wait()
	reader.Signal("CONT")
	require.NoError(t, c.SetWriteDeadline(time.Now().Add(time.Minute)))
	_, err = c.Write(long[first+second:])
	require.NoError(t, err)
	require.NoError(t, c.Flush(bounded(t)))
	require.NoError(t, c.Close())
	reader.Wait()
}
