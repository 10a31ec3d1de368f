//go:build unix

package conn_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"syscall"

	"github.com/rdmaconn/rdmaconn/conn"
)

// A connection pool can check an idle connection without blocking, as it checks a socket.
func ExampleConn_SyscallConn() {
	reusable := func(c syscall.Conn) bool {
		raw, err := c.SyscallConn()
		if err != nil {
			return false
		}
		var peekErr error
		err = raw.Read(func(fd uintptr) bool {
			_, _, peekErr = syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK)
			return true
		})
		return err == nil && peekErr == syscall.EAGAIN
	}

	l, err := new(conn.ListenConfig).ListenStream(context.Background(), "iwarp", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	defer l.Close()
	c, err := new(conn.Dialer).DialStream(context.Background(), "iwarp", l.Addr().String())
	if err != nil {
		log.Panic(err)
	}
	defer c.Close()
	server, err := l.Accept()
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(reusable(c))

	server.Close()
	_, _ = io.Copy(io.Discard, c) // waits for the end to arrive
	fmt.Println(reusable(c))
	// Output:
	// true
	// false
}
