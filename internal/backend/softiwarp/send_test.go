package softiwarp

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// overflow is more than two sockets hold.
const overflow = 16 << 20

func TestFramesOnTheWire(t *testing.T) {
	p, q := openRaw(t, listen(t, Config{MaxFPDU: 128}, verbs.ListenConfig{}), true)
	e := conformance.Drive(t, q)
	data := conformance.Pattern(1, 150)
	e.Post(
		verbs.SendWR{Op: verbs.OpWrite, Segments: segs(data[:1], data[1:]), RemoteKey: 5, RemoteAddr: 1000},
		verbs.SendWR{Op: verbs.OpSend, Segments: segs(data)},
		verbs.SendWR{Op: verbs.OpSend},
		verbs.SendWR{Op: verbs.OpWrite, RemoteAddr: 77},
		verbs.SendWR{Op: verbs.OpRead, Segments: segs(make([]byte, 9)), RemoteKey: 6, RemoteAddr: 2000},
		verbs.SendWR{Op: verbs.OpFlush},
	)
	p.expect(slices.Concat(
		tagged(taggedMore, opWrite, 5, 1000, data[:104]), tagged(taggedLast, opWrite, 5, 1104, data[104:]),
		untagged(untaggedMore, opSend, 0, 0, 1, 0, data[:104]), untagged(untaggedLast, opSend, 0, 0, 1, 104, data[104:]),
		send(2, nil),
		write(1, 0, nil), // never key 0, which Chelsio refuses
		untagged(untaggedLast, opRead, 0, 1, 1, 0, slices.Concat(be32(1), be64(0), be32(9), be32(6), be64(2000))),
		untagged(untaggedLast, opRead, 0, 1, 2, 0, slices.Concat(be32(1), be64(0), be32(0), be32(1), be64(0))),
	))
}

func TestImmediateDataIsRefused(t *testing.T) {
	q, _ := conformance.Pair(t, setup(Config{}, Config{}), conformance.Config())
	require.ErrorIs(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpWriteImm}}), errors.ErrUnsupported)
	require.ErrorIs(t, conformance.Drive(t, q).Failure(), errors.ErrUnsupported)
}

// message returns the payload of the next tagged message, checking that nothing
// comes between its segments.
func (p *rawPeer) message() (op byte, payload []byte) {
	p.t.Helper()
	for {
		s := p.segment()
		require.LessOrEqual(p.t, len(s), 64768)
		require.True(p.t, payload == nil || s[1] == op, "messages interleave")
		require.EqualValues(p.t, len(payload), binary.BigEndian.Uint64(s[6:]))
		if op, payload = s[1], append(payload, s[14:]...); s[0] == taggedLast {
			return op, payload
		}
	}
}

func TestInlineDataIsTakenWhenTheSocketIsFull(t *testing.T) {
	eachSocket(t, func(t *testing.T, c Config) {
		const size, count = 1<<20 + 3, 12
		p, q := openRaw(t, listen(t, c, verbs.ListenConfig{}), true)
		e := conformance.Drive(t, q)
		want, buf := conformance.Pattern(1, size+count), make([]byte, size)
		source := e.Register(want, verbs.RemoteRead)
		for i := range count {
			copy(buf, want[i:])
			wr := verbs.SendWR{ID: uint64(i), Op: verbs.OpWrite, Flags: verbs.Inline, Segments: segs(buf[:7], buf[7:]), RemoteKey: 5}
			plain := verbs.SendWR{Op: verbs.OpWrite, Segments: segs(small), RemoteKey: 5}
			if i == count-1 {
				wr.Flags |= verbs.Signaled
			}
			e.Post(wr, plain)
		}
		clear(buf)
		p.say(read(1, source.RemoteKey, source.Addr, size))

		for writes, answered := 0, false; writes < 2*count || !answered; {
			op, got := p.message()
			switch {
			case op == opResponse:
				require.True(t, bytes.Equal(want[:size], got))
				answered = true
				continue
			case writes%2 == 0:
				require.True(t, bytes.Equal(want[writes/2:][:size], got), "Write %d", writes/2)
			default:
				require.Equal(t, small, got)
			}
			writes++
		}
		require.EqualValues(t, count-1, e.Sent().ID)
	})
}

func TestRevokeEndsAResponseInProgress(t *testing.T) {
	eachSocket(t, func(t *testing.T, c Config) {
		c.DisableCRC = true
		l := listen(t, c, verbs.ListenConfig{})
		for _, crc := range []bool{true, false} {
			p, q := openRaw(t, l, crc)
			e := conformance.Drive(t, q)
			r := e.Register(make([]byte, overflow), verbs.RemoteRead)
			p.say(read(1, r.RemoteKey, r.Addr, overflow))
			s := p.segment()
			require.NoError(t, r.Close())
			copy(r.Buf, bytes.Repeat([]byte{0xff}, overflow))
			for ; s[1] == opResponse; s = p.segment() {
				require.Equal(t, len(s)-14, bytes.Count(s[14:], []byte{0}), "bytes from after the revoke")
			}
			require.Equal(t, terminate(0x0100)[2:22], s[:20])
			require.ErrorIs(t, e.Failure(), verbs.ErrAccess)
		}
	})
}

// The peer keeps sending, and starts to read only after Close has returned.
func TestCloseLosesNothingThatWasWritten(t *testing.T) {
	eachSocket(t, func(t *testing.T, c Config) {
		p, q := openRaw(t, listen(t, c, verbs.ListenConfig{}), true)
		e := conformance.Drive(t, q)
		e.Do(verbs.SendWR{Op: verbs.OpWrite, Segments: segs(large), RemoteKey: 5})
		e.Post(verbs.SendWR{Op: verbs.OpWrite, Segments: segs(make([]byte, overflow)), RemoteKey: 5})
		written := func() int {
			tx := &q.(*qp).tx
			tx.mu.Lock()
			defer tx.mu.Unlock()
			return int(tx.written)
		}()
		require.NoError(t, q.Close())
		for range 100 {
			p.say(write(7, 0, large))
		}
		rest, err := io.ReadAll(p)
		require.NoError(t, err)
		require.GreaterOrEqual(t, len(rest), written)
		require.Equal(t, write(5, 0, large), rest[:len(large)+20])
	})
}

func TestTerminateWaitsBehindAFullSocket(t *testing.T) {
	eachSocket(t, func(t *testing.T, c Config) {
		p, q := openRaw(t, listen(t, c, verbs.ListenConfig{}), true)
		e := conformance.Drive(t, q)
		e.Post(verbs.SendWR{Op: verbs.OpWrite, Segments: segs(make([]byte, overflow)), RemoteKey: 5})
		p.say(write(7, 0, small))
		require.ErrorIs(t, e.Failure(), verbs.ErrAccess)
		require.NoError(t, q.Close())
		p.say(write(7, 0, large))
		p.expectTerminate(0x1100)
	})
}

// A write that meets the peer's reset must not hide what the peer said first.
func TestTerminateIsHeardAfterAFailedWrite(t *testing.T) {
	p, q := openRaw(t, listen(t, Config{}, verbs.ListenConfig{}), true)
	p.say(terminate(0x1101))
	p.Close()
	require.Eventually(t, func() bool {
		return q.PostSend([]verbs.SendWR{{Op: verbs.OpWrite}}) != nil
	}, patience, time.Millisecond)
	want := verbs.ErrAccess
	if runtime.GOOS != "linux" {
		want = verbs.ErrDisconnected // a reset may discard input there
	}
	err := conformance.Drive(t, q).Failure()
	require.True(t, errors.Is(err, verbs.ErrAccess) || errors.Is(err, want), err)
}

func TestIdleConnectionsAreSmall(t *testing.T) {
	const pairs, receives, limit = 100, 128, 16 << 10
	l := listen(t, Config{}, verbs.ListenConfig{})
	cfg := verbs.QPConfig{SendDepth: 1 << 16, RecvDepth: 1 << 16}
	recvs := slices.Repeat([]verbs.RecvWR{{Segments: segs(make([]byte, 1<<20))}}, receives)
	sends := []verbs.SendWR{{Op: verbs.OpSend, Flags: verbs.Inline, Segments: segs(make([]byte, 1<<20))}}
	heap := func() int {
		var m runtime.MemStats
		runtime.GC()
		runtime.GC() // the second empties the pools
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc)
	}
	before, goroutines := heap(), runtime.NumGoroutine()
	for range pairs {
		client := newActive(t, Config{}, l.Addr(), cfg)
		done := startConnect(t, client)
		server, err := acceptOne(t, l, cfg)
		require.NoError(t, errors.Join(err, (<-done).err, client.PostRecv(recvs), server.PostRecv(recvs), client.PostSend(sends)))
		_, err = server.Wait(make([]verbs.Completion, 1))
		require.NoError(t, err)
	}
	each := (heap() - before) / (2 * pairs)
	t.Logf("%d bytes for each end", each)
	require.Less(t, each, limit)
	if runtime.GOOS == "linux" || runtime.GOOS == "darwin" {
		require.Less(t, runtime.NumGoroutine(), goroutines+pairs/10)
	}
	runtime.KeepAlive(recvs)
	runtime.KeepAlive(sends)
}

// siw takes a trailer that TCP has cut in two for a bad CRC.
func TestSegmentsNeverCutATrailer(t *testing.T) {
	data := conformance.Pattern(1, 200_000)
	for _, mss := range []int{536, 1448, 1398, 8949, 65483} {
		q, s := openModel(t, verbs.Options{}, terms{useCRC: true, ird: 1}, func(q *qp) {
			if mss%4 != 0 {
				q.sock.(*modelSocket).oddSegment = mss
			}
			q.layout.align(q.sock.keepRecords())
		})
		r, err := q.domain.Register(data, verbs.RemoteRead)
		require.NoError(t, err)
		random, want := rand.New(rand.NewPCG(1, uint64(mss))), 0
		for i := range uint32(40) {
			wrs := make([]verbs.SendWR, 1+random.IntN(100))
			for j := range wrs {
				n := random.IntN([]int{10, 10, 10, 10, 600, 3000, 3000, len(data) / 4}[random.IntN(8)])
				wrs[j] = verbs.SendWR{Op: []verbs.Op{verbs.OpSend, verbs.OpWrite}[j%2], Segments: segs(data[:n]), RemoteKey: 5}
				want += n
			}
			n := random.IntN(len(data))
			want += n
			s.feed(read(i+1, r.RemoteKey, r.Addr, uint32(n)))
			require.NoError(t, q.PostSend(wrs))
			_, err := q.Poll(nil)
			require.NoError(t, err)
			require.Eventually(t, func() bool {
				q.tx.mu.Lock()
				defer q.tx.mu.Unlock()
				return !q.tx.flushing
			}, patience, 100*time.Microsecond)
		}

		at := 0
		for _, end := range s.records {
			for start := at; at < end; {
				n := int(binary.BigEndian.Uint16(s.output[at:]))
				want -= n - 18 + int(s.output[at+2]>>7)*4
				trailer := at + 2 + n
				at = (trailer+3)&^3 + 4
				for _, size := range []int{mss, mss - 12, mss - 28} { // with SACK blocks too
					require.Equal(t, (trailer-start)/size, (at-1-start)/size, "segments of %d bytes", size)
				}
			}
			require.Equal(t, end, at)
		}
		require.Zero(t, want, "payload missing")
	}
}

// siw serves no Read where no depth was agreed, and when it is busy no empty one.
func TestFlushAvoidsReadsThatSIWRefuses(t *testing.T) {
	for _, c := range []struct {
		reply  []byte
		agreed bool
	}{
		{handshake("Rep", withCRC, 1), false},
		{enhancedWith("Rep", 0x3fff, 0x3fff), false},
		{enhancedWith("Rep", peerToPeer|1, writeRTR|1), true},
	} {
		p, q, done := dialRawResponder(t, Config{})
		p.expect(ourRequest)
		p.say(c.reply)
		require.NoError(t, (<-done).err)
		e := conformance.Drive(t, q)
		e.Do(verbs.SendWR{Op: verbs.OpFlush})
		q.(verbs.Prover).ProveWith(verbs.Segment{Buf: make([]byte, 1)}, 77, 5)
		e.Post(verbs.SendWR{ID: 7, Op: verbs.OpFlush, Flags: verbs.Signaled}, verbs.SendWR{Op: verbs.OpSend})
		if c.agreed {
			body := slices.Concat(be32(1), be64(0), be32(1), be32(5), be64(77))
			require.Equal(t, untagged(untaggedLast, opRead, 0, 1, 1, 0, body), fpdu(p.segment()))
			p.say(tagged(taggedLast, opResponse, 1, 0, small[:1]))
		}
		require.Equal(t, send(1, nil), fpdu(p.segment()))
		require.Equal(t, verbs.Completion{ID: 7, Op: verbs.OpFlush}, e.Sent())
	}
}
