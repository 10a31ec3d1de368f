// Pagecache is a cache whose control plane is HTTP, and whose clients move the values themselves,
// with package transfer.
//
//	go run ./examples/pagecache serve
//	go run ./examples/pagecache put readme < README.md
//	go run ./examples/pagecache get readme
//
// The server keeps each value in scattered pages of one pool. A client asks for a lease on those pages,
// finds its ticket in a header of the answer, writes or reads, and then ends the lease:
//
//	POST /puts?key=KEY&size=BYTES  lends free pages for writing, and evicts values to find them
//	POST /gets?key=KEY             lends a value's pages for reading
//	DELETE /leases/ID              ends a lease, and says whether a transfer on it has finished
//
// The server never depends on a client. It revokes a lease before it gives the pages another use, so it can
// evict a value that is being read, and end the lease of a client that has vanished.
//
// There are no passwords, and a ticket is a secret. Beyond loopback, put TLS and authentication in front.
package main

import (
	"context"
	"errors"
	"flag"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"time"

	"github.com/rdmaconn/rdmaconn/transfer"
)

const (
	pageSize     = 64 << 10
	maxValueSize = 16 << 20
	maxPages     = 1 << 24
)

var errUsage = errors.New("usage: pagecache [flags] serve | put KEY | get KEY")

type options struct {
	address, network string
	pages            int
	leaseTime        time.Duration
}

func main() {
	log.SetFlags(0)
	var o options
	flag.StringVar(&o.address, "address", "127.0.0.1:7000", "the server's address for HTTP")
	flag.StringVar(&o.network, "network", "rdma", "rdma, ib, roce, iwarp or shm")
	flag.IntVar(&o.pages, "pages", 1024, "number of 64 KiB pages that the server has")
	flag.DurationVar(&o.leaseTime, "lease-time", 30*time.Second, "how long the server lets a client keep a lease")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	var err error
	switch args := flag.Args(); {
	case o.pages < 1 || o.pages > maxPages || o.leaseTime <= 0:
		log.Fatalf("pagecache: -pages is from 1 to %d, and -lease-time above zero", maxPages)
	case len(args) == 1 && args[0] == "serve":
		err = o.serve(ctx)
	default:
		err = o.ask(ctx, args, os.Stdin, os.Stdout)
	}
	stop()
	if err != nil {
		log.Fatal("pagecache: ", err)
	}
}

// serve runs the server until ctx ends.
func (o options) serve(ctx context.Context) error {
	l, err := net.Listen("tcp", o.address)
	if err != nil {
		return err
	}
	defer l.Close()
	// Any port will do for the node, since tickets say which it is.
	host, _, _ := net.SplitHostPort(o.address) // Listen has checked it
	node, err := transfer.Listen(ctx, o.network, net.JoinHostPort(host, "0"), transfer.Config{})
	if err != nil {
		return err
	}
	defer node.Close()
	cache, err := newCache(node, o.pages, o.leaseTime)
	if err != nil {
		return err
	}
	server := http.Server{Handler: newHandler(cache), ReadTimeout: time.Minute}
	context.AfterFunc(ctx, func() { server.Close() })
	log.Print("listening on ", l.Addr())
	if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// ask runs a client's command.
func (o options) ask(ctx context.Context, args []string, in io.Reader, out io.Writer) error {
	if len(args) != 2 || (args[0] != "put" && args[0] != "get") {
		return errUsage
	}
	node, err := transfer.Listen(ctx, o.network, "127.0.0.1:0", transfer.Config{})
	if err != nil {
		return err
	}
	defer node.Close()
	c, err := newClient(node, "http://"+o.address)
	if err != nil {
		return err
	}
	if args[0] == "put" {
		return c.put(ctx, args[1], in)
	}
	return c.get(ctx, args[1], out)
}
