package bench

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

// A grant is the server's private data when it accepts an endpoint.
//
// An endpoint serves one test, and the client's private data is the request for it. After
// that, each message of the request's size is a block. An empty message asks for the
// server's processor time. A server that drops blocks returns credit: it sends an empty
// message each time that it has received a quarter of its window.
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
	// batch is the most work requests posted in one call.
	batch = 128
	// pipelineBytes bounds the data in flight, so that a test ends on time.
	pipelineBytes = 8 << 20
)

// An Endpoint is the client's end of tests on blocks of one size.
type Endpoint struct {
	*conn.Endpoint
	ctx   context.Context
	block []byte
	grant grant
	// credit is how many more blocks the server has room for.
	credit int
}

// DialEndpoint connects to a Server's endpoint listener, for one test on blocks of size
// bytes. echo makes the server send each block back, which the round trip of a Send
// needs. ctx also bounds the tests.
func DialEndpoint(
	ctx context.Context, d *conn.Dialer, network, address string, size int, echo bool,
) (*Endpoint, error) {
	k := kindSink
	config := conn.EndpointConfig{ReceiveDepth: creditsPerWindow + 1, ReceiveSize: durationLen}
	if echo {
		k = kindEcho
		config = conn.EndpointConfig{ReceiveDepth: 1, ReceiveSize: max(size, durationLen)}
	}
	config.PrivateData = request(k, size)
	config.SendDepth = 2 * batch
	ep, err := d.DialEndpoint(ctx, network, address, config)
	if err != nil {
		return nil, err
	}
	e := &Endpoint{Endpoint: ep, ctx: ctx}
	region, err := ep.Alloc(size)
	_, decodeErr := binary.Decode(ep.PrivateData(), binary.BigEndian, &e.grant)
	if decodeErr != nil || e.grant.Window <= creditsPerWindow || e.grant.Window > window {
		err = fmt.Errorf("%q is no answer of this version's bench", ep.PrivateData())
	}
	if err != nil {
		ep.Abort()
		return nil, err
	}
	e.block = region.Bytes()
	e.credit = int(e.grant.Window)
	return e, nil
}

// serverTime returns the processor time that the server has used, once it has
// handled everything that was sent.
func (e *Endpoint) serverTime() (d time.Duration, err error) {
	if err := e.Send(e.ctx); err != nil {
		return 0, err
	}
	for d == 0 && err == nil {
		d, err = e.nextReply()
	}
	return d, err
}

// nextReply receives one message. If that is a credit, it adds to e.credit and returns
// zero. Otherwise it returns the server's processor time, which is never zero.
func (e *Endpoint) nextReply() (time.Duration, error) {
	var reply [durationLen]byte
	n, err := e.Receive(e.ctx, reply[:])
	if err == nil && n == 0 {
		e.credit += int(e.grant.Window / creditsPerWindow)
	}
	return time.Duration(binary.BigEndian.Uint64(reply[:])), err
}

// test returns a Test that calls run for operations of size bytes, and asks for the
// server's processor time before and after.
func (e *Endpoint) test(size int, run func(s *Sample, d time.Duration) error) Test {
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
			s.CPU = after - before
			s.Bytes = s.Operations * int64(size)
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
	return e.test(len(e.block), func(s *Sample, d time.Duration) error { return s.TimeEach(d, once) })
}

// exchange posts one or two work requests, waits for them, and receives the reply.
func (e *Endpoint) exchange(reply []byte, works ...conn.Work) error {
	if err := e.Post(works...); err != nil {
		return err
	}
	var done [2]conn.Completion
	for left := len(works); left > 0; {
		n, err := e.wait(done[:])
		if err != nil {
			return err
		}
		left -= n
	}
	_, err := e.Receive(e.ctx, reply)
	return err
}

func (e *Endpoint) wait(done []conn.Completion) (int, error) {
	n, err := e.Wait(e.ctx, done)
	if n > 0 {
		err = done[n-1].Err // after one failure, all later work fails too
	}
	return n, err
}

// Pipeline returns the test that keeps as many blocks in flight by op as it can,
// until all have arrived.
func (e *Endpoint) Pipeline(op conn.Op) Test {
	return e.pipeline([]conn.Work{{Op: op, Buf: e.block, Remote: e.grant.Block}})
}

// WriteParts is like Pipeline for Writes, but each has the next size bytes of the block. So
// it can touch as much memory as a test of Pages does.
func (e *Endpoint) WriteParts(size int) Test {
	rand.Read(e.block)
	var parts []conn.Work
	for at := 0; at+size <= len(e.block); at += size {
		parts = append(parts, conn.Work{Op: conn.OpWrite, Buf: e.block[at:][:size], Remote: e.grant.Block.At(at)})
	}
	return e.pipeline(parts)
}

// pipeline posts each of parts in turn. All have one operation and one size.
func (e *Endpoint) pipeline(parts []conn.Work) Test {
	op, size := parts[0].Op, len(parts[0].Buf)
	depth := min(max(pipelineBytes/size, 2), e.Limits().SendDepth)
	works := slices.Repeat(parts, 1+batch) // a batch can begin at any part
	done := make([]conn.Completion, depth)
	return e.test(size, func(s *Sample, d time.Duration) error {
		start := time.Now()
		inFlight := 0
		for {
			n := min(batch, depth-inFlight)
			running := time.Since(start) < d || s.Operations == 0
			if op == conn.OpSend {
				n = min(n, e.credit)
			}
			var err error
			switch {
			case running && n > 0:
				err = e.Post(works[s.Operations%int64(len(parts)):][:n]...)
				inFlight += n
				s.Operations += int64(n)
				if op == conn.OpSend {
					e.credit -= n
				}
			case running && op == conn.OpSend && e.credit == 0:
				err = e.waitForCredit()
			case inFlight > 0:
				n, err = e.wait(done)
				inFlight -= n
			default:
				return nil
			}
			if err != nil {
				return err
			}
		}
	})
}

// waitForCredit receives the next reply, which must be a credit.
func (e *Endpoint) waitForCredit() error {
	cpuTime, err := e.nextReply()
	if cpuTime != 0 || err != nil {
		return errors.Join(errors.New("no credit came"), err)
	}
	return nil
}
