package bench

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
)

// ServeEndpoints serves the requests of l until ctx ends, and closes l.
func (s *Server) ServeEndpoints(ctx context.Context, l *conn.EndpointListener) error {
	var clients errgroup.Group
	clients.SetLimit(maxClients)
	for {
		req, err := l.Next(ctx)
		if err != nil {
			l.Close()
			return errors.Join(err, clients.Wait())
		}
		started := clients.TryGo(func() error {
			err := serveEndpoint(ctx, req)
			if !errors.Is(err, conn.ErrDisconnected) && ctx.Err() == nil {
				s.Failed(req.RemoteAddr, err)
			}
			return nil
		})
		if !started {
			full := fmt.Errorf("there are %d clients already", maxClients)
			rejectErr := req.Reject(nil)
			s.Failed(req.RemoteAddr, errors.Join(full, rejectErr))
		}
	}
}

// A serverEnd is the server's state for one endpoint. It receives every message into the
// same block, as the stream server does.
type serverEnd struct {
	block   []byte
	echo    bool
	window  int
	dropped int // blocks since the last credit
}

func serveEndpoint(ctx context.Context, req *conn.EndpointRequest) error {
	k, size, err := readRequest(bytes.NewReader(req.PrivateData))
	if err != nil {
		return errors.Join(err, req.Reject(nil))
	}
	p := serverEnd{block: make([]byte, size), echo: k == kindEcho}
	ep, err := req.Accept(ctx, conn.EndpointConfig{
		DirectReceives: true,
		// The extra receive is for a request for the processor time after a full window.
		ReceiveDepth: window + 1,
		MaxSegments:  1,
		Prepare:      p.prepare,
	})
	if err != nil {
		return err
	}
	defer ep.Abort()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	limit := time.AfterFunc(maxTest, cancel)
	defer limit.Stop()
	done := make([]conn.Completion, 2*batch)
	var works []conn.Work
	renewed := time.Now()
	for {
		n, err := ep.Wait(ctx, done)
		if err != nil {
			return err
		}
		works = p.answer(works[:0], done[:n])
		if len(works) == 0 {
			continue
		}
		if err := ep.Post(works...); err != nil {
			return err
		}
		if time.Since(renewed) > time.Second {
			limit.Reset(maxTest)
			renewed = time.Now()
		}
	}
}

// prepare exposes the block and posts the receives before the client can send. It returns
// the grant.
func (p *serverEnd) prepare(ep *conn.Endpoint) ([]byte, error) {
	if _, err := ep.Register(p.block); err != nil {
		return nil, err
	}
	x, err := ep.Expose(p.block, conn.RemoteRead|conn.RemoteWrite)
	if err != nil {
		return nil, err
	}
	p.window = ep.Limits().ReceiveDepth - 1
	if err := ep.Post(slices.Repeat([]conn.Work{{Op: conn.OpReceive, Buf: p.block}}, p.window+1)...); err != nil {
		return nil, err
	}
	return binary.Append(nil, binary.BigEndian, grant{Block: x.Remote(), Window: uint32(p.window)})
}

// answer appends to works a new receive for each message in done, and any reply.
func (p *serverEnd) answer(works []conn.Work, done []conn.Completion) []conn.Work {
	for i := range done {
		c := &done[i]
		if c.Op != conn.OpReceive || c.Err != nil {
			continue
		}
		works = append(works, conn.Work{Op: conn.OpReceive, Buf: p.block})
		switch {
		case c.Len == 0:
			cpuTime := 1 + CPUTime() // never zero, which the client takes for a credit
			reply := binary.BigEndian.AppendUint64(nil, uint64(cpuTime))
			works = append(works, conn.Work{Op: conn.OpSend, Buf: reply})
		case p.echo:
			works = append(works, conn.Work{Op: conn.OpSend, Buf: p.block})
		default:
			p.dropped++
			if p.dropped == p.window/creditsPerWindow {
				works = append(works, conn.Work{Op: conn.OpSend}) // a credit
				p.dropped = 0
			}
		}
	}
	return works
}
