package rc_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestSegmentation(t *testing.T) {
	for _, test := range []struct {
		op   verbs.Op
		size int
		want []ib.Opcode
	}{
		{verbs.OpSend, 0, []ib.Opcode{ib.SendOnly}},
		{verbs.OpSendImm, mtu, []ib.Opcode{ib.SendOnlyImm}},
		{verbs.OpSend, mtu + 1, []ib.Opcode{ib.SendFirst, ib.SendLast}},
		{verbs.OpSendImm, 3 * mtu, []ib.Opcode{ib.SendFirst, ib.SendMiddle, ib.SendLastImm}},
		{verbs.OpWrite, 1, []ib.Opcode{ib.WriteOnly}},
		{verbs.OpWriteImm, 0, []ib.Opcode{ib.WriteOnlyImm}},
		{verbs.OpWrite, 2 * mtu, []ib.Opcode{ib.WriteFirst, ib.WriteLast}},
		{verbs.OpWriteImm, 2*mtu + 3, []ib.Opcode{ib.WriteFirst, ib.WriteMiddle, ib.WriteLastImm}},
		{verbs.OpRead, 0, []ib.Opcode{ib.ReadResponseOnly}},
		{verbs.OpRead, 2*mtu + 1, []ib.Opcode{ib.ReadResponseFirst, ib.ReadResponseMiddle, ib.ReadResponseLast}},
	} {
		l, data := newLink(t, defaults()), noise(test.size)
		local, remote, speaker := data, make([]byte, test.size+1), l.a
		if test.op == verbs.OpRead {
			local, speaker = make([]byte, test.size), l.b
			copy(remote, data)
		}
		require.NoError(t, l.b.PostRecv([]verbs.RecvWR{{Segments: segments(remote)}}))
		l.a.post(rdma(test.op, local, l.b.expose(remote)))
		l.finish()
		requireSame(t, data, local)
		requireSame(t, append(data, 0), remote)
		require.Equal(t, test.want, speaker.opcodes())
		require.Equal(t, []verbs.Completion{{Op: test.op}}, l.a.done)
	}
}

// The requester sends its Write again, which draws an answer before its Read does.
func TestNoAcknowledgementBearsAReadsNumber(t *testing.T) {
	for _, size := range []int{0, mtu, 3 * mtu} {
		l, data, got := newLink(t, defaults()), noise(size+1), make([]byte, size)
		l.lose(func(from *end, _ *ib.Packet) bool { return from == l.b && l.a.stats.Timeouts == 0 })
		l.a.post(rdma(verbs.OpWrite, noise(1), l.b.expose(make([]byte, 1))), rdma(verbs.OpRead, got, l.b.expose(data)))
		l.finish()
		requireSame(t, data[:size], got)
		require.NotZero(t, l.b.stats.Duplicates)
		for _, p := range l.b.sent {
			require.False(t, p.Opcode == ib.Acknowledge && p.PSN > 1000, "an acknowledgement of %d", p.PSN)
		}
	}
}

func TestPSNWraps(t *testing.T) {
	o := defaults()
	o.SendPSN = ib.Mask24 - 1
	l, data := newLink(t, o), noise(5*mtu)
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

func TestGapDrawsOneNAK(t *testing.T) {
	l, data := newLink(t, defaults()), noise(10*mtu)
	l.loseOnce(l.a, 1003)
	got := l.b.receive(len(data))
	l.a.post(send(data))
	l.finish()
	requireSame(t, data, got)
	require.Equal(t, 1, l.b.count(ib.NAKSequence))
	require.EqualValues(t, 1003, l.b.sent[0].PSN)
	require.EqualValues(t, 7, l.a.stats.Retransmitted)
	require.Zero(t, l.a.stats.Timeouts)
	require.LessOrEqual(t, l.now, 4*oneWay)
}

func TestLostACKRepeatsNoMessage(t *testing.T) {
	l := newLink(t, defaults())
	l.loseOnce(l.b, 1000)
	l.b.receive(1)
	l.b.receive(1)
	l.a.post(send([]byte{1}))
	l.finish()
	require.Len(t, l.b.done, 1)
	require.EqualValues(t, 1, l.b.stats.Duplicates)
}

func TestRetransmissionFollowsTheRoundTrip(t *testing.T) {
	for _, delay := range []time.Duration{50 * time.Microsecond, 5 * time.Millisecond, 40 * time.Millisecond} {
		l, cut, times := newLink(t, defaults()), false, []time.Duration(nil)
		l.fate = func(*end, *ib.Packet) []time.Duration {
			if cut {
				times = append(times, l.now)
				return nil
			}
			return []time.Duration{delay}
		}
		for range 30 {
			l.a.post(verbs.SendWR{Op: verbs.OpFlush})
			l.finish()
		}
		l.run(time.Second)
		cut = true
		l.a.post(verbs.SendWR{Op: verbs.OpFlush})
		l.run(defaults().Patience - 1)
		first, last := times[1]-times[0], times[len(times)-1]-times[len(times)-2]
		require.Greater(t, first, 2*delay)
		require.Less(t, first, 3*delay+3*time.Millisecond)
		require.Equal(t, max(defaults().AckTimeout, first), last, "the backoff stops")
		require.NoError(t, l.a.Err())
		l.run(1)
		require.ErrorIs(t, l.a.Err(), verbs.ErrPeerLost)
	}
}

func TestLongerRoundTripIsLearnt(t *testing.T) {
	l := newLink(t, defaults())
	exchange := func() int64 {
		before := l.a.stats.Timeouts
		for range 10 {
			l.a.post(verbs.SendWR{Op: verbs.OpFlush})
			l.finish()
		}
		return l.a.stats.Timeouts - before
	}
	require.Zero(t, exchange())
	l.fate = func(*end, *ib.Packet) []time.Duration { return []time.Duration{20 * time.Millisecond} }
	require.NotZero(t, exchange())
	require.Zero(t, exchange())
}

func TestReceiverNotReady(t *testing.T) {
	notReady := ib.RNRNAK | ib.Syndrome(defaults().RNRCode)
	t.Run("ForEver", func(t *testing.T) {
		l, data := newLink(t, defaults()), noise(3*mtu)
		l.a.post(send(data))
		wait := 2 * defaults().Patience
		l.run(wait)
		require.InEpsilon(t, int(wait/(qos.RNRDelay(defaults().RNRCode)+2*oneWay)), l.b.count(notReady), 0.01)
		require.Less(t, len(l.a.sent), l.b.count(notReady)+len(data)/mtu+1, "one packet asks each time")
		got := l.b.receive(len(data))
		l.finish()
		requireSame(t, data, got)
	})
	t.Run("Twice", func(t *testing.T) {
		o := defaults()
		o.RNRRetries = 2
		l := newLink(t, o)
		l.a.post(send(nil))
		l.run(time.Second)
		require.Equal(t, 3, l.b.count(notReady))
		require.ErrorContains(t, l.a.Err(), "no receive posted")
	})
}

func TestReadDepth(t *testing.T) {
	l, data := newLink(t, defaults()), noise(100)
	remote := l.b.expose(data)
	for range 7 {
		l.a.post(rdma(verbs.OpRead, make([]byte, len(data)), remote))
	}
	for _, want := range []int{2, 2, 2, 1} {
		require.Len(t, l.a.opcodes(), want)
		l.run(2 * oneWay)
	}
	require.Len(t, l.a.done, 7)
}

// longRead is a request of a peer's that does not ask in pieces.
func longRead(psn uint32, r *verbs.Region) *ib.Packet {
	return &ib.Packet{Opcode: ib.ReadRequest, PSN: psn, Addr: r.Addr, Key: r.RemoteKey, Length: uint32(len(r.Buf))}
}

func TestLongReads(t *testing.T) {
	const packets = 1024
	begin := func() (*link, *verbs.Region) {
		o := defaults()
		o.ResponderDepth = 1
		l := newLink(t, o)
		r := l.b.expose(noise(packets * mtu))
		l.b.Input(0, longRead(1000, r))
		require.Less(t, len(l.b.sent), packets/4, "the answer is paced")
		return l, r
	}
	t.Run("OverTheDepth", func(t *testing.T) {
		l, r := begin()
		l.b.Input(0, longRead(1000+packets, r))
		require.ErrorContains(t, l.b.Err(), "depth of 1")
		require.Equal(t, 1, l.b.count(ib.NAKInvalidRequest))
	})
	t.Run("StrayRepeat", func(t *testing.T) {
		l, r := begin()
		l.run(time.Second)
		require.Len(t, l.b.opcodes(), packets)
		l.b.Input(l.now, longRead(1000, r))
		l.b.Input(l.now, longRead(1000+packets, r))
		l.run(time.Second)
		require.NoError(t, l.b.Err())
		require.EqualValues(t, 1000+2*packets-1, l.b.sent[len(l.b.sent)-1].PSN)
	})
	t.Run("Revoked", func(t *testing.T) {
		l, r := begin()
		l.b.sent = nil
		require.NoError(t, r.Close())
		l.run(time.Second)
		require.ErrorIs(t, l.b.Err(), verbs.ErrAccess)
		require.Equal(t, []ib.Opcode{ib.Acknowledge}, l.b.opcodes())
	})
	// Linux's rxe fails a Read that has an ACK amid its responses.
	t.Run("NoACKOvertakes", func(t *testing.T) {
		l, _ := begin()
		l.b.Input(0, &ib.Packet{Opcode: ib.WriteOnly, PSN: 1000 + packets, AckRequest: true})
		l.run(time.Second)
		require.Equal(t, packets, slices.Index(l.b.opcodes(), ib.Acknowledge))
	})
}

func TestInvalidRequests(t *testing.T) {
	full := make([]byte, mtu)
	for name, packets := range map[string][]ib.Packet{
		"atomic":               {{Opcode: ib.FetchAdd, Payload: full[:28]}},
		"no first packet":      {{Opcode: ib.SendLast, Payload: full}},
		"two first packets":    {{Opcode: ib.SendFirst, Payload: full}, {Opcode: ib.SendOnly}},
		"mixed message":        {{Opcode: ib.SendFirst, Payload: full}, {Opcode: ib.WriteLast, Payload: full}},
		"short first packet":   {{Opcode: ib.SendFirst, Payload: full[1:]}},
		"over the MTU":         {{Opcode: ib.SendOnly, Payload: make([]byte, mtu+1)}},
		"over the receive":     {{Opcode: ib.SendFirst, Payload: full}, {Opcode: ib.SendLast, Payload: full}},
		"longer than declared": {{Opcode: ib.WriteOnly, Length: 1, Payload: full}},
		"less than declared":   {{Opcode: ib.WriteOnly, Length: mtu + 1, Payload: full}},
		"enormous Read":        {{Opcode: ib.ReadRequest, Length: 1 << 31}},
	} {
		l := newLink(t, defaults())
		l.b.receive(mtu + 1)
		for i, p := range packets {
			p.PSN = 1000 + uint32(i)
			l.b.Input(0, &p)
		}
		require.ErrorIs(t, l.b.Err(), verbs.ErrProtocol, name)
		require.Equal(t, 1, l.b.count(ib.NAKInvalidRequest), name)
	}
}

func TestOverrunningWriteChangesNothing(t *testing.T) {
	l, remote := newLink(t, defaults()), make([]byte, 3*mtu)
	l.a.post(rdma(verbs.OpWrite, noise(len(remote)+1), l.b.expose(remote)))
	l.run(time.Second)
	require.ErrorIs(t, l.a.Err(), verbs.ErrAccess)
	require.ErrorIs(t, l.b.Err(), verbs.ErrAccess)
	requireSame(t, make([]byte, len(remote)), remote)
}

// flight returns how many packets a sends in the next round trip.
func (l *link) flight() int {
	defer l.run(2 * oneWay)
	return len(l.a.opcodes())
}

func TestCongestionWindow(t *testing.T) {
	l, data := newLink(t, defaults()), noise(8<<20)
	remote := l.b.expose(make([]byte, len(data)))
	l.a.post(rdma(verbs.OpWrite, data, remote))
	require.Equal(t, []int{32, 64, 128}, []int{l.flight(), l.flight(), l.flight()}, "slow start")

	l.loseOnce(l.a, l.a.sent[len(l.a.sent)-1].PSN+1)
	require.Equal(t, []int{256, 512, 358}, []int{l.flight(), l.flight(), l.flight()}, "a loss")
	for range 4 {
		require.InDelta(t, 360, l.flight(), 3, "then slow growth")
	}

	afterSilence := func(of *end) []int {
		l.lose(func(from *end, _ *ib.Packet) bool { return from == of })
		l.run(10 * time.Millisecond)
		l.fate, l.a.sent = nil, nil
		for len(l.a.sent) == 0 {
			l.run(oneWay / 2)
		}
		return []int{l.flight(), l.flight(), l.flight()}
	}
	require.InDeltaSlice(t, []int{1, 364, 364}, afterSilence(l.b), 2, "a timeout that lost no data")
	require.Equal(t, []int{1, 5, 10}, afterSilence(l.a), "a timeout that did")
	l.finish()
	requireSame(t, data, remote.Buf)
}

func TestKinKeepWithinTheirGrant(t *testing.T) {
	const grant = 48
	o := defaults()
	o.kin = true
	l, data := newLink(t, o), noise(1<<20)
	l.b.peer.Grant(grant*mtu, false)
	l.a.post(rdma(verbs.OpWrite, data, l.b.expose(make([]byte, len(data)))))
	most := 0
	for l.a.Busy() {
		most = max(most, l.flight())
	}
	require.Equal(t, grant, most)
}

func TestTry(t *testing.T) {
	for _, narrow := range []bool{false, true} {
		l := newLink(t, defaults())
		// The peer is so slow that each probe is sent, and answered, several times.
		l.fate = func(_ *end, p *ib.Packet) []time.Duration {
			if narrow && len(p.Payload) == mtu {
				return nil
			}
			return []time.Duration{100 * time.Millisecond}
		}
		l.b.receive(mtu)
		for range 4 {
			l.a.Try(l.now, mtu)
			l.finish()
			require.Equal(t, !narrow, l.a.Largest() == mtu)
		}
		require.NotZero(t, l.a.stats.Timeouts)
		require.Empty(t, l.a.done)
		require.Empty(t, l.b.done)
	}
}

func TestStallNamesTheMTU(t *testing.T) {
	o := defaults()
	o.MTU = 4096
	l := newLink(t, o)
	l.lose(func(_ *end, p *ib.Packet) bool { return len(p.Payload) > 1400 })
	l.a.post(send(noise(5000)))
	l.run(o.Patience)
	require.ErrorIs(t, l.a.Err(), verbs.ErrPeerLost)
	require.ErrorContains(t, l.a.Err(), "MTU of 4096")
}

func divisible(data []byte, r *verbs.Region) verbs.SendWR {
	wr := rdma(verbs.OpWriteImm, data, r)
	wr.Flags |= verbs.Divisible
	return wr
}

func TestDividedWriteHasPacketsOfOneLength(t *testing.T) {
	o := defaults()
	o.Batch = 65000
	for _, base := range []int{2*mtu + 1, 3*mtu - 8, 64*mtu - 8, 1024*mtu - 4} {
		for size := base; size < base+10; size++ {
			l, data := newLink(t, o), noise(size)
			remote := l.b.expose(make([]byte, size))
			l.b.receive(0)
			l.a.post(divisible(data, remote))
			l.finish()
			requireSame(t, data, remote.Buf)
			require.Len(t, l.b.done, 1)
			require.LessOrEqual(t, len(l.a.sent), size/mtu+2)
			for _, p := range l.a.sent {
				require.Equal(t, l.a.sent[0].Len(), p.Len(), "size %d", size)
			}
		}
	}
}

func TestHeaderJoinsTheWriteBehindIt(t *testing.T) {
	const header = 32
	o := defaults()
	o.Batch = 65000
	for _, gap := range []int{0, 1} {
		l, data := newLink(t, o), noise(header+8*mtu)
		remote := l.b.expose(make([]byte, len(data)+gap))
		head, body := divisible(data[:header], remote), divisible(data[header:], remote)
		head.Op, head.Flags = verbs.OpWrite, verbs.Inline|verbs.Divisible
		body.Flags |= verbs.Inline
		body.RemoteAddr += uint64(header + gap)
		l.b.receive(0)
		l.a.post(head, body)
		l.finish()
		requireSame(t, data[:header], remote.Buf[:header])
		requireSame(t, data[header:], remote.Buf[header+gap:])
		require.Len(t, l.a.done, 1)
		require.Equal(t, gap == 0, l.a.sent[0].Len() == l.a.sent[1].Len())
	}
}

func TestOnlySustainedTransfersWaitToFillARun(t *testing.T) {
	const run, packets = 8, 10
	o := defaults()
	o.Batch = run * (mtu + 32)
	l, data := newLink(t, o), noise(packets*mtu-4)
	remote := l.b.expose(make([]byte, len(data)))
	write := func() int {
		l.a.sent = nil
		l.b.receive(0)
		l.a.post(divisible(data, remote))
		return len(l.a.sent)
	}
	require.Equal(t, packets, write())
	require.Equal(t, packets, write())
	for !l.a.Blocked() {
		write()
	}
	l.finish()

	require.Equal(t, run, write())
	require.True(t, l.a.Owes())
	require.False(t, l.a.Blocked())
	l.a.Release(l.now)
	require.Len(t, l.a.sent, packets)

	l.run(time.Second)
	require.Equal(t, packets, write())
}
