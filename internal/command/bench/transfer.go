package bench

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/transfer"
)

const (
	// poolSize is that of each end's pool. It holds pipelineBytes of pages with gaps, or the largest page.
	poolSize = max(2*pipelineBytes, MaxSize)
	maxPages = 4096
)

// scatter returns the places of a test's pages in a pool, in random order. No two touch, so that none can
// be moved together with another.
func scatter(size int) (pages []transfer.Range) {
	for _, i := range mathrand.Perm(min(max(pipelineBytes/size, 1), maxPages)) {
		pages = append(pages, transfer.Range{Offset: 2 * i * size, Len: size})
	}
	return pages
}

// Transfers is the client's end of tests on pages.
type Transfers struct {
	ctx    context.Context
	server io.ReadWriter
	pool   *transfer.Pool
}

// NewTransfers registers a pool on node, for tests with the Server at the other end of a stream. The pool
// lasts until node is closed, and the server's until the stream is. ctx bounds the tests.
func NewTransfers(ctx context.Context, node *transfer.Node, server io.ReadWriter) (*Transfers, error) {
	pool, err := node.Register(make([]byte, poolSize))
	if err != nil {
		return nil, err
	}
	return &Transfers{ctx: ctx, server: server, pool: pool}, nil
}

func (t *Transfers) serverTime() (time.Duration, error) {
	if err := writeRequest(t.server, kindTime, 1); err != nil {
		return 0, err
	}
	return readDuration(t.server)
}

// Pages are as many bytes as an Endpoint keeps in flight, in pages that are scattered at both ends.
type Pages struct {
	transfers *Transfers
	ticket    transfer.Ticket
	blocks    []transfer.Block
}

// Lease asks the server for pages of size bytes, and checks that they keep what is written to them.
func (t *Transfers) Lease(size int) (*Pages, error) {
	if err := writeRequest(t.server, kindLease, size); err != nil {
		return nil, err
	}
	ticket, err := readTicket(t.server)
	if err != nil {
		return nil, err
	}
	p := &Pages{transfers: t, ticket: ticket}
	for i, page := range scatter(size) {
		p.blocks = append(p.blocks, transfer.Block{Local: page.Offset, Remote: i * size, Len: size})
	}
	return p, p.check()
}

// check leaves random data at both ends. Memory that has never been written would be too quick to read.
func (p *Pages) check() error {
	memory := p.transfers.pool.Bytes()
	rand.Read(memory)
	if err := p.Move(conn.OpWrite); err != nil {
		return err
	}
	written := bytes.Clone(memory)
	for _, b := range p.blocks {
		clear(memory[b.Local:][:b.Len])
	}
	if err := p.Move(conn.OpRead); err != nil {
		return err
	}
	if !bytes.Equal(memory, written) {
		return fmt.Errorf("pages of %s came back changed", SizeName(p.blocks[0].Len))
	}
	return nil
}

// Move writes or reads all the pages in one transfer.
func (p *Pages) Move(op conn.Op) error { return p.move(op, p.blocks) }

func (p *Pages) move(op conn.Op, blocks []transfer.Block) error {
	if op == conn.OpRead {
		return p.transfers.pool.Read(p.transfers.ctx, p.ticket, blocks...)
	}
	return p.transfers.pool.Write(p.transfers.ctx, p.ticket, blocks...)
}

// Test returns the test in which some callers share the pages, and each moves its own by op, one transfer
// after another. An operation is a page.
func (p *Pages) Test(op conn.Op, callers int) Test {
	return func(d time.Duration) (Sample, error) {
		before, err := p.transfers.serverTime()
		if err != nil {
			return Sample{}, err
		}
		sample, err := Measure(func(s *Sample) (err error) {
			s.Operations, err = p.repeat(op, callers, d)
			s.Bytes = s.Operations * int64(p.blocks[0].Len)
			return err
		})
		if err != nil {
			return Sample{}, err
		}
		after, err := p.transfers.serverTime()
		sample.CPU += after - before
		return sample, err
	}
}

// repeat returns how many pages it has moved.
func (p *Pages) repeat(op conn.Op, callers int, d time.Duration) (int64, error) {
	var running errgroup.Group
	var moved atomic.Int64
	start := time.Now()
	for share := range slices.Chunk(p.blocks, (len(p.blocks)+callers-1)/callers) {
		running.Go(func() (err error) {
			for more := true; more; more = err == nil && time.Since(start) < d {
				err = p.move(op, share)
				moved.Add(int64(len(share)))
			}
			return err
		})
	}
	err := running.Wait()
	return moved.Load(), err
}
