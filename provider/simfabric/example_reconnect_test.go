package simfabric_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// A Client is the code under test. It sends a line and awaits the answer, and
// starts over on a new connection if the old one is lost.
type Client struct {
	Dialer  conn.Dialer
	Address string
	Dials   int

	conn net.Conn
}

func (c *Client) Call(line string) (answer string, err error) {
	for range 2 {
		if c.conn == nil {
			c.Dials++
			c.conn, err = c.Dialer.Dial("rdma", c.Address)
			if err != nil {
				return "", err
			}
		}
		if _, err = fmt.Fprintln(c.conn, line); err == nil {
			answer, err = bufio.NewReader(c.conn).ReadString('\n')
		}
		if !errors.Is(err, conn.ErrPeerLost) {
			break
		}
		c.conn.Close()
		c.conn = nil
	}
	return answer, err
}

// startEcho runs a server on port 7471 of a host.
func startEcho(h *simfabric.Host) net.Listener {
	lc := conn.ListenConfig{Providers: h.Providers()}
	l, err := lc.Listen(context.Background(), "rdma", ":7471")
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				_, _ = io.Copy(c, c)
			}()
		}
	}()
	return l
}

// This checks that a client gets over its server's crash. In a test, do the same
// inside synctest.Test, where a timeout of any length passes at once.
func Example_reconnect() {
	fabric, a, b := simfabric.Pair(simfabric.Config{}, 1)
	defer fabric.Close()
	defer startEcho(b).Close()

	client := Client{
		Dialer:  conn.Dialer{Providers: a.Providers(), FailureTimeout: time.Second},
		Address: "10.1.0.2:7471",
	}
	answer, err := client.Call("before")
	fmt.Printf("%q %v, dials: %d\n", answer, err, client.Dials)

	b.Restart()
	defer startEcho(b).Close()

	answer, err = client.Call("after")
	fmt.Printf("%q %v, dials: %d\n", answer, err, client.Dials)
	// Output:
	// "before\n" <nil>, dials: 1
	// "after\n" <nil>, dials: 2
}
