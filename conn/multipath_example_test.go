package conn_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// echoOn serves one connection on a simulated host, until stop is called.
func echoOn(h *simfabric.Host) (stop func() error) {
	lc := conn.ListenConfig{Providers: h.Providers()}
	l, err := lc.Listen(context.Background(), "rdma", ":7471")
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		if c, err := l.Accept(); err == nil {
			defer c.Close()
			_, _ = io.Copy(c, c)
		}
	}()
	return l.Close
}

func echoed(c net.Conn, text string) string {
	if _, err := io.WriteString(c, text); err != nil {
		log.Fatal(err)
	}
	answer := make([]byte, len(text))
	if _, err := io.ReadFull(c, answer); err != nil {
		log.Fatal(err)
	}
	return string(answer)
}

// A connection survives the loss of a cable.
func ExampleDialer_survive() {
	fabric, a, b := simfabric.Pair(simfabric.Config{}, 2)
	defer fabric.Close()
	defer echoOn(b)() //nolint:errcheck // the example is over

	d := conn.Dialer{Paths: pathsel.Require(qos.Requirements{Survive: qos.Port})}
	d.Providers = a.Providers() // a real program leaves this out
	c, err := d.Dial("rdma", "10.1.0.2:7471")
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	for _, port := range a.Ports() {
		if port.Addr() == c.(*conn.Conn).Info().Path.Local {
			port.Link().Cut()
			break
		}
	}
	fmt.Println(echoed(c, "still here"))
	// Output: still here
}

// A program learns that its connection has lost its redundancy.
func ExamplePathEvent() {
	fabric, a, b := simfabric.Pair(simfabric.Config{}, 2)
	defer fabric.Close()
	defer echoOn(b)() //nolint:errcheck // the example is over

	d := conn.Dialer{Providers: a.Providers(), Paths: pathsel.Require(qos.Requirements{Survive: qos.Device})}
	lost := make(chan conn.PathInfo, 1)
	d.Trace = &conn.Trace{PathChanged: func(e conn.PathEvent) {
		if p := e.Paths[e.Index]; p.State == conn.PathDown && !e.Redundant {
			select {
			case lost <- p:
			default:
			}
		}
	}}
	c, err := d.Dial("rdma", "10.1.0.2:7471")
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	a.Port(1).Device().Remove()
	p := <-lost
	fmt.Println(p.Path.Device, "is", p.State)
	fmt.Println(echoed(c, "still here"))
	// Output:
	// sim1 is down
	// still here
}
