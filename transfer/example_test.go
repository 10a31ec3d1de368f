package transfer_test

import (
	"context"
	"fmt"
	"log"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// must ends the program if a call has failed.
func must[T any](result T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return result
}

// The two nodes would usually be in different processes.
func Example() {
	ctx := context.Background()

	// The owner registers its memory once, and lends two ranges of it.
	node := must(transfer.Listen(ctx, "rdma", "127.0.0.1:0", transfer.Config{}))
	defer node.Close()
	pool := must(node.Register([]byte("....., .....!")))
	lease := must(pool.Lease(conn.RemoteWrite, transfer.Range{Offset: 0, Len: 5}, transfer.Range{Offset: 7, Len: 5}))
	text := lease.Ticket().String()

	// The peer gets the text by any means, and writes to the ranges as if they were one.
	peer := must(transfer.Listen(ctx, "rdma", "127.0.0.1:0", transfer.Config{}))
	defer peer.Close()
	source := must(peer.Register([]byte("helloworld")))
	ticket := must(transfer.ParseTicket(text))
	if err := source.Write(ctx, ticket, transfer.Block{Local: 0, Remote: 0, Len: 10}); err != nil {
		log.Fatal(err)
	}

	// The owner hears of it, and takes the ranges back.
	notice := must(lease.Wait(ctx))
	if err := lease.Revoke(); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%v of %d bytes: %s\n", notice.Op, notice.Len, pool.Bytes())
	// Output: write of 10 bytes: hello, world!
}
