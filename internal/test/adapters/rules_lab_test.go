//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package adapters_test

import (
	"runtime"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/test/adapters"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

const depth = 200

// A queuePair is made straight through the binding, so that nothing keeps it from breaking
// a rule. It is never connected, since the rules see a request before the device does.
type queuePair struct {
	ctx     *ffi.Context
	pd      uintptr
	qp      *ffi.QP
	granted *ffi.QPInitAttr
	region  *ffi.MR
	memory  []byte
}

func newQueuePair(t *testing.T, p adapters.Profile) *queuePair {
	ctx, errno := ffi.OpenDevice(p.Rail.Device())
	require.NotNil(t, ctx, errno)
	t.Cleanup(func() { ffi.CloseDevice(ctx) })
	pd, errno := ffi.AllocPD(ctx)
	require.Zero(t, errno)
	t.Cleanup(func() { ffi.DeallocPD(pd) })
	cq, errno := ffi.CreateCQ(ctx, 2*depth, nil, 0)
	require.Zero(t, errno)
	t.Cleanup(func() { ffi.DestroyCQ(cq) })

	q := &queuePair{ctx: ctx, pd: pd, memory: make([]byte, 4096), granted: &ffi.QPInitAttr{
		Type: ffi.QPTypeRC, SendCQ: cq, RecvCQ: cq, SendDepth: depth, RecvDepth: depth, SendSGEs: 2, RecvSGEs: 2, Inline: 64,
	}}
	q.qp, errno = ffi.CreateQP(pd, q.granted)
	require.Zero(t, errno)
	t.Cleanup(func() { ffi.DestroyQP(q.qp) })
	q.region, errno = ffi.RegMR(pd, ffi.AddressOf(&q.memory[0]), len(q.memory), ffi.AccessLocalWrite)
	require.Zero(t, errno)
	t.Cleanup(func() { _ = ffi.DeregMR(q.region) })
	return q
}

// A request has segments of the given lengths. If it is stale, it points to them and
// says that it has none.
type request struct {
	opcode, flags uint32
	lengths       []uint32
	stale         bool
}

// receive is a request's opcode for the receive queue.
const receive = 1 << 31

// These are globals to keep them on the heap, where their addresses cannot change.
var (
	sends    [depth + 1]ffi.SendWR
	receives [depth + 1]ffi.RecvWR
	segments [depth + 1][3]ffi.SGE
	refused  uintptr
)

// post posts the requests as one chain. The device's answer is of no interest.
func (q *queuePair) post(requests []request) {
	for i, r := range requests {
		clear(segments[i][:])
		for j, length := range r.lengths {
			segments[i][j] = ffi.SGE{Addr: ffi.AddressOf(&q.memory[0]), Length: length, Key: q.region.LocalKey}
		}
		n := int32(len(r.lengths))
		if r.stale {
			n = 0
		}
		sends[i] = ffi.SendWR{Opcode: r.opcode, Flags: r.flags, SGEs: ffi.AddressOf(&segments[i]), NumSGEs: n}
		receives[i] = ffi.RecvWR{SGEs: ffi.AddressOf(&segments[i]), NumSGEs: n}
		if i > 0 {
			sends[i-1].Next, receives[i-1].Next = ffi.AddressOf(&sends[i]), ffi.AddressOf(&receives[i])
		}
	}
	call := ffi.PostSendCall(q.ctx, q.qp, &refused)
	call.SetWR(ffi.AddressOf(&sends))
	if requests[0].opcode == receive {
		call = ffi.PostRecvCall(q.ctx, q.qp, &refused)
		call.SetWR(ffi.AddressOf(&receives))
	}
	call.CallViaScheduler()
}

// TestLabRules shows that each rule of work requests can be broken, since the suites
// only show that they are not.
func TestLabRules(t *testing.T) {
	if !lab.InGuest(t, 1, adapters.Layer(t)) {
		return
	}
	with := func(opcode uint32, lengths ...uint32) request { return request{opcode: opcode, lengths: lengths} }
	inline := func(opcode uint32, lengths ...uint32) request {
		return request{opcode: opcode, flags: ffi.SendInline, lengths: lengths}
	}
	many := func(n int, r request) []request { return slices.Repeat([]request{r}, n) }

	for _, test := range []struct {
		rule      string
		profile   adapters.Profile
		good, bad []request
	}{
		{"request_sizes", adapters.MLX5, many(1, with(ffi.WRSend, 1, 1)), many(1, with(ffi.WRSend, 1, 1, 1))},
		{"request_sizes", adapters.MLX5, many(1, inline(ffi.WRSend, 124)), many(1, inline(ffi.WRSend, 125))},
		{"send_queue_full", adapters.MLX5, many(depth, with(ffi.WRSend, 1)), many(depth+1, with(ffi.WRSend, 1))},
		{"inline_takes_first_segment", adapters.IRDMA, many(1, inline(ffi.WRSend, 9)), many(1, inline(ffi.WRSend, 4, 5))},
		{"empty_request_reads_segment", adapters.IRDMA, many(1, with(ffi.WRWrite)), many(1, request{lengths: []uint32{9}, stale: true})},
		{"empty_receive_reads_segment", adapters.IRDMA, []request{with(receive, 9), with(receive, 0)}, []request{with(receive, 9), with(receive)}},
		{"empty_request_keeps_length", adapters.BnxtRE, []request{with(ffi.WRWrite), with(ffi.WRWrite, 9)}, []request{with(ffi.WRWrite, 9), with(ffi.WRWrite)}},
		{"inline_segments_start_slots", adapters.BnxtRE, many(1, with(ffi.WRSend, 4, 5)), many(1, inline(ffi.WRSend, 4, 5))},
		{"push_corrupts_inline_data", adapters.BnxtRE, many(1, with(ffi.WRSend, 9)), many(1, inline(ffi.WRSend, 9))},
		{"write_before_short_send_needs_key", adapters.CXGB4, []request{inline(ffi.WRWrite, 9), with(ffi.WRSend, 17)}, []request{inline(ffi.WRWrite, 9), with(ffi.WRSend, 16)}},
		{"read_sink_needs_remote_write", adapters.CXGB4, many(1, with(ffi.WRRead)), many(1, with(ffi.WRRead, 9))},
		{"grants_no_inline_data", adapters.HFI1, many(1, with(ffi.WRSend, 9)), many(1, inline(ffi.WRSend, 9))},
		{"inline_flag_is_ignored", adapters.MANA, many(1, with(ffi.WRSend, 9)), many(1, inline(ffi.WRSend, 9))},
		{"first_segment_is_repeated", adapters.MANA, many(1, with(receive, 9)), many(1, with(receive, 4, 5))},
		{"receive_needs_segment", adapters.MANA, many(1, with(receive, 0)), many(1, with(receive))},
		{"one_page_of_reads", adapters.MANA, many(128, with(ffi.WRRead, 9)), many(129, with(ffi.WRRead, 9))},
	} {
		t.Run(test.rule, func(t *testing.T) {
			adapters.Use(t, test.profile)
			newQueuePair(t, test.profile).post(test.good)
			assert.Empty(t, adapters.Broken(t))
			newQueuePair(t, test.profile).post(test.bad)
			assert.Contains(t, adapters.Broken(t), test.rule)
		})
	}

	t.Run("registers_dmabuf", testDMABufArguments)

	t.Run("create_fails_without_errno", func(t *testing.T) {
		adapters.Use(t, adapters.BnxtRE)
		q := newQueuePair(t, adapters.BnxtRE)
		pd, errno := ffi.AllocPD(q.ctx)
		require.Zero(t, errno)
		defer ffi.DeallocPD(pd)

		// The binding must not report what an earlier call has left in errno.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		adapters.CallOf(t, "ibv_alloc_pd").Fail(syscall.EAGAIN, 1)
		_, errno = ffi.AllocPD(q.ctx)
		require.Equal(t, syscall.EAGAIN, errno)
		q.granted.Inline = 97
		qp, errno := ffi.CreateQP(pd, q.granted)
		require.Nil(t, qp)
		require.NotZero(t, errno)
		require.NotEqual(t, syscall.EAGAIN, errno)
	})
}

func testDMABufArguments(t *testing.T) {
	adapters.Use(t, adapters.MLX5)
	const size, base = 2 << 12, 1 << 40
	const rights = ffi.AccessLocalWrite | ffi.AccessRemoteWrite | ffi.AccessRelaxedOrdering
	pd := newQueuePair(t, adapters.MLX5).pd
	fd := int(adapters.NewDMABuf(t, size).Fd())

	region, errno := ffi.RegDMABuf(pd, fd, 100, size-100, base+100, rights)
	require.Zero(t, errno)
	assert.Contains(t, adapters.Regions(t), adapters.Region{Len: size - 100, Access: rights})
	require.Zero(t, ffi.DeregMR(region))
	assert.Empty(t, adapters.Broken(t))

	for name, bad := range map[string]struct {
		fd, length   int
		iova, access uint64
	}{
		"another offset in the page":  {fd, 1, base, rights},
		"past the end":                {fd, size - 99, base + 100, rights},
		"remote write without local":  {fd, 1, base + 100, ffi.AccessRemoteWrite},
		"a file that is not a dmabuf": {syscall.Stdout, 1, base + 100, rights},
	} {
		_, errno = ffi.RegDMABuf(pd, bad.fd, 100, bad.length, bad.iova, uintptr(bad.access))
		assert.Equal(t, syscall.EINVAL, errno, name)
		assert.Equal(t, []string{"registers_dmabuf"}, adapters.Broken(t), name)
	}
}
