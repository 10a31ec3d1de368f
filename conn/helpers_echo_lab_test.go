//go:build lab

package conn_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// An echoPeer is a process in guest 1 that echoes streams, and reports on them.
type echoPeer struct {
	lab.Machine
	process *lab.Process
}

// An echoRequest tells an echoPeer to listen on a port of all its addresses.
type echoRequest struct {
	Port           uint16
	FailureTimeout time.Duration
	Class          qos.Class
}

// An echoReport is what an echoPeer knows of a connection when that ends.
type echoReport struct {
	Class                   qos.Class
	ClassApplied            bool
	Timers                  qos.Timers
	SuggestedAckTimeout     time.Duration
	PeerLost, DeviceRemoved bool
	Err                     string
	Lifetime                time.Duration
}

// withEchoPeer runs test in guest 2, with an echoPeer.
func withEchoPeer(t *testing.T, test func(here lab.Machine, peer echoPeer), options ...lab.Option) {
	if lab.Role() == "echo" {
		serveEchoRequests(t)
		return
	}
	here, there := lab.Guest(t, 2), lab.Guest(t, 1)
	if here.Enter(t, options...) {
		test(here, echoPeer{there, there.Spawn(t, "echo")})
	}
}

// serveEchoRequests is the echoPeer's process. It reads requests from standard input.
func serveEchoRequests(t *testing.T) {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var request echoRequest
		require.NoError(t, json.Unmarshal(lines.Bytes(), &request))
		lc := conn.ListenConfig{FailureTimeout: request.FailureTimeout, Class: request.Class}
		l := conntest.Setup{Network: "rdma", Address: fmt.Sprint(":", request.Port), Listen: lc}.Listener(t)
		go serveEchoes(l, func(c *conn.Conn, began time.Time, err error) {
			info := c.Info()
			report, _ := json.Marshal(echoReport{
				info.Class, info.ClassApplied, info.Timers, info.SuggestedAckTimeout,
				errors.Is(err, conn.ErrPeerLost), errors.Is(err, conn.ErrDeviceRemoved), fmt.Sprint(err),
				time.Since(began),
			})
			fmt.Printf("ended %v %v %s\n", c.RemoteAddr(), c.LocalAddr(), report)
		})
		fmt.Println("listening on", request.Port)
	}
}

// serveEchoes echoes l's connections, and calls ended when each one ends.
func serveEchoes(l net.Listener, ended func(c *conn.Conn, began time.Time, err error)) {
	for {
		c, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer c.Close()
			began := time.Now()
			_, err := io.Copy(c, c)
			ended(c.(*conn.Conn), began, err)
		}()
	}
}

// listen has the peer listen on a new port, which it returns.
func (p echoPeer) listen(t *testing.T, request echoRequest) uint16 {
	request.Port = lab.Port(t)
	line, err := json.Marshal(request)
	require.NoError(t, err)
	p.process.Send(string(line))
	p.process.WaitFor(fmt.Sprint("^listening on ", request.Port))
	return request.Port
}

func (p echoPeer) address(b labBackend, port uint16) string {
	return netip.AddrPortFrom(p.Addr(b.rail), port).String()
}

// dial connects to the peer through the device of b.
func (p echoPeer) dial(t *testing.T, b labBackend, port uint16, d conn.Dialer) *conn.Conn {
	t.Helper()
	d.Backend = provider.Adapter
	c, err := d.Dial(b.rail.Network(), p.address(b, port))
	require.NoError(t, err)
	t.Cleanup(c.(*conn.Conn).Abort)
	return b.checked(t, c.(*conn.Conn))
}

// report waits for the peer's end of c to end.
func (p echoPeer) report(t *testing.T, c net.Conn) (r echoReport) {
	t.Helper()
	prefix := fmt.Appendf(nil, "ended %v %v ", c.LocalAddr(), c.RemoteAddr())
	deadline := time.Now().Add(lab.Patience / 2)
	for {
		if _, rest, ok := bytes.Cut([]byte(p.process.Output()), prefix); ok {
			require.NoError(t, json.NewDecoder(bytes.NewReader(rest)).Decode(&r))
			return r
		}
		require.True(t, time.Now().Before(deadline), "the peer's end is still open")
		time.Sleep(20 * time.Millisecond)
	}
}

func requireEchoes(t *testing.T, c net.Conn, size int) {
	t.Helper()
	require.NoError(t, conntest.Echo(c, conntest.Bytes(byte(size), size)))
}

// A streamEnd is how and when a connection ended.
type streamEnd struct {
	err error
	at  time.Time
}

// awaitEnd reads from an idle connection, or echoes over a busy one, until it ends.
func awaitEnd(c net.Conn, busy bool) <-chan streamEnd {
	ended := make(chan streamEnd, 1)
	go func() {
		var err error
		if busy {
			data := conntest.Bytes(1, 100_000)
			for err == nil {
				err = conntest.Echo(c, data)
			}
		} else {
			_, err = c.Read(make([]byte, 1))
		}
		ended <- streamEnd{err, time.Now()}
	}()
	return ended
}
