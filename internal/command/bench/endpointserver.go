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
			if err := serveEndpoint(ctx, req); !errors.Is(err, conn.ErrDisconnected) && ctx.Err() == nil {
				s.Failed(req.RemoteAddr, err)
			}
			return nil
		})
		if !started {
			s.Failed(req.RemoteAddr, errors.Join(fmt.Errorf("there are %d clients already", maxClients), req.Reject(nil)))
		}
	}
}

// A passiveEnd has all its receives land in one block, as a stream's reads do.
type passiveEnd struct {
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
	p := passiveEnd{block: make([]byte, size), echo: k == kindEcho}
	// One more receive is for the question that follows a full window.
	ep, err := req.Accept(ctx, conn.EndpointConfig{DirectReceives: true, ReceiveDepth: window + 1, MaxSegments: 1, Prepare: p.prepare})
	if err != nil {
		return err
	}
	defer ep.Abort()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	limit := time.AfterFunc(maxTest, cancel)
	defer limit.Stop()
	done, works := make([]conn.Completion, 2*batch), []conn.Work(nil)
	for renewed := time.Now(); ; {
		n, err := ep.Wait(ctx, done)
		if err != nil {
			return err
		}
		if works = p.answer(works[:0], done[:n]); len(works) == 0 {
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

func (p *passiveEnd) prepare(ep *conn.Endpoint) ([]byte, error) {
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

// answer appends the work that the completions call for.
func (p *passiveEnd) answer(works []conn.Work, done []conn.Completion) []conn.Work {
	for i := range done {
		c := &done[i]
		if c.Op != conn.OpReceive || c.Err != nil {
			continue
		}
		works = append(works, conn.Work{Op: conn.OpReceive, Buf: p.block})
		switch {
		case c.Len == 0:
			works = append(works, conn.Work{Op: conn.OpSend, Buf: binary.BigEndian.AppendUint64(nil, uint64(1+CPUTime()))})
		case p.echo:
			works = append(works, conn.Work{Op: conn.OpSend, Buf: p.block})
		default:
			if p.dropped++; p.dropped == p.window/creditsPerWindow {
				works, p.dropped = append(works, conn.Work{Op: conn.OpSend}), 0
			}
		}
	}
	return works
}
