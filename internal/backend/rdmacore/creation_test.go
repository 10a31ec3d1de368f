//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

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
	require.Eventually(t, q.failed, 20*time.Second, time.Millisecond)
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

// newUnregisteredQP returns a queue pair of fakeObjects, on a device that has no events.
func newUnregisteredQP(t *testing.T) (q *queuePair, calls func(name string) int) {
	fakeErrno(t)
	d, calls := fakeObjects(t, driverMLX5)
	q = &queuePair{dev: d, done: make(chan struct{})}
	q.caps.SendDepth = 1
	var err error
	q.domain, err = d.acquireDomain(nil)
	require.NoError(t, err)
	require.NoError(t, q.init(new(cmID)))
	replaceFunction(t, "ibv_get_async_event", purego.NewCallback(func() int32 { return -1 }))
	replaceFunction(t, "rdma_get_cm_event", *ffi.Symbol("ibv_get_async_event"))
	q.cq.pollCall = ffi.HotCall{Func: purego.NewCallback(func() int32 { return 0 }), MayWait: true}
	return q, calls
}

func TestAQueuePairThatFailsAsItsDeviceIsRemovedIsFreedOnce(t *testing.T) {
	q, calls := newUnregisteredQP(t)
	close(q.dev.gone)
	q.handleAsyncEvent(ffi.AsyncQPFatal)
	require.ErrorIs(t, q.register(), verbs.ErrDeviceRemoved)
	<-q.done
	require.Equal(t, []int{1, 1, 1}, []int{calls("ibv_destroy_qp"), calls("ibv_destroy_cq"), calls("ibv_dealloc_pd")})
}

// cxgb4 holds a spin lock that its poll needs for as long as the firmware takes.
func TestTheOwnerDoesNotPollWhileTheDeviceStops(t *testing.T) {
	q, _ := newUnregisteredQP(t)
	stopping, stopped := make(chan struct{}), make(chan struct{})
	replaceFunction(t, "ibv_modify_qp", purego.NewCallback(func() int32 {
		close(stopping)
		<-stopped
		return 0
	}))
	q.fail(verbs.ErrDisconnected)
	<-stopping
	before := q.cq.pollCall.Count
	_, err := q.Poll(make([]verbs.Completion, 1))
	polls := q.cq.pollCall.Count - before
	close(stopped)
	require.NoError(t, q.Close())
	require.NoError(t, err)
	require.Zero(t, polls)
}
