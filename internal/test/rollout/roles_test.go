//go:build lab

package rollout

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net"
	"os"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// A version is how a process dials or listens. Nothing else differs between versions.
type version string

const (
	oldVersion version = "net"
	newVersion version = "conn"
	// rdmaOnly is package conn without PlainTCP.
	rdmaOnly version = "rdma-only"
)

// setsUpgrade says whether the new version of this process sets Upgrade.
var setsUpgrade = os.Getenv("UPGRADE") == "true"

func (v version) listen(ctx context.Context, address string) (net.Listener, error) {
	switch v {
	case oldVersion:
		return net.Listen("tcp", address)
	case rdmaOnly:
		return conn.Listen("rdma", address)
	}
	lc := conn.ListenConfig{PlainTCP: true, Upgrade: setsUpgrade}
	return lc.Listen(ctx, "rdma", address)
}

func (v version) dial(ctx context.Context, address string) (net.Conn, error) {
	switch v {
	case oldVersion:
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	case rdmaOnly:
		return new(conn.Dialer).DialContext(ctx, "rdma", address)
	}
	d := conn.Dialer{PlainTCP: true, Upgrade: setsUpgrade}
	return d.DialContext(ctx, "rdma", address)
}

// networkOf returns "net" for a connection of package net, and otherwise "tcp" or "iwarp".
func networkOf(c net.Conn) string {
	if ours, ok := c.(*conn.Conn); ok {
		return ours.Info().Network
	}
	return "net"
}

func TestMain(m *testing.M) {
	v, p := version(os.Getenv("VERSION")), protocols[os.Getenv("PROTOCOL")]
	switch lab.Role() {
	case "server":
		runServer(v, p)
	case "client":
		runClient(v, p)
	default:
		m.Run()
	}
}

// runServer begins to drain at a line of input, and stops at the end of the input.
func runServer(v version, p protocol) {
	number := must(strconv.Atoi(os.Getenv("NUMBER")))
	l := must(v.listen(context.Background(), os.Getenv("ADDRESS")))
	var draining atomic.Bool
	stop := p.serve(countingListener{l}, func(c net.Conn, text string) reply {
		counted := c.(*countingConn)
		return reply{
			Text:     text,
			Server:   number,
			Network:  networkOf(counted.Conn),
			Received: counted.read.Load(),
			Draining: draining.Load(),
		}
	})
	fmt.Println("listening")
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		draining.Store(true)
		fmt.Println("draining")
	}
	check(stop())
}

// runClient prints a report for each line of input, after a round, and a last one at the end of the input.
func runClient(v version, p protocol) {
	l := startLoad(
		&caller{version: v, protocol: p, requestsPerConn: 1},
		&caller{version: v, protocol: p, requestsPerConn: 1},
		&caller{version: v, protocol: p, requestsPerConn: 20},
	)
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		fmt.Printf("report %s\n", must(json.Marshal(l.round())))
	}
	fmt.Printf("report %s\n", must(json.Marshal(l.stop())))
}

// A countingConn counts what the application reads and writes. If the server has read
// what the client has written, the library has added no byte and lost none.
type countingConn struct {
	net.Conn
	read, written atomic.Int64
}

func (c *countingConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	c.read.Add(int64(n))
	return n, err
}

// Write counts first, since the reply may arrive before it returns.
func (c *countingConn) Write(b []byte) (int, error) {
	c.written.Add(int64(len(b)))
	return c.Conn.Write(b)
}

type countingListener struct{ net.Listener }

func (l countingListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &countingConn{Conn: c}, nil
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
