package conn_test

import (
	"context"
	"fmt"
	"log"
	"net"

	"github.com/rdmaconn/rdmaconn/conn"
)

// One port serves the clients that have been moved to RDMA, and those that have not.
func ExampleListenConfig_ListenStream() {
	lc := conn.ListenConfig{PlainTCP: true}
	l, err := lc.ListenStream(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()

	oldClient, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer oldClient.Close()
	fmt.Fprintln(oldClient, "hello")

	c, err := l.AcceptStream()
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	var word string
	if _, err := fmt.Fscanln(c, &word); err != nil {
		log.Fatal(err)
	}
	fmt.Println(word, "over", c.Info().Network)
	// Output: hello over tcp
}
