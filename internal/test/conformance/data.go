package conformance

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var dataChecks = []check{
	{"Send", func(t *testing.T, s Setup) { testSizes(t, s, verbs.OpSend) }},
	{"Write", func(t *testing.T, s Setup) { testSizes(t, s, verbs.OpWrite) }},
	{"Read", func(t *testing.T, s Setup) { testSizes(t, s, verbs.OpRead) }},
	{"ZeroLengthIgnoresKey", testZeroLengthIgnoresKey},
	{"ScatterGather", testScatterGather},
	{"Inline", testInline},
	{"Unregistered", testUnregistered},
	{"LazyReceives", testLazyReceives},
	{"Immediate", testImmediate},
	{"ReceiverNotReady", testReceiverNotReady},
	{"SendTooLong", testSendTooLong},
	{"BothWaysAtOnce", testBothWaysAtOnce},
}

// sizes straddle the padding, the path MTUs and the largest iWARP frame.
var sizes = []int{0, 1, 2, 3, 4, 5, 255, 1023, 1024, 1025, 4095, 4096, 4097, 8192, 65535, 65536, 65537, 3<<20 + 1}

func testSizes(t *testing.T, s Setup, op verbs.Op) {
	// The margin leaves the data unaligned, and shows a byte too many.
	const margin = 13
	client, server := Connect(t, s)
	for i, n := range sizes {
		n = min(n, client.QP.Caps().MaxMessage, server.QP.Caps().MaxMessage)
		local, remote := client, server
		if i%2 == 0 {
			local, remote = server, client
		}
		from, to := local, remote
		if op == verbs.OpRead {
			from, to = remote, local
		}
		src := from.Register(Pattern(i, n+2*margin), verbs.RemoteRead)
		dst := to.Register(make([]byte, n+2*margin), verbs.RemoteWrite)

		switch op {
		case verbs.OpSend:
			remote.PostRecv(uint64(i), dst.Segment(margin, n+margin))
			local.Do(verbs.SendWR{Op: op, Segments: part(src, margin, n)})
			remote.requireReceived(uint64(i), n)
		case verbs.OpWrite:
			local.Do(rdma(op, part(src, margin, n), dst, margin))
			local.sendAndReceive(remote)
		default:
			local.Do(rdma(op, part(dst, margin, n), src, margin))
		}
		want := make([]byte, len(dst.Buf))
		copy(want[margin:], src.Buf[margin:margin+n])
		requireBytes(t, want, dst.Buf, fmt.Sprintf("%d bytes and their margins", n))
	}
}

func testZeroLengthIgnoresKey(t *testing.T, s Setup) {
	client, server := Connect(t, s)
	for _, op := range []verbs.Op{verbs.OpWrite, verbs.OpRead} {
		client.Do(verbs.SendWR{Op: op})
		client.Do(verbs.SendWR{Op: op, RemoteAddr: 1<<64 - 1, RemoteKey: 0xdeadbeef})
	}
	server.PostRecv(1)
	client.Do(verbs.SendWR{Op: verbs.OpSend})
	server.requireReceived(1, 0)
	exchange(client, server)
}

// scatter returns count segments of uneven lengths, each in its own region,
// that together hold data.
func scatter(e *End, data []byte, count int) []verbs.Segment {
	var segs []verbs.Segment
	for i := range count {
		n := len(data)
		if i < count-1 {
			n = []int{1, n/3 + 1, 7}[i%3]
		}
		segs = append(segs, whole(e.registerSink(slices.Clone(data[:n])))...)
		data = data[n:]
	}
	return segs
}

func gather(segs []verbs.Segment) []byte {
	var data []byte
	for _, seg := range segs {
		data = append(data, seg.Buf...)
	}
	return data
}

func testScatterGather(t *testing.T, s Setup) {
	client, server := Connect(t, s)
	count := min(client.QP.Caps().MaxSegments, server.QP.Caps().MaxSegments, 8)
	for _, n := range []int{100, 150_001} {
		data := Pattern(n, n)
		out := scatter(client, data, count)

		in := scatter(server, make([]byte, n), count)
		slices.Reverse(in)
		server.PostRecv(1, in...)
		client.Do(verbs.SendWR{Op: verbs.OpSend, Segments: out})
		server.requireReceived(1, n)
		requireBytes(t, data, gather(in), "Send")

		remote := server.Register(make([]byte, n), verbs.RemoteRead|verbs.RemoteWrite)
		client.Do(rdma(verbs.OpWrite, out, remote, 0))
		client.sendAndReceive(server)
		requireBytes(t, data, remote.Buf, "Write")

		back := scatter(client, make([]byte, n), min(count, client.QP.Caps().MaxReadSegments))
		client.Do(rdma(verbs.OpRead, back, remote, 0))
		requireBytes(t, data, gather(back), "Read")
	}
}

func testInline(t *testing.T, s Setup) {
	const rounds, bulk = 16, 1 << 20
	client, server := Connect(t, s)
	n := min(client.QP.Caps().MaxInline, 1<<16)
	if n < 2 {
		return
	}
	remote := server.Register(make([]byte, 2*rounds*n+bulk), verbs.RemoteWrite)
	// Behind a long Write, the requests cannot leave before PostSend returns.
	client.Post(rdma(verbs.OpWrite, whole(client.Register(make([]byte, bulk), 0)), remote, 2*rounds*n))

	want, buf := Pattern(1, 2*rounds*n), make([]byte, n)
	segs := []verbs.Segment{{Buf: buf}}
	if client.QP.Caps().MaxSegments > 1 {
		segs = []verbs.Segment{{Buf: buf[:1]}, {Buf: buf[1:]}}
	}
	for i := range 2 * rounds {
		wr := rdma(verbs.OpWrite, segs, remote, i*n)
		if i%2 == 1 {
			server.PostRecv(uint64(i), remote.Segment(i*n, n))
			wr = verbs.SendWR{Op: verbs.OpSend, Segments: segs}
		}
		wr.Flags = verbs.Inline
		copy(buf, want[i*n:])
		client.Post(wr)
		clear(buf)
	}
	for i := range rounds {
		server.requireReceived(uint64(2*i+1), n)
	}
	requireBytes(t, want, remote.Buf[:len(want)], "inline data")
}

func testUnregistered(t *testing.T, s Setup) {
	const n = 100_000
	client, server := Connect(t, s)
	if !client.QP.Caps().Unregistered {
		return
	}
	data, read, received := Pattern(1, n), make([]byte, n), make([]byte, n)
	remote := server.Register(make([]byte, n), verbs.RemoteRead|verbs.RemoteWrite)
	client.Do(rdma(verbs.OpWrite, []verbs.Segment{{Buf: data}}, remote, 0))
	client.Do(rdma(verbs.OpRead, []verbs.Segment{{Buf: read}}, remote, 0))
	requireBytes(t, data, read, "Write and Read")

	client.PostRecv(1, verbs.Segment{Buf: received})
	server.Do(verbs.SendWR{Op: verbs.OpSend, Segments: whole(remote)})
	client.requireReceived(1, n)
	requireBytes(t, data, received, "Send")
}

func testImmediate(t *testing.T, s Setup) {
	client, server := Connect(t, s)
	require.Equal(t, s.Client.Network() != "iwarp", client.QP.Caps().Immediate, "InfiniBand's transport always has it")
	if !client.QP.Caps().Immediate {
		return
	}
	for i, n := range []int{0, 1, 4096, 20_001} {
		imm := []uint32{0x01020304, 0, 0xffffffff, 0x80000001}[i]
		src := client.Register(Pattern(i, n+1), 0)
		dst := server.Register(make([]byte, 2*n+1), verbs.RemoteWrite)

		server.PostRecv(1, part(dst, 0, n)...)
		client.Do(verbs.SendWR{Op: verbs.OpSendImm, Segments: part(src, 0, n), Imm: imm})
		require.Equal(t, verbs.Completion{ID: 1, Op: verbs.OpRecvImm, Len: uint32(n), Imm: imm}, server.Received())
		requireBytes(t, src.Buf[:n], dst.Buf[:n], "Send")

		server.PostRecv(2)
		wr := rdma(verbs.OpWriteImm, part(src, 0, n), dst, n)
		wr.Imm = imm
		if n == 0 {
			wr.RemoteAddr, wr.RemoteKey = 0xbad, 0xbad
		}
		client.Do(wr)
		require.Equal(t, verbs.Completion{ID: 2, Op: verbs.OpRecvWriteImm, Len: uint32(n), Imm: imm}, server.Received())
		requireBytes(t, src.Buf[:n], dst.Buf[n:2*n], "Write")
	}
}

func testReceiverNotReady(t *testing.T, s Setup) {
	client, server := Connect(t, s)
	out := client.Register(Pattern(1, 10_000), 0)
	send := verbs.SendWR{ID: 1, Op: verbs.OpSend, Segments: whole(out)}
	if !client.QP.Caps().ReceiverNotReady {
		s.requireRefused(t, client, server, send, verbs.ErrProtocol)
		return
	}
	send.Flags = verbs.Signaled
	client.Post(send)
	requirePending(t, client.sent, "a Send completed with no receive")
	in := server.Register(make([]byte, len(out.Buf)), verbs.LocalWrite)
	server.PostRecv(2, whole(in)...)
	server.requireReceived(2, len(out.Buf))
	client.requireSent(1, verbs.OpSend)
	requireBytes(t, out.Buf, in.Buf, "the Send that waited")
	exchange(client, server)
}

// requireRefused has client post wr, and checks that both ends then fail, with
// kind if they can know it.
func (s Setup) requireRefused(t *testing.T, client, server *End, wr verbs.SendWR, kind error) {
	t.Helper()
	wrs := []verbs.SendWR{wr}
	if s.flushProvesPlacement(client) { // then it must not complete after refused work
		wrs = append(wrs, verbs.SendWR{Op: verbs.OpFlush, Flags: verbs.Signaled})
	}
	_ = client.QP.PostSend(wrs) // may already have failed
	// siw takes an address that wraps for a failure of its own.
	wraps := wr.RemoteAddr+uint64(verbs.Len(wr.Segments)) < wr.RemoteAddr
	err := client.Failure()
	if requesterGetsCause(s.Client) && (requesterGetsCause(s.Server) || !wraps) {
		require.ErrorIs(t, err, kind, "the requester's error")
	}
	if !responderGetsCause(s.Server) {
		require.NoError(t, client.QP.Close())
	}
	err = server.Failure()
	if responderGetsCause(s.Server) {
		require.ErrorIs(t, err, kind, "the responder's error")
	}
}

func testSendTooLong(t *testing.T, s Setup) {
	for _, n := range []int{64, 100_000} {
		client, server := Connect(t, s)
		in := server.Register(make([]byte, 2*n), verbs.LocalWrite)
		server.PostRecv(1, in.Segment(0, n))
		send := verbs.SendWR{Op: verbs.OpSend, Segments: whole(client.Register(Pattern(1, n+1), 0))}
		s.requireRefused(t, client, server, send, verbs.ErrProtocol)
		requireBytes(t, make([]byte, n), in.Buf[n:], "the bytes after the receive")
	}
}

// testBothWaysAtOnce posts more each way than socket buffers hold, which
// deadlocks a back end that stops reading while it cannot write.
func testBothWaysAtOnce(t *testing.T, s Setup) {
	const n, rounds = 1 << 20, 4
	client, server := Connect(t, s)
	ends := []*End{client, server}
	var src, written, read [2]*verbs.Region
	for i, e := range ends {
		src[i] = e.Register(Pattern(i, n), verbs.RemoteRead)
		written[i] = e.Register(make([]byte, n), verbs.RemoteWrite)
		read[i] = e.registerSink(make([]byte, n))
	}
	for i, e := range ends {
		for range rounds {
			e.Post(rdma(verbs.OpWrite, whole(src[i]), written[1-i], 0))
		}
		wr := rdma(verbs.OpRead, whole(read[i]), src[1-i], 0)
		wr.Flags = verbs.Signaled
		e.Post(wr)
	}
	for _, e := range ends {
		e.requireSent(0, verbs.OpRead)
	}
	exchange(client, server)
	for i := range ends {
		requireBytes(t, src[1-i].Buf, written[i].Buf, "Write")
		requireBytes(t, src[1-i].Buf, read[i].Buf, "Read")
	}
}
