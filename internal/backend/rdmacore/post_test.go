//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A postedRequest is what a driver would see of a work request.
type postedRequest struct {
	segments int
	// first is the first segment, whatever the count.
	first ffi.SGE
	// inline is the first segment's data, if the request has the flag.
	inline string
}

// A fakeDriver stands in for the functions of a driver's data path.
type fakeDriver struct {
	// chains has the requests of each call that posted any.
	chains [][]postedRequest
	// result is what each call returns.
	result int32
}

// newFakeQP returns an open queue pair whose data path calls a fakeDriver. It has no
// kernel objects, so it never runs teardown: its cause is set in advance to one that
// any other replaces.
func newFakeQP(d driver, iwarp bool) (*queuePair, *fakeDriver) {
	fake := new(fakeDriver)
	dev := &device{name: "fake0", iwarp: iwarp, quirks: quirksOf(iwarp, d), gone: make(chan struct{})}
	dev.limits = ffi.DeviceAttr{MaxWR: 1024, MaxCQE: 4096, MaxSGE: 8, MaxReadSGE: 8}
	cfg := verbs.QPConfig{SendDepth: 64, RecvDepth: 64, MaxSegments: 4, MaxInline: 64}
	q := &queuePair{dev: dev, caps: capsFor(cfg, &dev.limits, &dev.quirks, iwarp), cq: new(completionQueue)}
	q.caps.MaxMessage = maxMessage(new(ffi.PortAttr))
	q.cause = verbs.ErrDisconnected
	q.sends.init(q.caps.SendDepth)
	q.sendCall = ffi.HotCall{Func: purego.NewCallback(fake.postSend), MayWait: true}
	q.recvCall = ffi.HotCall{Func: purego.NewCallback(fake.postRecv), MayWait: true}
	q.cq.pollCall = ffi.HotCall{Func: purego.NewCallback(func() int32 { return fake.result }), MayWait: true}
	q.cq.armCall = q.cq.pollCall
	q.canRead = true
	q.initProofsLocked()
	q.opened.Store(true)
	return q, fake
}

func (f *fakeDriver) postSend(_, first uintptr) int32 {
	var chain []postedRequest
	for wr := ffi.At[ffi.SendWR](first); wr != nil; wr = ffi.At[ffi.SendWR](wr.Next) {
		r := postedRequest{segments: int(wr.NumSGEs), first: *ffi.At[ffi.SGE](wr.SGEs)}
		if wr.Flags&ffi.SendInline != 0 {
			r.inline = string(unsafe.Slice(ffi.At[byte](r.first.Addr), r.first.Length))
		}
		chain = append(chain, r)
	}
	f.chains = append(f.chains, chain)
	return f.result
}

func (f *fakeDriver) postRecv(_, first uintptr) int32 {
	var chain []postedRequest
	for wr := ffi.At[ffi.RecvWR](first); wr != nil; wr = ffi.At[ffi.RecvWR](wr.Next) {
		chain = append(chain, postedRequest{segments: int(wr.NumSGEs), first: *ffi.At[ffi.SGE](wr.SGEs)})
	}
	f.chains = append(f.chains, chain)
	return f.result
}

func (f *fakeDriver) chainLengths() (lengths []int) {
	for _, chain := range f.chains {
		lengths = append(lengths, len(chain))
	}
	return lengths
}

func segmentsOf(parts ...string) (segments []verbs.Segment) {
	for _, part := range parts {
		segments = append(segments, verbs.Segment{Buf: []byte(part), Key: 7})
	}
	return segments
}

func TestInlineDataIsOneSegment(t *testing.T) {
	q, fake := newFakeQP(driverIRDMA, false)
	require.NoError(t, q.PostSend([]verbs.SendWR{
		{Op: verbs.OpSend, Flags: verbs.Inline, Segments: segmentsOf("head", "", "er", " and body")},
		{Op: verbs.OpWrite, Segments: segmentsOf("not", "inline")},
		{Op: verbs.OpWrite, Flags: verbs.Inline, Segments: segmentsOf("a", "b")},
	}))
	got := fake.chains[0]
	require.Equal(t, []int{1, 2, 1}, []int{got[0].segments, got[1].segments, got[2].segments})
	require.Equal(t, []string{"header and body", "ab"}, []string{got[0].inline, got[2].inline})
}

// memcmp of no bytes stands in for the driver, since a callback allocates.
func TestJoiningAndSplittingAllocateNothing(t *testing.T) {
	q, _ := newFakeQP(driverCXGB4, true)
	memcmp, err := purego.Dlsym(purego.RTLD_DEFAULT, "memcmp")
	require.NoError(t, err)
	q.sendCall = q.dev.hotCall(ffi.HotCall{Func: memcmp})
	batch := []verbs.SendWR{
		{Op: verbs.OpWrite, Flags: verbs.Inline, Segments: segmentsOf("a", "b")},
		{Op: verbs.OpSend, Segments: segmentsOf("0123456789abcdef")},
	}
	allocations := testing.AllocsPerRun(20, func() { err = q.PostSend(batch) })
	require.NoError(t, err)
	require.Zero(t, allocations)
}

func TestInlineDataIsOnlyForDriversThatCopyIt(t *testing.T) {
	for d, want := range map[driver]int{driverMLX5: 64, driverMANA: 0, driverHFI1: 0, driverBnxtRE: 0, driverUnknown: 0} {
		q, _ := newFakeQP(d, false)
		require.Equal(t, want, q.Caps().MaxInline, d)
	}
}

func TestEmptyRequestsPointAtAClearSegment(t *testing.T) {
	q, fake := newFakeQP(driverERDMA, true)
	data := segmentsOf("data")
	for _, batch := range [][][]verbs.Segment{{data, data}, {nil}, {nil, data, segmentsOf("")}} {
		var sends []verbs.SendWR
		var recvs []verbs.RecvWR
		for _, segments := range batch {
			sends = append(sends, verbs.SendWR{Op: verbs.OpWrite, Segments: segments})
			recvs = append(recvs, verbs.RecvWR{Segments: segments})
		}
		fake.chains = nil
		require.NoError(t, q.PostSend(sends))
		require.NoError(t, q.PostRecv(recvs))
		require.Equal(t, []int{len(batch), len(batch)}, fake.chainLengths())
		for _, chain := range fake.chains {
			for i, r := range chain {
				require.Equal(t, verbs.Len(batch[i]) == 0, r == postedRequest{}, "request %d is %+v", i, r)
			}
		}
	}
}

func TestChainsAreSplitOnlyForDriversThatNeedIt(t *testing.T) {
	write := verbs.SendWR{Op: verbs.OpWrite, Segments: segmentsOf("data")}
	reply := verbs.SendWR{Op: verbs.OpSend, Segments: segmentsOf("0123456789abcdef")}
	empty, flush := verbs.SendWR{Op: verbs.OpWrite}, verbs.SendWR{Op: verbs.OpFlush}
	for d, want := range map[driver][]int{driverMLX5: {7}, driverBnxtRE: {2, 4, 1}, driverCXGB4: {5, 2}} {
		q, fake := newFakeQP(d, d == driverCXGB4)
		batch := []verbs.SendWR{empty, write, empty, empty, write, reply, flush}
		if q.caps.MaxInline > 0 {
			batch[4].Flags = verbs.Inline
		}
		require.NoError(t, q.PostSend(batch))
		require.Equal(t, want, fake.chainLengths(), d)
	}
}

func TestEmptyRequestsHaveASegmentForDriversThatNeedOne(t *testing.T) {
	for d, want := range map[driver][]int{driverMLX5: {0, 0}, driverIRDMA: {0, 1}, driverMANA: {1, 1}, driverSIW: {1, 1}} {
		q, fake := newFakeQP(d, d == driverSIW)
		require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpRead}}))
		require.NoError(t, q.PostRecv([]verbs.RecvWR{{}}))
		require.Equal(t, want, []int{fake.chains[0][0].segments, fake.chains[1][0].segments}, d)
	}
}

func TestAPortWithNoLargestMessageCarriesData(t *testing.T) {
	q, _ := newFakeQP(driverMANA, false)
	require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpSend, Segments: segmentsOf("data")}}))
}

func TestAFailedPollOrArmEndsTheQueuePair(t *testing.T) {
	q, fake := newFakeQP(driverMLX5, false)
	fake.result = -2
	_, _ = q.Poll(make([]verbs.Completion, 1))
	require.ErrorContains(t, q.err(), "ibv_poll_cq failed")

	q, fake = newFakeQP(driverRXE, false)
	fake.result = int32(syscall.EIO)
	q.cq.pollCall.Func = purego.NewCallback(func() int32 { return 0 })
	q.shouldWake(0)
	require.ErrorContains(t, q.err(), "ibv_req_notify_cq")
}

func TestARefusedPostHidesNoCause(t *testing.T) {
	q, fake := newFakeQP(driverCXGB4, true)
	fake.result = -int32(syscall.EINVAL)
	require.ErrorIs(t, q.PostRecv([]verbs.RecvWR{{}}), verbs.ErrDisconnected)

	q, fake = newFakeQP(driverBnxtRE, false)
	fake.result = int32(syscall.EINVAL)
	require.ErrorContains(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpSend}}), "ibv_post_send")
	q.fail(completionError(&ffi.WC{Status: ffi.WCRetriesExceeded}, false, &q.dev.quirks))
	require.ErrorIs(t, q.err(), verbs.ErrPeerLost)
}

func TestOnlyKnownDriversBypassTheScheduler(t *testing.T) {
	for d, want := range map[driver]bool{
		driverMLX5: false, driverRXE: false, driverSIW: false,
		driverBnxtRE: true, driverCXGB4: true, driverIRDMA: true, driverHFI1: true, driverUnknown: true,
	} {
		dev := device{quirks: quirksOf(false, d)}
		require.Equal(t, want, dev.hotCall(ffi.HotCall{}).MayWait, d)
	}
}

func TestTheWatchdogTimesSendsThatHaveCredits(t *testing.T) {
	for _, credited := range []bool{false, true} {
		q, _ := newFakeQP(driverMLX5, false)
		q.timesSends = credited
		require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpWriteImm, Segments: segmentsOf("data")}}))
		require.Equal(t, !credited, q.takeActivityLocked().suspended)
	}
}

// A device sends each new request at once, whether or not the peer is there.
func TestWritingToADeadPeerIsNoProgress(t *testing.T) {
	const timeout = time.Second
	q, _ := newFakeQP(driverMLX5, false)
	q.timesSends = true
	w := newWatchdog(epoch, qos.Timers{}.Derive(timeout), timeout)
	for now := time.Duration(0); now < timeout; now += w.period {
		wr := verbs.SendWR{Op: verbs.OpWriteImm, Flags: verbs.Signaled, Segments: segmentsOf("data")}
		require.NoError(t, q.PostSend([]verbs.SendWR{wr}))
		a := q.takeActivityLocked()
		a.transport = transportState{known: true, isPSN: true, sent: q.sends.posted.Load()}
		if _, _, err := w.check(epoch.Add(now), a); err != nil {
			return
		}
	}
	t.Fatal("the watchdog did not give up")
}
