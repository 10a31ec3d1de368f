//go:build linux

// Grpccalls is no example. It is both ends of the gRPC calls that internal/test/compare
// measures, and is here because only this module depends on gRPC.
//
//	grpccalls NETWORK SIZE    the client, which starts the server
//	grpccalls NETWORK         the server
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"runtime/pprof"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/compare/samehost"
)

func main() {
	log.SetFlags(0)
	var err error
	switch args := os.Args[1:]; len(args) {
	case 1:
		err = errors.Join(samehost.StartProfile("server"), serve(samehost.Network(args[0])))
	case 2:
		err = errors.Join(samehost.StartProfile("client"), call(samehost.Network(args[0]), args[1]))
	default:
		err = errors.New("want NETWORK [SIZE]")
	}
	pprof.StopCPUProfile()
	if err != nil {
		log.Fatal(err)
	}
}

// echo has one unary method, which returns its argument.
var echo = grpc.ServiceDesc{
	ServiceName: "Echo",
	Methods: []grpc.MethodDesc{{
		MethodName: "Echo",
		Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			body := new(wrapperspb.BytesValue)
			return body, decode(body)
		},
	}},
}

// serve prints its address, and then its processor time for each line of its input.
func serve(network samehost.Network) error {
	l, err := network.Listen()
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	server.RegisterService(&echo, nil)
	go func() { log.Fatal(server.Serve(l)) }()
	fmt.Println(l.Addr())
	for asked := bufio.NewScanner(os.Stdin); asked.Scan(); {
		fmt.Println(int64(bench.CPUTime()))
	}
	return nil
}

func call(network samehost.Network, sizeArg string) error {
	size, err := strconv.Atoi(sizeArg)
	if err != nil {
		return err
	}
	server := exec.Command(os.Args[0], string(network))
	server.Stderr = os.Stderr
	in, inErr := server.StdinPipe()
	out, outErr := server.StdoutPipe()
	if err := errors.Join(inErr, outErr, server.Start()); err != nil {
		return err
	}
	var address string
	if _, err := fmt.Fscanln(out, &address); err != nil {
		return fmt.Errorf("the server did not start: %w", err)
	}
	serverCPU := func() (cpu time.Duration, err error) {
		fmt.Fprintln(in)
		_, err = fmt.Fscanln(out, &cpu)
		return cpu, err
	}

	cc, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return network.Dial(ctx, address)
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	request := wrapperspb.Bytes(make([]byte, size))
	err = samehost.RunTurns(samehost.Calls(size, serverCPU, func() (int, error) {
		var reply wrapperspb.BytesValue
		err := cc.Invoke(context.Background(), "/Echo/Echo", request, &reply)
		return len(reply.Value), err
	}))
	return errors.Join(err, cc.Close(), in.Close(), server.Wait())
}
