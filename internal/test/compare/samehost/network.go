//go:build linux

package samehost

import (
	"context"
	"fmt"
	"net"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
)

// A Network is a way to connect two processes of one host, with default settings.
type Network string

// The networks that are compared.
const (
	// TCP uses CUBIC, which is Linux's default, whatever this host has chosen.
	TCP  Network = "tcp"
	Unix Network = "unix"
	// SharedMemory is what the network "rdma" has to choose by itself.
	SharedMemory Network = "shm"
)

var useCUBIC = bench.UseCongestionControl("cubic")

// Listen listens on an address that the system picks.
func (n Network) Listen() (net.Listener, error) {
	switch n {
	case Unix:
		return net.Listen("unix", "")
	case TCP:
		lc := net.ListenConfig{Control: useCUBIC}
		lc.SetMultipathTCP(false)
		return lc.Listen(context.Background(), "tcp", "127.0.0.1:0")
	default:
		return conn.Listen("rdma", "127.0.0.1:0")
	}
}

// Dial connects to a listener's address.
func (n Network) Dial(ctx context.Context, address string) (net.Conn, error) {
	switch n {
	case Unix:
		return new(net.Dialer).DialContext(ctx, "unix", address)
	case TCP:
		return (&net.Dialer{Control: useCUBIC}).DialContext(ctx, "tcp", address)
	default:
		return dialSharedMemory(ctx, address)
	}
}

func dialSharedMemory(ctx context.Context, address string) (net.Conn, error) {
	c, err := new(conn.Dialer).DialStream(ctx, "rdma", address)
	if err != nil {
		return nil, err
	}
	if info := c.Info(); info.Network != "shm" {
		c.Close()
		return nil, fmt.Errorf("the stream is on %s and not on shared memory: %v", info.Network, info.Others)
	}
	return c, nil
}
