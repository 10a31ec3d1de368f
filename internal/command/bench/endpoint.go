package bench

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

// An endpoint serves one test. Its private data is a request, and the answer is
// a grant. Messages of the request's size are then blocks, and an empty one asks
// for the server's processor time. A server that drops blocks sends an empty
// message, a credit, each time that it has taken a quarter of its window.
type grant struct {
	// Block is as large as the request's size, for Writes and Reads.
	Block  conn.Remote
	Window uint32
}

const (
	// window is how many messages a server has room for, and the deepest pipeline.
	window = 1024
	// creditsPerWindow is how many credits add up to a window.
	creditsPerWindow = 4
	// batch is the most works posted in one call.
	batch = 128
	// pipelineBytes bounds the data in flight, so that a test ends on time.
	pipelineBytes = 8 << 20
)

// An Endpoint is the active end of tests on blocks of one size.
type Endpoint struct {
	*conn.Endpoint
	ctx   context.Context
	block []byte
	grant grant
	// credit is how many more blocks the server has room for.
	credit int
}

// DialEndpoint connects to a Server's endpoint listener, for one of the tests on
// blocks of size bytes. Only Echo needs echo. ctx bounds the tests too.
func DialEndpoint(ctx context.Context, d *conn.Dialer, network, address string, size int, echo bool) (*Endpoint, error) {
	k, replies := kindSink, conn.EndpointConfig{ReceiveDepth: creditsPerWindow + 1, ReceiveSize: durationLen}
	if echo {
		k, replies = kindEcho, conn.EndpointConfig{ReceiveDepth: 1, ReceiveSize: max(size, durationLen)}
	}
	replies.PrivateData, replies.SendDepth = request(k, size), 2*batch
	ep, err := d.DialEndpoint(ctx, network, address, replies)
	if err != nil {
		return nil, err
	}
	e := &Endpoint{Endpoint: ep, ctx: ctx}
	region, err := ep.Alloc(size)
	if _, short := binary.Decode(ep.PrivateData(), binary.BigEndian, &e.grant); short != nil ||
		e.grant.Window <= creditsPerWindow || e.grant.Window > window {
		err = fmt.Errorf("%q is no answer of this version's bench", ep.PrivateData())
	}
	if err != nil {
		ep.Abort()
		return nil, err
	}
	e.block, e.credit = region.Bytes(), int(e.grant.Window)
	return e, nil
}

// serverTime returns the processor time that the server has used, once it has
// dealt with all that was sent.
func (e *Endpoint) serverTime() (d time.Duration, err error) {
	if err := e.Send(e.ctx); err != nil {
		return 0, err
	}
	for d == 0 && err == nil {
		d, err = e.nextReply()
	}
	return d, err
}

// nextReply returns a processor time, which is above zero, or takes a credit.
func (e *Endpoint) nextReply() (time.Duration, error) {
	var reply [durationLen]byte
	n, err := e.Receive(e.ctx, reply[:])
	if err == nil && n == 0 {
		e.credit += int(e.grant.Window / creditsPerWindow)
	}
	return time.Duration(binary.BigEndian.Uint64(reply[:])), err
}

// test frames run as one test.
func (e *Endpoint) test(run func(s *Sample, d time.Duration) error) Test {
	return func(d time.Duration) (Sample, error) {
		before, err := e.serverTime()
		if err != nil {
			return Sample{}, err
		}
		return Measure(func(s *Sample) error {
			if err := run(s, d); err != nil {
				return err
			}
			after, err := e.serverTime()
			s.CPU, s.Bytes = after-before, s.Operations*int64(len(e.block))
			return err
		})
	}
}

// RoundTrip returns the test that moves one block at a time by op. A Send is
// echoed, and a Write is followed by a message that the server answers.
func (e *Endpoint) RoundTrip(op conn.Op) Test {
	once := func() error { return e.Read(e.ctx, e.grant.Block, e.block) }
	switch op {
	case conn.OpSend:
		once = func() error { return e.exchange(e.block, conn.Work{Op: op, Buf: e.block}) }
	case conn.OpWrite:
		reply := make([]byte, durationLen)
		once = func() error {
			return e.exchange(reply, conn.Work{Op: op, Buf: e.block, Remote: e.grant.Block}, conn.Work{Op: conn.OpSend})
		}
	}
	return e.test(func(s *Sample, d time.Duration) error { return s.TimeEach(d, once) })
}

// exchange does one or two works, and receives the reply.
func (e *Endpoint) exchange(reply []byte, works ...conn.Work) error {
	if err := e.Post(works...); err != nil {
		return err
	}
	var done [2]conn.Completion
	for left := len(works); left > 0; {
		n, err := e.wait(done[:])
		if left -= n; err != nil {
			return err
		}
	}
	_, err := e.Receive(e.ctx, reply)
	return err
}

func (e *Endpoint) wait(done []conn.Completion) (int, error) {
	n, err := e.Wait(e.ctx, done)
	if n > 0 {
		err = done[n-1].Err // after one failure, all fail
	}
	return n, err
}

// Pipeline returns the test that keeps as many blocks in flight by op as it can,
// until all have arrived.
func (e *Endpoint) Pipeline(op conn.Op) Test {
	depth := min(max(pipelineBytes/len(e.block), 2), e.Limits().SendDepth)
	works := slices.Repeat([]conn.Work{{Op: op, Buf: e.block, Remote: e.grant.Block}}, min(batch, depth))
	done := make([]conn.Completion, depth)
	return e.test(func(s *Sample, d time.Duration) error {
		for start, flying := time.Now(), 0; ; {
			n, running := min(len(works), depth-flying), time.Since(start) < d || s.Operations == 0
			if op == conn.OpSend {
				n = min(n, e.credit)
			}
			var err error
			switch {
			case running && n > 0:
				err = e.Post(works[:n]...)
				flying, s.Operations = flying+n, s.Operations+int64(n)
				if op == conn.OpSend {
					e.credit -= n
				}
			case running && op == conn.OpSend && e.credit == 0:
				if d, failed := e.nextReply(); d != 0 || failed != nil {
					err = errors.Join(errors.New("no credit came"), failed)
				}
			case flying > 0:
				n, err = e.wait(done)
				flying -= n
			default:
				return nil
			}
			if err != nil {
				return err
			}
		}
	})
}
