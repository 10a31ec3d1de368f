package rc_test

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const (
	mtu    = 1024
	oneWay = 100 * time.Microsecond
)

// A link joins two queue pairs, in virtual time.
type link struct {
	t    testing.TB
	now  time.Duration
	a, b *end
	// delays returns the delay of each copy of a packet that is to arrive.
	delays    func(from *end, p *ib.Packet) []time.Duration
	inTransit []transitPacket
	// withholdFor is about how long an end withholds an ACK.
	withholdFor time.Duration
}

type transitPacket struct {
	at     time.Duration
	to     *end
	packet []byte
}

type end struct {
	rc.QP
	link                *link
	other               *end
	peer                rc.Peer
	path                rc.Path
	domain              softmem.Domain
	stats               rc.Stats
	overflowed          bool
	expireAt, releaseAt time.Duration
	sent                []ib.Packet // without their payloads, but with their lengths
	done                []verbs.Completion
}

type options struct {
	rc.Params
	signals rc.Signals
}

func defaults() options {
	return options{Params: rc.Params{
		MTU: mtu, InitiatorDepth: 2, ResponderDepth: 2, SendPSN: 1000, RecvPSN: 2000,
		Timers: rc.Timers{AckTimeout: 100 * time.Millisecond, ProgressTimeout: 10 * time.Second, RNRCode: 14, RNRRetries: 7},
	}}
}

func newLink(t testing.TB, o options) *link {
	l := &link{t: t, a: new(end), b: new(end)}
	l.a.other, l.b.other = l.b, l.a
	for _, e := range []*end{l.a, l.b} {
		e.link = l
		e.expireAt = rc.Never
		o.Peer, o.Path = &e.peer, &e.path
		e.peer.Init(o.signals)
		e.Init(e, &e.domain, &e.stats)
		e.Start(0, o.Params)
		o.SendPSN, o.RecvPSN = o.RecvPSN, o.SendPSN
	}
	return l
}

// lose has the link lose the packets for which lost returns true.
func (l *link) lose(lost func(from *end, p *ib.Packet) bool) {
	l.delays = func(from *end, p *ib.Packet) []time.Duration {
		if lost(from, p) {
			return nil
		}
		return []time.Duration{oneWay}
	}
}

// loseOnce loses the first packet from e with the given PSN.
func (l *link) loseOnce(e *end, psn uint32) {
	done := false
	l.lose(func(from *end, p *ib.Packet) bool {
		lost := !done && from == e && p.PSN == psn
		done = done || lost
		return lost
	})
}

func (e *end) Emit(p *ib.Packet) {
	l, delays := e.link, []time.Duration{oneWay}
	if l.delays != nil {
		delays = l.delays(e, p)
	}
	for _, delay := range delays {
		f := transitPacket{l.now + delay, e.other, p.Append(nil)}
		at, _ := slices.BinarySearchFunc(l.inTransit, f.at+1, func(f transitPacket, at time.Duration) int {
			return cmp.Compare(f.at, at)
		})
		l.inTransit = slices.Insert(l.inTransit, at, f)
	}
	record := *p
	record.Payload = zeros[:len(p.Payload)]
	e.sent = append(e.sent, record)
}

var zeros [ib.MaxMTU]byte

func (e *end) Overflowed() bool { return e.overflowed }

func (*end) Diagnose(silence error, _ time.Duration) error { return silence }

func (e *end) Schedule(at time.Duration) { e.expireAt = min(e.expireAt, at) }

// run lets d pass. Packets that arrive at one moment are one batch.
func (l *link) run(d time.Duration) {
	for until := l.now + d; ; {
		for _, e := range []*end{l.a, l.b} {
			e.step()
		}
		next := min(l.a.expireAt, l.b.expireAt)
		if len(l.inTransit) > 0 {
			next = min(next, l.inTransit[0].at)
		}
		if next > until {
			l.now = until
			return
		}
		l.now = max(l.now, next)
		for len(l.inTransit) > 0 && l.inTransit[0].at <= l.now {
			var p ib.Packet
			f := l.inTransit[0]
			l.inTransit = l.inTransit[1:]
			if err := p.Parse(f.packet); err != nil {
				l.t.Fatal(err)
			}
			f.to.Input(l.now, &p)
		}
	}
}

// step does what the owner of a queue pair must do after input and when time passes.
func (e *end) step() {
	now := e.link.now
	if !e.WithholdAck() {
		e.releaseAt = now + e.link.withholdFor
	} else if now >= e.releaseAt {
		e.ReleaseAck()
	}
	e.Flush(now)
	if e.expireAt <= now {
		e.expireAt = rc.Never
		e.Expire(now)
	}
	if e.HasDelayed() {
		e.SendDelayed(now)
	}
	var cs [8]verbs.Completion
	for n := 1; n > 0; {
		n, _ = e.Poll(cs[:])
		e.done = append(e.done, cs[:n]...)
	}
}

// finish runs until both ends are idle, and checks that neither has failed.
func (l *link) finish() {
	l.t.Helper()
	l.run(oneWay)
	for l.a.Busy() || l.b.Busy() {
		l.run(oneWay)
	}
	require.NoError(l.t, l.a.Err())
	require.NoError(l.t, l.b.Err())
}

func (e *end) post(wrs ...verbs.SendWR) {
	e.link.t.Helper()
	require.NoError(e.link.t, e.PostSend(e.link.now, wrs))
}

func (e *end) receive(n int) []byte {
	buf := make([]byte, n)
	require.NoError(e.link.t, e.PostRecv([]verbs.RecvWR{{Segments: segments(buf)}}))
	return buf
}

func (e *end) expose(buf []byte) *verbs.Region {
	r, err := e.domain.Register(buf, verbs.RemoteRead|verbs.RemoteWrite)
	require.NoError(e.link.t, err)
	return r
}

// opcodes returns what e has sent, and forgets it.
func (e *end) opcodes() (ops []ib.Opcode) {
	for _, p := range e.sent {
		ops = append(ops, p.Opcode)
	}
	e.sent = nil
	return ops
}

func (e *end) count(s ib.Syndrome) (n int) {
	for _, p := range e.sent {
		if p.Opcode == ib.Acknowledge && p.Syndrome == s {
			n++
		}
	}
	return n
}

func segments(bufs ...[]byte) (segs []verbs.Segment) {
	for _, b := range bufs {
		segs = append(segs, verbs.Segment{Buf: b})
	}
	return segs
}

func send(data []byte) verbs.SendWR {
	return verbs.SendWR{Op: verbs.OpSend, Flags: verbs.Signaled, Segments: segments(data)}
}

func rdma(op verbs.Op, local []byte, remote *verbs.Region) verbs.SendWR {
	wr := send(local)
	wr.Op, wr.RemoteAddr, wr.RemoteKey = op, remote.Addr, remote.RemoteKey
	return wr
}

func randomBytes(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8), byte(n >> 16)}).Read(b)
	return b
}

func requireSame(t testing.TB, want, got []byte) {
	t.Helper()
	require.True(t, bytes.Equal(want, got), "%d bytes differ from the %d expected", len(got), len(want))
}

// packetsPerRTT returns how many packets a sends in the next round trip.
func (l *link) packetsPerRTT() int {
	defer l.run(2 * oneWay)
	return len(l.a.opcodes())
}

func divisible(data []byte, r *verbs.Region) verbs.SendWR {
	wr := rdma(verbs.OpWriteImm, data, r)
	wr.Flags |= verbs.Divisible
	return wr
}
