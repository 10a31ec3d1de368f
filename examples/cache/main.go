// Cache is a key-value cache whose clients fetch values by RDMA Read, so that the
// server's program takes no part in a lookup.
//
//	go run ./examples/cache 127.0.0.1:7000 serve
//	go run ./examples/cache 127.0.0.1:7000 put greeting hello
//	go run ./examples/cache 127.0.0.1:7000 get greeting
//
// The server exposes one table for reading, and says where in the private data of
// its acceptance. A key's hash picks its slot, so a key may evict another. Puts
// are messages, since only the server writes.
package main

import (
	"context"
	"errors"
	"flag"
	"io"
	"log"
	"os"
	"os/signal"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

const maxSlots = 1 << 18

var errUsage = errors.New("usage: cache [flags] ADDRESS serve | put KEY VALUE | get KEY")

func main() {
	log.SetFlags(0)
	network := flag.String("network", "rdma", "rdma, ib, roce, iwarp or shm")
	slots := flag.Int("slots", 1024, "number of 4 KiB slots that the server has")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	var err error
	switch args := flag.Args(); {
	case *slots < 1 || *slots > maxSlots:
		log.Fatalf("cache: -slots is from 1 to %d", maxSlots)
	case len(args) == 2 && args[1] == "serve":
		var l *conn.EndpointListener
		if l, err = new(conn.ListenConfig).ListenEndpoint(ctx, *network, args[0]); err == nil {
			log.Print("listening on ", l.Addr())
			serve(ctx, l, *slots)
		}
	default:
		err = ask(ctx, *network, args, os.Stdout)
	}
	stop()
	if err != nil {
		log.Fatal("cache: ", err)
	}
}

// ask runs a client's command.
func ask(ctx context.Context, network string, args []string, out io.Writer) error {
	put := len(args) == 4 && args[1] == "put"
	if get := len(args) == 3 && args[1] == "get"; !get && !put {
		return errUsage
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	c, err := dial(ctx, new(conn.Dialer), network, args[0])
	if err != nil {
		return err
	}
	defer c.ep.Close()
	if put {
		return c.put(ctx, args[2], []byte(args[3]))
	}
	value, err := c.get(ctx, args[2])
	if err == nil {
		_, err = out.Write(append(value, '\n'))
	}
	return err
}
