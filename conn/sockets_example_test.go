package conn_test

import (
	"fmt"
	"log"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

// A connection that stays in the state SocketPeerClosed has been forgotten by its program.
func ExampleSockets() {
	for s := range conn.Sockets() {
		if s.State == conn.SocketPeerClosed {
			log.Printf("%v has closed; opened %v ago, %d bytes unread", s.Remote, time.Since(s.Opened), s.Unread)
		}
	}
}

func ExampleSockets_listener() {
	l, err := conn.Listen("rdma", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()

	for s := range conn.Sockets() {
		if s.Local == l.Addr() {
			fmt.Println(s.Kind, s.State, s.Waiting, "of", s.Backlog)
		}
	}
	// Output: listener listening 0 of 1024
}

// During a rollout, this shows how much of the traffic is still on plain TCP.
func ExampleReadProviderStats() {
	for _, s := range conn.ReadProviderStats() {
		fmt.Printf("%s/%s: %d open, %d bytes sent\n", s.Network, s.Backend, s.Open, s.BytesSent)
	}
}
