//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package transfer_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/adler32"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// This file has the load. In each round the initiator writes new pages and reads them back. The owner
// checks them on the Write's notice, and the next round waits for that.

// A batch is large enough to be spread over two rails.
const (
	labPageSize  = 16 << 10
	labPages     = 48
	labBatchSize = labPages * labPageSize
)

// A pool has the pages with a gap after each, then the scratch area, and then a count of rounds.
const (
	labScratchAt = 2 * labBatchSize
	labCountAt   = labScratchAt + labBatchSize
	labPoolSize  = labCountAt + 8
)

// labOwnerOffset says where the owner keeps a page. The factor is coprime to labPages.
func labOwnerOffset(page int) int { return page * 29 % labPages * 2 * labPageSize }

// The initiator writes each page from one place, and reads it into the gap after that.
func labSourceOffset(page int) int { return page * 2 * labPageSize }
func labSinkOffset(page int) int   { return labSourceOffset(page) + labPageSize }

var labNoise = sync.OnceValue(func() []byte {
	noise := make([]byte, 2*labPageSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	return noise
})

// labFillPages gives each page a checksum, a serial number and bytes that depend on that number.
func labFillPages(mem []byte, round int) {
	for i := range labPages {
		page, serial := mem[labSourceOffset(i):][:labPageSize], round*labPages+i
		copy(page, labNoise()[serial%labPageSize:])
		binary.BigEndian.PutUint32(page[4:], uint32(serial))
		binary.BigEndian.PutUint32(page, adler32.Checksum(page[4:]))
	}
}

func labCheckPages(mem []byte, offset func(page int) int, round int) error {
	for i := range labPages {
		page := mem[offset(i):][:labPageSize]
		if serial := int(binary.BigEndian.Uint32(page[4:])); serial != round*labPages+i {
			return fmt.Errorf("round %d: page %d is page %d of round %d", round, i, serial%labPages, serial/labPages)
		}
		if binary.BigEndian.Uint32(page) != adler32.Checksum(page[4:]) {
			return fmt.Errorf("round %d: page %d has the wrong checksum", round, i)
		}
	}
	return nil
}

func labIsZero(b []byte) bool { return bytes.Equal(b, make([]byte, len(b))) }

// A labChecker is the owner's part in the rounds.
type labChecker struct {
	pages   *transfer.Lease
	notices int
	ended   chan error
}

type labTickets struct{ Pages, Count transfer.Ticket }

var labLendPages = labQuery("lend pages", func(e *labEnd) labTickets {
	var ranges []transfer.Range
	for i := range labPages {
		ranges = append(ranges, transfer.Range{Offset: labOwnerOffset(i), Len: labPageSize})
	}
	pages, err := e.pool.Lease(conn.RemoteRead|conn.RemoteWrite, ranges...)
	require.NoError(e.t, err)
	count, err := e.pool.Lease(conn.RemoteRead, transfer.Range{Offset: labCountAt, Len: 8})
	require.NoError(e.t, err)
	c, mem := &labChecker{pages: pages, ended: make(chan error, 1)}, e.pool.Bytes()
	go func() {
		err := c.run(mem)
		if !errors.Is(err, transfer.ErrRevoked) {
			fmt.Println("the owner's check has failed:", err)
			_ = count.Revoke() // so that the initiator fails too
		}
		c.ended <- err
	}()
	e.checker = c
	return labTickets{Pages: pages.Ticket(), Count: count.Ticket()}
})

// run takes notices until one is wrong, or the lease has ended.
func (c *labChecker) run(mem []byte) error {
	for round := 1; ; round++ {
		if err := c.expect(conn.OpWrite); err != nil {
			return err
		}
		if err := labCheckPages(mem, labOwnerOffset, round); err != nil {
			return err
		}
		binary.BigEndian.PutUint64(mem[labCountAt:], uint64(round))
		if err := c.expect(conn.OpRead); err != nil {
			return err
		}
	}
}

func (c *labChecker) expect(op conn.Op) error {
	notice, err := c.pages.Wait(context.Background())
	if err != nil {
		return err
	}
	c.notices++
	if want := (transfer.Notice{Op: op, Len: labBatchSize}); notice != want {
		return fmt.Errorf("notice %d is %+v, and not %+v", c.notices, notice, want)
	}
	return nil
}

// labRevokePages checks the notices and the pool against the number of rounds.
var labRevokePages = labCall("revoke pages", func(e *labEnd, rounds int) (_ labNone) {
	require.NoError(e.t, e.checker.pages.Revoke())
	require.ErrorIs(e.t, <-e.checker.ended, transfer.ErrRevoked)
	require.Equal(e.t, 2*rounds, e.checker.notices, "notices")
	mem := e.pool.Bytes()
	require.NoError(e.t, labCheckPages(mem, labOwnerOffset, rounds))
	for i := range labPages {
		require.True(e.t, labIsZero(mem[labOwnerOffset(i)+labPageSize:][:labPageSize]), "the gap after page %d", i)
	}
	return
})

// labRounds is the initiator's part in the rounds.
type labRounds struct {
	pool     *transfer.Pool
	tickets  labTickets
	done     atomic.Int64
	stopping atomic.Bool
	ended    chan error
}

var labStartRounds = labCall("start rounds", func(e *labEnd, tickets labTickets) (_ labNone) {
	r := &labRounds{pool: e.pool, tickets: tickets, ended: make(chan error, 1)}
	go func() {
		err := r.next()
		for err == nil && !r.stopping.Load() {
			err = r.next()
		}
		r.ended <- err
	}()
	e.rounds = r
	return
})

func (r *labRounds) next() error {
	ctx, mem, round := context.Background(), r.pool.Bytes(), int(r.done.Load())+1
	var writes, reads []transfer.Block
	for i := range labPages {
		writes = append(writes, transfer.Block{Local: labSourceOffset(i), Remote: i * labPageSize, Len: labPageSize})
		reads = append(reads, transfer.Block{Local: labSinkOffset(i), Remote: i * labPageSize, Len: labPageSize})
	}
	labFillPages(mem, round)
	if err := r.pool.Write(ctx, r.tickets.Pages, writes...); err != nil {
		return err
	}
	if err := r.pool.Read(ctx, r.tickets.Pages, reads...); err != nil {
		return err
	}
	if err := labCheckPages(mem, labSinkOffset, round); err != nil {
		return err
	}
	for binary.BigEndian.Uint64(mem[labCountAt:]) != uint64(round) {
		if err := r.pool.Read(ctx, r.tickets.Count, transfer.Block{Local: labCountAt, Len: 8}); err != nil {
			return err
		}
	}
	r.done.Add(1)
	return nil
}

// labStopRounds finishes the round that has begun, and returns how many there have been.
var labStopRounds = labQuery("stop rounds", func(e *labEnd) int {
	e.rounds.stopping.Store(true)
	require.NoError(e.t, <-e.rounds.ended)
	return int(e.rounds.done.Load())
})
