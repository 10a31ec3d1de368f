package stream

import (
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A nullQP stands for an adapter that takes no time: it passes on the stream's
// words and announcements, and does not move the data.
type nullQP struct {
	domain softmem.Domain
	peer   *nullQP
	// Each ring has one writer and one reader.
	sends, receives completionRing
	parked, closed  atomic.Bool
	wake            chan struct{}
}

type completionRing struct {
	head    uint32
	tail    atomic.Uint32
	entries [256]verbs.Completion
}

func (r *completionRing) push(c verbs.Completion) {
	r.entries[r.tail.Load()%256] = c
	r.tail.Add(1)
}

func (r *completionRing) pop(cs []verbs.Completion) (n int) {
	tail := r.tail.Load()
	for r.head != tail && n < len(cs) {
		cs[n] = r.entries[r.head%256]
		r.head++
		n++
	}
	return n
}

func newNullPair() (a, b *nullQP) {
	a = &nullQP{wake: make(chan struct{}, 1)}
	a.peer = &nullQP{wake: make(chan struct{}, 1), peer: a}
	return a, a.peer
}

func (q *nullQP) Caps() verbs.Caps              { return models["infiniband"] }
func (q *nullQP) Domain() verbs.Domain          { return &q.domain }
func (q *nullQP) Info() verbs.Info              { return verbs.Info{} }
func (q *nullQP) PostRecv([]verbs.RecvWR) error { return nil }

func (q *nullQP) Delivery() verbs.Delivery { return verbs.Delivery{} }

func (q *nullQP) PostSend(wrs []verbs.SendWR) error {
	for i := range wrs {
		wr := &wrs[i]
		if word(wr.Imm)&(opMask|creditAnnounces) == opCredit|creditAnnounces {
			if slot, err := q.peer.domain.Lease(wr.RemoteKey, wr.RemoteAddr, slotLen, verbs.RemoteWrite); err == nil {
				copy(slot.Buf, wr.Segments[0].Buf)
				slot.Release()
			}
		}
		if wr.Op == verbs.OpWriteImm {
			q.peer.receives.push(verbs.Completion{Op: verbs.OpRecvWriteImm, Imm: wr.Imm})
		}
		if wr.Flags&verbs.Signaled != 0 {
			q.sends.push(verbs.Completion{ID: wr.ID, Op: wr.Op})
			q.wakeIfParked()
		}
	}
	q.peer.wakeIfParked()
	return nil
}

func (q *nullQP) wakeIfParked() {
	if q.parked.Load() {
		q.Interrupt()
	}
}

func (q *nullQP) Poll(cs []verbs.Completion) (int, error) {
	n := q.receives.pop(cs)
	n += q.sends.pop(cs[n:])
	if n == 0 && q.closed.Load() {
		return 0, net.ErrClosed
	}
	return n, nil
}

func (q *nullQP) Wait(cs []verbs.Completion) (int, error) {
	n, err := q.Poll(cs)
	if n == 0 && err == nil {
		q.parked.Store(true)
		n, err = q.Poll(cs)
		if n == 0 && err == nil {
			<-q.wake
		}
		q.parked.Store(false)
	}
	return n, err
}

func (q *nullQP) Interrupt() {
	select {
	case q.wake <- struct{}{}:
	default:
	}
}

func (q *nullQP) Close() error {
	q.closed.Store(true)
	q.Interrupt()
	return nil
}

// nullExchange returns a function that writes and then reads size bytes, on a
// stream whose window has grown.
func nullExchange(tb testing.TB, size int) func() {
	a, b := newNullPair()
	client, server := openPair(tb, a, b, extensionVersion, Config{})
	warm := make([]byte, 8<<20)
	go client.Write(warm) //nolint:errcheck // the reader would hang
	_, err := io.CopyN(io.Discard, server, int64(len(warm)))
	require.NoError(tb, err)

	out, in := make([]byte, size), make([]byte, size)
	return func() {
		if _, err := client.Write(out); err != nil {
			tb.Fatal(err)
		}
		if _, err := io.ReadFull(server, in); err != nil {
			tb.Fatal(err)
		}
	}
}

// BenchmarkOwnCost times the stream alone: one Write and its Read.
func BenchmarkOwnCost(b *testing.B) {
	b.Run("64B", func(b *testing.B) {
		exchange := nullExchange(b, 64)
		b.ReportAllocs()
		for b.Loop() {
			exchange()
		}
	})
	// The copy is of the same bytes, into as much memory as a window has.
	b.Run("64KiB", func(b *testing.B) {
		const size, burst = 64 << 10, 256
		exchange := nullExchange(b, size)
		from, to := make([]byte, size), make([]byte, DefaultMaxWindow)
		var streaming, copying time.Duration
		for b.Loop() {
			start := time.Now()
			for range burst {
				exchange()
			}
			middle := time.Now()
			for i := range burst {
				copy(to[i*size%len(to):], from)
			}
			streaming, copying = streaming+middle.Sub(start), copying+time.Since(middle)
		}
		b.ReportMetric(float64(b.N)*burst*size/float64(streaming), "GB/s")
		b.ReportMetric(float64(copying)/float64(streaming), "x-copy")
	})
}
