package conn_test

import (
	"bytes"
	"context"
	"fmt"
	"log"

	"github.com/rdmaconn/rdmaconn/conn"
)

// echoOnSet sends back each message of each member of set, until ctx ends.
func echoOnSet(ctx context.Context, set *conn.EndpointSet) {
	events := make([]conn.EndpointEvent, 64)
	done := make([]conn.Completion, 1)
	buf := make([]byte, 4096)
	for {
		n, err := set.Wait(ctx, events)
		if err != nil {
			return
		}
		for _, event := range events[:n] {
			ep := event.Endpoint
			for range event.Messages {
				// The message is here, so Receive does not wait. Send could wait for the peer, and Post never does.
				size, err := ep.Receive(ctx, buf)
				if err != nil || ep.Post(conn.Work{Op: conn.OpSend, Buf: bytes.Clone(buf[:size])}) != nil {
					ep.Abort()
				}
			}
			for range event.Completions {
				_, _ = ep.Poll(done) // a server would reuse the buffer of the Send now
			}
			if event.Err != nil {
				ep.Abort()
			}
		}
	}
}

// One goroutine serves every client.
func ExampleEndpointSet() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var lc conn.ListenConfig
	l, err := lc.ListenEndpoint(ctx, "rdma", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	defer l.Close()

	var set conn.EndpointSet
	go echoOnSet(ctx, &set)
	go func() {
		for {
			req, err := l.Next(ctx)
			if err != nil {
				return
			}
			ep, err := req.Accept(ctx, conn.EndpointConfig{})
			if err == nil && set.Add(ep) != nil {
				ep.Abort()
			}
		}
	}()

	for _, text := range []string{"one", "two", "three"} {
		var d conn.Dialer
		ep, err := d.DialEndpoint(ctx, "rdma", l.Addr().String(), conn.EndpointConfig{})
		if err != nil {
			log.Panic(err)
		}
		defer ep.Close()
		if err := ep.Send(ctx, []byte(text)); err != nil {
			log.Panic(err)
		}
		answer := make([]byte, 16)
		n, err := ep.Receive(ctx, answer)
		fmt.Println(string(answer[:n]), err)
	}
	// Output:
	// one <nil>
	// two <nil>
	// three <nil>
}
