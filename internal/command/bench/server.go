package bench

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"syscall"
	"time"

	"golang.org/x/net/netutil"

	"github.com/rdmaconn/rdmaconn/transfer"
)

const (
	// maxClients bounds the connections that a listener serves at once, and so
	// the memory for their blocks.
	maxClients = 64
	// maxTest bounds one test, including the wait for its request.
	maxTest = 10 * time.Minute
	// Blocks below smallBlock are read many at a time, so that reading is not the bottleneck.
	smallBlock = 4 << 10
)

// A Server is the listening end of every test.
type Server struct {
	Ports Ports
	// Node, if not nil, returns the node on which to lend pages. It is called for each client that wants some.
	Node func() (*transfer.Node, error)
	// Failed is called for each client whose connection ends with an error.
	Failed func(client net.Addr, err error)
}

// Serve serves the connections of l, whether RDMA or TCP, until ctx ends.
func (s *Server) Serve(ctx context.Context, l net.Listener) error {
	defer context.AfterFunc(ctx, func() { l.Close() })()
	limited := netutil.LimitListener(l, maxClients)
	for {
		c, err := limited.Accept()
		if errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
			time.Sleep(100 * time.Millisecond) // the clients wait until a descriptor is free
			continue
		}
		if err != nil {
			return errors.Join(context.Cause(ctx), err)
		}
		go func() {
			defer c.Close()
			defer context.AfterFunc(ctx, func() { c.Close() })()
			err := s.serveConn(c)
			if err != io.EOF && ctx.Err() == nil {
				s.Failed(c.RemoteAddr(), err)
			}
		}()
	}
}

func (s *Server) serveConn(c net.Conn) error {
	var block []byte
	var pool clientPool
	defer pool.close()
	for {
		if err := c.SetDeadline(time.Now().Add(maxTest)); err != nil {
			return err
		}
		k, size, err := readRequest(c)
		if err != nil {
			return err
		}
		switch k {
		case kindPorts:
			err = binary.Write(c, binary.BigEndian, s.Ports)
		case kindLease:
			err = s.serveLease(c, &pool, size)
		case kindTime:
			err = binary.Write(c, binary.BigEndian, CPUTime())
		default:
			if len(block) != size {
				block = make([]byte, size)
			}
			err = serveBlocks(c, block, k == kindEcho)
		}
		if err != nil {
			return err
		}
	}
}

func serveBlocks(c net.Conn, block []byte, echo bool) error {
	var r io.Reader = c
	if !echo && len(block) < smallBlock {
		// The client waits for the reply after its last block, so this cannot read too far.
		r = bufio.NewReaderSize(c, 64<<10)
	}
	start := CPUTime()
	for last := false; !last; last = block[0] == lastBlock {
		_, err := io.ReadFull(r, block)
		if err == nil && echo {
			_, err = c.Write(block)
		}
		if err != nil {
			return err
		}
	}
	return binary.Write(c, binary.BigEndian, CPUTime()-start)
}
