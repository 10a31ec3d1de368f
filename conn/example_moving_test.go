package conn_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

// A server with PlainTCP answers the clients that have moved to RDMA, and those that have not.
func Example_movingFromTCP() {
	ctx, address := context.Background(), "127.0.0.1:0"

	lc := conn.ListenConfig{PlainTCP: true}
	l, err := lc.Listen(ctx, "tcp", address) // was net.Listen("tcp", address)
	if err != nil {
		log.Fatal(err)
	}
	type networkKey struct{}
	server := &http.Server{
		ReadHeaderTimeout: 10 * time.Second,
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			return context.WithValue(ctx, networkKey{}, c.(*conn.Conn).Info().Network)
		},
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, "plain: ", r.Context().Value(networkKey{}) == "tcp")
		}),
	}
	defer server.Close()
	go func() { _ = server.Serve(l) }() // it fails once the server is closed

	d := conn.Dialer{PlainTCP: true}
	transport := &http.Transport{DialContext: d.DialContext} // was net.Dialer's DialContext

	for _, transport := range []*http.Transport{transport, {}} {
		client := http.Client{Transport: transport}
		response, err := client.Get("http://" + l.Addr().String())
		if err != nil {
			log.Fatal(err)
		}
		body, err := io.ReadAll(response.Body)
		fmt.Println(string(body), err)
		response.Body.Close()
		transport.CloseIdleConnections()
	}
	// Output:
	// plain: false <nil>
	// plain: true <nil>
}
