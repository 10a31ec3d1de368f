//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"sync"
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

func TestNoInlineDataWhereItsKeyMayBeUsed(t *testing.T) {
	for d, want := range map[driver]int{driverMLX5: 64, driverMANA: 0, driverHFI1: 0, driverUnknown: 0} {
		q, _ := newFakeQP(d, false)
		require.Equal(t, want, q.Caps().MaxInline, d)
	}
}

func TestEmptyRequestsPointAtAClearSegment(t *testing.T) {
	q, fake := newFakeQP(driverIRDMA, false)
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
	write := verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.Inline, Segments: segmentsOf("data")}
	reply := verbs.SendWR{Op: verbs.OpSend, Segments: segmentsOf("0123456789abcdef")}
	empty, flush := verbs.SendWR{Op: verbs.OpWrite}, verbs.SendWR{Op: verbs.OpFlush}
	batch := []verbs.SendWR{empty, write, empty, empty, write, reply, flush}
	for d, want := range map[driver][]int{driverMLX5: {7}, driverBnxtRE: {2, 4, 1}, driverCXGB4: {5, 2}} {
		q, fake := newFakeQP(d, d == driverCXGB4)
		require.NoError(t, q.PostSend(batch))
		require.Equal(t, want, fake.chainLengths(), d)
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

// replaceFunction puts f in the place of one of the libraries' functions, until the test ends.
func replaceFunction(t *testing.T, name string, f uintptr) {
	symbol := ffi.Symbol(name)
	original := *symbol
	*symbol = f
	t.Cleanup(func() { *symbol = original })
}

// fakeErrno gives the foreign calls an errno, which the result points to.
func fakeErrno(t *testing.T) *int32 {
	errno := new(int32)
	replaceFunction(t, "__errno_location", purego.NewCallback(func() uintptr { return ffi.AddressOf(errno) }))
	return errno
}

// The query stays in the firmware until the test ends.
func TestASlowQueryDelaysNeitherStatisticsNorTheWatchdog(t *testing.T) {
	querying, answer := make(chan struct{}), make(chan struct{})
	replaceFunction(t, "ibv_query_qp", purego.NewCallback(func() int32 {
		close(querying)
		<-answer
		return 0
	}))
	const timeout = 80 * time.Millisecond
	q, _ := newFakeQP(driverMLX5, false)
	q.mu.Lock()
	q.watchdog = newWatchdog(time.Now(), qos.Timers{}.Derive(timeout), timeout)
	q.watchdogTimer = time.AfterFunc(0, q.checkLiveness)
	q.mu.Unlock()
	<-querying
	t.Cleanup(func() {
		q.mu.Lock()
		done := q.query.done
		q.watchdog.watch.Leave()
		q.mu.Unlock()
		close(answer)
		<-done
	})
	q.Info()
	q.Delivery()
	require.Eventually(t, q.failed, time.Minute, time.Millisecond)
	require.ErrorIs(t, q.err(), verbs.ErrPeerLost)
}

// fakeObjects replaces the functions that create and destroy a queue pair's objects.
// It returns a device, and a function that counts the calls of a function that destroys.
func fakeObjects(t *testing.T, d driver) (*device, func(name string) int) {
	var mu sync.Mutex
	calls := map[string]int{}
	for _, name := range []string{
		"ibv_destroy_qp", "ibv_destroy_cq", "ibv_destroy_comp_channel", "ibv_dealloc_pd",
		"ibv_modify_qp", "rdma_init_qp_attr",
	} {
		replaceFunction(t, name, purego.NewCallback(func() int32 {
			mu.Lock()
			defer mu.Unlock()
			calls[name]++
			return 0
		}))
	}
	object, channel := new(ffi.QP), new(ffi.CompChannel)
	for _, name := range []string{"ibv_alloc_pd", "ibv_create_cq", "ibv_create_qp"} {
		replaceFunction(t, name, purego.NewCallback(func() uintptr { return ffi.AddressOf(object) }))
	}
	replaceFunction(t, "ibv_create_comp_channel", purego.NewCallback(func() uintptr {
		fd, _, _ := syscall.Syscall(syscall.SYS_EVENTFD2, 0, 0, 0)
		channel.FD = int32(fd)
		return ffi.AddressOf(channel)
	}))
	dev := &device{
		name: "fake0", quirks: quirksOf(false, d), ctx: &ffi.Context{CompVectors: 8}, gone: make(chan struct{}),
		refs: 1, resources: map[resource]struct{}{}, handlers: map[uintptr]asyncHandler{},
	}
	dev.inlineLimit.Store(maxInline)
	return dev, func(name string) int {
		mu.Lock()
		defer mu.Unlock()
		return calls[name]
	}
}

func TestACompletionQueueFallsBackToTheFirstVector(t *testing.T) {
	errno := fakeErrno(t)
	d, _ := fakeObjects(t, driverMLX5)
	replaceFunction(t, "ibv_create_cq", purego.NewCallback(func(_, _, _, _, vector uintptr) uintptr {
		if vector == 0 {
			return 1
		}
		*errno = int32(syscall.ENOSPC)
		return 0
	}))
	cq, err := d.newCompletionQueue(1)
	require.NoError(t, err)
	cq.destroy()
}

// The driver refuses a deep queue without setting errno, and lowers the inline size in silence.
func TestCapsAreWhatTheDriverGranted(t *testing.T) {
	errno := fakeErrno(t)
	d, _ := fakeObjects(t, driverHNS)
	replaceFunction(t, "ibv_create_qp", purego.NewCallback(func(_, address uintptr) uintptr {
		attr := ffi.At[ffi.QPInitAttr](address)
		if attr.SendDepth > 8192 {
			return 0
		}
		attr.Inline = min(attr.Inline, 32)
		return address
	}))
	*errno = int32(syscall.EAGAIN) // as reading an event leaves it
	caps := verbs.Caps{Limits: verbs.Limits{SendDepth: 30000, RecvDepth: 30000, MaxSegments: 1, MaxInline: 64}}
	_, err := d.createQP(0, 0, &caps)
	require.NoError(t, err)
	require.Equal(t, verbs.Limits{SendDepth: 8192 - reservedSends, RecvDepth: 30000, MaxSegments: 1, MaxInline: 32},
		caps.Limits)
	require.EqualValues(t, maxInline, d.inlineLimit.Load(), "the depth was at fault")
}

func TestCreationErrors(t *testing.T) {
	for _, test := range []struct {
		driver driver
		errno  syscall.Errno
		is     error
		says   string
	}{
		{driverRXE, syscall.EAGAIN, verbs.ErrNoQueuePairs, "pairs: the rdma cgroup"},
		{driverMLX5, syscall.EAGAIN, verbs.ErrNoQueuePairs, "firmware of fake0 has no further queue pair, or the rdma cgroup"},
		{driverMLX4, syscall.EDQUOT, verbs.ErrNoQueuePairs, "no further queue pair"},
		{driverMANA, syscall.EOPNOTSUPP, verbs.ErrNoDevice, "offers no queue pair of this kind"},
		{driverMLX5, syscall.EIO, syscall.EIO, "fake0 has failed"},
		{driverMLX5, syscall.EMFILE, syscall.EMFILE, "ulimit -n"},
	} {
		d := &device{name: "fake0", quirks: quirksOf(false, test.driver)}
		err := d.creationError("queue pair", test.errno, 0)
		require.ErrorIs(t, err, test.is)
		require.ErrorContains(t, err, test.says)
	}
}

func TestOnlyAnAddressMakesAPeerUnreachable(t *testing.T) {
	replaceFunction(t, "ibv_modify_qp", purego.NewCallback(func() int32 { return int32(syscall.ETIMEDOUT) }))
	d := &device{name: "fake0"}
	require.ErrorIs(t, d.modifyQP(nil, new(ffi.QPAttr), ffi.MaskState|ffi.MaskAddress), verbs.ErrUnreachable)
	err := d.modifyQP(nil, new(ffi.QPAttr), ffi.MaskState)
	require.ErrorContains(t, err, "fake0 has failed")
	require.NotErrorIs(t, err, verbs.ErrUnreachable)
}

func TestAQueuePairThatFailsAsItsDeviceIsRemovedIsFreedOnce(t *testing.T) {
	fakeErrno(t)
	d, calls := fakeObjects(t, driverMLX5)
	q := &queuePair{dev: d, done: make(chan struct{})}
	q.caps.SendDepth = 1
	var err error
	q.domain, err = d.acquireDomain(nil)
	require.NoError(t, err)
	require.NoError(t, q.init(new(cmID)))
	replaceFunction(t, "ibv_get_async_event", purego.NewCallback(func() int32 { return -1 }))
	replaceFunction(t, "rdma_get_cm_event", *ffi.Symbol("ibv_get_async_event"))
	q.cq.pollCall = ffi.HotCall{Func: purego.NewCallback(func() int32 { return 0 }), MayWait: true}

	close(d.gone)
	q.handleAsyncEvent(ffi.AsyncQPFatal)
	require.ErrorIs(t, q.register(), verbs.ErrDeviceRemoved)
	<-q.done
	require.Equal(t, []int{1, 1, 1}, []int{calls("ibv_destroy_qp"), calls("ibv_destroy_cq"), calls("ibv_dealloc_pd")})
}
