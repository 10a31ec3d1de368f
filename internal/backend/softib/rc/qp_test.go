package rc_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func TestPSNWraps(t *testing.T) {
	o := defaults()
	o.SendPSN = ib.Mask24 - 1
	l, data := newLink(t, o), randomBytes(5*mtu)
	l.loseOnce(l.a, 0)
	got := l.b.receive(len(data))
	l.a.post(send(data))
	l.finish()
	requireSame(t, data, got)
	var psns []uint32
	for _, p := range l.a.sent {
		psns = append(psns, p.PSN)
	}
	require.Equal(t, []uint32{ib.Mask24 - 1, ib.Mask24, 0, 1, 2, 0, 1, 2}, psns)
}

var seeds = flag.Int("seeds", 200, "the number of seeded runs")

// Every kind of work, in both directions, completes once, in order and intact.
func TestWorkSurvivesABadNetwork(t *testing.T) {
	for seed := range testsize.Count(*seeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { badNetwork(t, rand.New(rand.NewPCG(uint64(seed), 0))) })
	}
}

func badNetwork(t *testing.T, r *rand.Rand) {
	o := defaults()
	o.MTU = ib.MinMTU << r.IntN(5)
	o.signals = rc.Signals(r.IntN(int(rc.Latest) + 1))
	o.BatchBytes = r.IntN(2) * 65000
	o.SendPSN, o.RecvPSN = ib.Mask24-r.Uint32N(200), r.Uint32()
	o.InitiatorDepth = 1 + r.IntN(4)
	o.ResponderDepth = o.InitiatorDepth
	l, loss := newLink(t, o), r.Float64()/10
	if r.IntN(2) == 0 {
		l.b.peer.Grant(rc.Quantum, true)
		l.withholdFor = time.Duration(r.Int64N(int64(rc.MaxAckWithhold)))
	}
	l.delays = func(*end, *ib.Packet) []time.Duration {
		late := oneWay + time.Duration(r.Int64N(int64(10*oneWay)))
		switch x := r.Float64(); {
		case x < loss:
			return nil
		case x < 1.5*loss:
			return []time.Duration{late}
		case x < 2*loss:
			return []time.Duration{oneWay, 10 * late}
		}
		return []time.Duration{oneWay}
	}

	var (
		pairs          [][2][]byte
		sent, received = map[*end][]uint64{}, map[*end][]uint64{}
		receives       []func()
	)
	for id := range uint64(40) {
		from := []*end{l.a, l.b}[r.IntN(2)]
		size := []int{0, r.IntN(100), o.MTU, r.IntN(4 * o.MTU), r.IntN(40 * o.MTU)}[r.IntN(5)]
		local, remote := randomBytes(size), make([]byte, size+1)
		op := []verbs.Op{verbs.OpSendImm, verbs.OpWrite, verbs.OpWriteImm, verbs.OpRead}[r.IntN(4)]
		if op == verbs.OpRead {
			copy(remote, local)
			clear(local)
		}
		wr, cut := rdma(op, nil, from.other.expose(remote)), r.IntN(size+1)
		wr.ID, wr.Imm, wr.Segments = id, uint32(id), segments(local[:cut], nil, local[cut:])
		wr.Flags |= []verbs.Flags{0, verbs.Inline, verbs.Divisible}[r.IntN(3)]
		if op == verbs.OpSendImm || op == verbs.OpWriteImm {
			received[from.other] = append(received[from.other], id)
			receives = append(receives, func() {
				require.NoError(t, from.other.PostRecv([]verbs.RecvWR{{ID: id, Segments: segments(remote[:cut/2], remote[cut/2:])}}))
			})
		}
		for ; len(receives) > 0 && r.IntN(3) > 0; receives = receives[1:] {
			receives[0]()
		}
		from.post(wr)
		sent[from], pairs = append(sent[from], id), append(pairs, [2][]byte{local, remote[:size]})
		if r.IntN(3) == 0 {
			l.run(time.Duration(r.Int64N(int64(20 * oneWay))))
		}
	}
	for _, post := range receives {
		post()
	}
	l.finish()
	l.run(time.Second) // for the stray copies
	l.finish()

	for _, pair := range pairs {
		requireSame(t, randomBytes(len(pair[0])), pair[0])
		requireSame(t, pair[0], pair[1])
	}
	for _, e := range []*end{l.a, l.b} {
		var sends, recvs []uint64
		for _, c := range e.done {
			if c.Op.IsRecv() {
				require.EqualValues(t, c.ID, c.Imm)
				recvs = append(recvs, c.ID)
			} else {
				sends = append(sends, c.ID)
			}
		}
		require.Equal(t, sent[e], sends)
		require.Equal(t, received[e], recvs)
	}
}

// FuzzInput gives a busy queue pair packets that are near enough to get past its
// first checks. It must stay inside its memory, and end its work one way or the other.
func FuzzInput(f *testing.F) {
	const stepLen = 6
	for op := range ib.SendOnlyInvalidate + 1 {
		f.Add(op%2 == 0, []byte{byte(op), 0, 128, 0, 128, 0, byte(op), 1, 128, 0x60, 128, 9})
	}
	f.Fuzz(func(t *testing.T, isOurStack bool, script []byte) {
		o := defaults()
		if isOurStack {
			o.signals = rc.Latest
		}
		o.BatchBytes = 8000
		o.RNRRetries = 3
		o.ProgressTimeout = time.Second
		l, memory := newLink(t, o), make([]byte, 8*mtu)
		part := func(i int) []byte { return memory[(1+2*i)*mtu:][: 2*mtu : 2*mtu] }
		l.lose(func(*end, *ib.Packet) bool { return true })
		exposed := l.a.expose(part(0))
		require.NoError(t, l.a.PostRecv([]verbs.RecvWR{{Segments: segments(part(1))}}))
		l.a.post(send(randomBytes(mtu+1)), rdma(verbs.OpRead, part(2), exposed), divisible(randomBytes(40*mtu), exposed))

		payload := randomBytes(2 * mtu)
		for ; len(script) >= stepLen; script = script[stepLen:] {
			p := ib.Packet{
				Opcode: ib.Opcode(script[0] & 0x1f), AckRequest: script[0] > 0x7f, PSN: o.RecvPSN, Syndrome: ib.Syndrome(script[3]),
				Addr: exposed.Addr + uint64(int8(script[3])), Key: exposed.RemoteKey, Imm: exposed.RemoteKey, Length: uint32(script[4]) * 8,
			}
			if p.Opcode.Is(ib.IsResponse) {
				p.PSN = o.SendPSN
			}
			p.PSN += uint32(int8(script[1]))
			if p.Opcode.Is(ib.HasPayload) {
				p.Payload = payload[:int(script[2])*8]
			}
			if p.Parse(p.Append(nil)) == nil {
				l.a.Input(l.now, &p)
			}
			l.run(time.Duration(script[5]) * oneWay)
		}
		l.run(4 * o.ProgressTimeout)
		require.False(t, l.a.Busy())
		requireSame(t, make([]byte, mtu), memory[:mtu])
		requireSame(t, make([]byte, mtu), memory[7*mtu:])
	})
}
