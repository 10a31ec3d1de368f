// Grpc is a gRPC server and client over RDMA, with the standard ByteStream
// service. The server keeps blobs in memory.
//
//	grpc -listen :7471
//	grpc storage:7471 put NAME <file
//	grpc storage:7471 get NAME >file
//	grpc -require survive=port storage:7471 size NAME
//
// It is a module of its own, so that rdmaconn does not depend on gRPC. Nothing
// here authenticates or encrypts: add gRPC's TLS credentials as over TCP.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"

	"google.golang.org/genproto/googleapis/bytestream"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/qos"
)

func main() {
	log.SetFlags(0)
	var need qos.Requirements
	listen := flag.String("listen", "", "serve on this `address`")
	network := flag.String("network", "rdma", "rdma, ib, roce, iwarp or shm")
	flag.TextVar(&need, "require", need, "what the connection needs, such as survive=port")
	flag.Parse()

	if *listen != "" {
		l, err := conn.Listen(*network, *listen)
		if err != nil {
			log.Fatal(err)
		}
		log.Print("listening on ", l.Addr())
		log.Fatal(serve(l))
	}

	d := &conn.Dialer{Trace: &conn.Trace{Connected: func(info conn.Info) { log.Print("connected: ", info.Path) }}}
	if need != (qos.Requirements{}) {
		d.Paths = pathsel.Require(need)
	}
	if err := call(context.Background(), d, *network, flag.Args()); err != nil {
		log.Fatalf("%q", err)
	}
}

// serve needs nothing but the listener.
func serve(l net.Listener) error {
	server := grpc.NewServer()
	defer server.Stop()
	bytestream.RegisterByteStreamServer(server, &store{blobs: make(map[string][]byte)})
	return server.Serve(l)
}

// dial has gRPC pass the address through, so that the Dialer sees all of the
// host's addresses.
func dial(d *conn.Dialer, network, address string) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///"+address,
		grpc.WithContextDialer(d.GRPCDialer(network)),
		grpc.WithTransportCredentials(insecure.NewCredentials()))
}

var errUsage = errors.New("want -listen ADDRESS, or ADDRESS {put|get|size} NAME")

func call(ctx context.Context, d *conn.Dialer, network string, args []string) error {
	if len(args) != 3 {
		return errUsage
	}
	cc, err := dial(d, network, args[0])
	if err != nil {
		return err
	}
	defer cc.Close()
	switch c, name := (client{bytestream.NewByteStreamClient(cc)}), args[2]; args[1] {
	case "put":
		return c.put(ctx, name, os.Stdin)
	case "get":
		return c.get(ctx, name, os.Stdout)
	case "size":
		size, err := c.size(ctx, name)
		if err == nil {
			fmt.Println(size)
		}
		return err
	}
	return errUsage
}
