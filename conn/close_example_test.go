package conn_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

// dialSink connects to a server that discards what it is sent.
func dialSink() *conn.Conn {
	l, err := conn.Listen("iwarp", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	go func() {
		defer l.Close()
		if c, err := l.Accept(); err == nil {
			defer c.Close()
			_, _ = io.Copy(io.Discard, c)
		}
	}()
	c, err := conn.Dial("iwarp", l.Addr().String())
	if err != nil {
		log.Panic(err)
	}
	return c.(*conn.Conn)
}

// Flush puts a limit of the caller's on the wait for delivery.
func ExampleConn_Flush() {
	c := dialSink()
	fmt.Fprintln(c, "last words")

	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	if err := c.Flush(ctx); err != nil {
		c.Abort()
		log.Panic(err)
	}
	fmt.Println(c.Close()) // it does not wait
	// Output: <nil>
}

func ExampleConn_SetLinger() {
	c := dialSink()
	if err := c.SetLinger(30); err != nil {
		log.Panic(err)
	}
	fmt.Fprintln(c, "last words")
	fmt.Println(c.Close()) // it waits for at most 30 seconds
	// Output: <nil>
}

// A program calls WaitForCloses last, so that background closes can finish.
func ExampleWaitForCloses() {
	dialSink().Close()

	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	if err := conn.WaitForCloses(ctx); err != nil {
		log.Print(err)
	}
	fmt.Println("ready to exit")
	// Output: ready to exit
}

// A stream over RDMA accepts the options of a TCP connection, and lists those that it
// does not meet.
func ExampleConn_SetKeepAlive() {
	c := dialSink()
	defer c.Close()
	fmt.Println(c.SetKeepAlive(true), c.Info().Unapplied)
	fmt.Println(c.SetKeepAlive(false), c.Info().Unapplied)
	// Output:
	// <nil> []
	// <nil> [KeepAlive is not in force: only a negative Timers.Keepalive turns probes off.]
}
