package conn_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http/httptrace"
	"net/netip"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

// A function that only checks the address guards every kind of connection.
func ExampleDialer_control() {
	errLoopback := errors.New("this host's own services are out of bounds")
	d := conn.Dialer{Control: func(_, address string, _ syscall.RawConn) error {
		if netip.MustParseAddrPort(address).Addr().IsLoopback() {
			return errLoopback
		}
		return nil
	}}
	_, err := d.Dial("rdma", "127.0.0.1:7471")
	fmt.Println(errors.Is(err, errLoopback))
	// Output: true
}

// This dialer tunes its TCP sockets, and still uses adapters, which have none.
func ExampleHasSocket() {
	tune := func(uintptr) { /* set options with syscall.SetsockoptInt */ }
	d := conn.Dialer{Control: func(_, _ string, c syscall.RawConn) error {
		if !conn.HasSocket(c) {
			return nil
		}
		return c.Control(tune)
	}}
	c, err := d.Dial("rdma", "storage:7471")
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
}

// The settings and the hooks are those that a net.Dialer has.
func ExampleDialer_DialStream() {
	l, err := conn.Listen("rdma4", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()

	ctx := httptrace.WithClientTrace(context.Background(), &httptrace.ClientTrace{
		ConnectDone: func(network, _ string, err error) { fmt.Println("dialed", network, "with the error", err) },
	})
	d := conn.Dialer{Timeout: 30 * time.Second}
	c, err := d.DialStream(ctx, "iwarp4", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Println(c.Info().Network)
	// Output:
	// dialed iwarp4 with the error <nil>
	// iwarp
}
