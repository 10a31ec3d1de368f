//go:build unix

package conn_test

import (
	"context"
	"fmt"
	"log"
	"net"

	"github.com/rdmaconn/rdmaconn/conn"
)

// A server takes over the socket of its predecessor, which knows nothing of RDMA. Under
// systemd, the file would be os.NewFile(3, "socket").
func ExampleListenConfig_Adopt() {
	predecessor, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		log.Fatal(err)
	}
	file, err := predecessor.File()
	if err != nil {
		log.Fatal(err)
	}
	defer file.Close()
	predecessor.Close()

	inherited, err := net.FileListener(file)
	if err != nil {
		log.Fatal(err)
	}
	lc := conn.ListenConfig{PlainTCP: true}
	l, err := lc.Adopt(context.Background(), "rdma", inherited)
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()

	client, err := conn.Dial("iwarp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	c, err := l.AcceptStream()
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Println(c.Info().Network)
	// Output: iwarp
}
