package conn_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func Example() {
	l, err := conn.Listen("rdma", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	go func() {
		c, err := l.Accept()
		if err != nil {
			log.Fatal(err)
		}
		defer c.Close()
		fmt.Fprintln(c, "hello over RDMA")
	}()

	c, err := conn.Dial("rdma", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	if _, err := io.Copy(os.Stdout, c); err != nil {
		log.Fatal(err)
	}
	// Output: hello over RDMA
}

// Info reports which provider a connection uses, and why it uses none of the others.
func ExampleConn_Info() {
	c, err := conn.Dial("rdma", "storage:7471")
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	info := c.(*conn.Conn).Info()
	fmt.Println(info.Network, info.Backend, "notices a dead peer within", info.DetectionTime)
	for _, other := range info.Others {
		fmt.Println("not", other)
	}
}

// This dialer fails rather than fall back to software.
func ExampleDialer() {
	d := conn.Dialer{
		Backend:        provider.Adapter,
		Class:          qos.LowLatency,
		FailureTimeout: 2 * time.Second,
	}
	c, err := d.DialContext(context.Background(), "rdma", "storage:7471")
	switch {
	case errors.Is(err, conn.ErrNoDevice):
		log.Fatal("this host lacks something: ", err)
	case errors.Is(err, conn.ErrNoListener):
		log.Fatal("the host is up and the service is not: ", err)
	case err != nil:
		log.Fatal(err)
	}
	defer c.Close()
}

func ExampleDialer_timers() {
	d := conn.Dialer{Timers: qos.Timers{
		CM: qos.CMTimers{ResolveTimeout: 500 * time.Millisecond},
		QP: qos.QPTimers{AckTimeout: qos.Timeout(14), Retries: 6}, // 7 tries of 67 ms
	}}
	c, err := d.Dial("rdma", "storage:7471")
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	for _, setting := range c.(*conn.Conn).Info().Unapplied {
		log.Print(setting)
	}
}

func ExampleDialer_HTTPDialer() {
	l, err := conn.Listen("rdma", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "you asked for", r.URL.Path)
	})}
	go server.Serve(l) //nolint:errcheck // it ends with Close
	defer server.Close()

	var d conn.Dialer
	client := &http.Client{Transport: &http.Transport{DialContext: d.HTTPDialer("rdma")}}
	defer client.CloseIdleConnections()
	resp, err := client.Get("http://" + l.Addr().String() + "/status")
	if err != nil {
		log.Fatal(err)
	}
	defer resp.Body.Close()
	if _, err := io.Copy(os.Stdout, resp.Body); err != nil {
		log.Fatal(err)
	}
	// Output: you asked for /status
}

func ExampleListener_Bindings() {
	l, err := conn.Listen("rdma", ":7471")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	for _, b := range l.(*conn.Listener).Bindings() {
		fmt.Println(b)
	}
}
