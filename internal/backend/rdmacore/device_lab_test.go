//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestLabDevice(t *testing.T) {
	eachDevice(t, func(t *testing.T, rail lab.Rail) {
		t.Run("Driver", func(t *testing.T) {
			want := map[lab.Rail]driver{lab.RXE1: driverRXE, lab.SIW: driverSIW}[rail]
			require.Equal(t, want, openDevice(t, rail).quirks.driver)
		})
		t.Run("MinimalLimits", func(t *testing.T) { checkMinimalLimits(t, rail) })
		t.Run("CompletionBeforeArming", func(t *testing.T) { checkCompletionBeforeArming(t, rail) })
		t.Run("CompletionTakenByAnother", func(t *testing.T) { checkCompletionTaken(t, rail) })
		if rail != lab.SIW {
			t.Run("SharedRoute", func(t *testing.T) { checkSharedRoute(t, rail) })
		}
	})
}

// checkMinimalLimits makes a device report limits of one segment and one Read,
// and refuse inline data.
func checkMinimalLimits(t *testing.T, rail lab.Rail) {
	d := openDevice(t, rail)
	limits := d.limits
	t.Cleanup(func() {
		d.limits = limits
		d.inlineLimit.Store(maxInline)
	})
	d.limits.MaxSGE, d.limits.MaxReadSGE, d.limits.MaxInitiator, d.limits.MaxResponder = 1, 1, 1, 1
	intercept(t, ffi.Symbol("ibv_create_qp"), func(args [3]uintptr, call func() uintptr) uintptr {
		if ffi.At[ffi.QPInitAttr](args[1]).Inline == 0 {
			return call()
		}
		errno, _, _ := purego.SyscallN(*ffi.Symbol("__errno_location"))
		*ffi.At[int32](errno) = int32(unix.EINVAL)
		return 0
	})

	reader, source := conformance.Connect(t, ownAddress(t, rail))
	caps := reader.QP.Caps()
	require.Equal(t, []int{0, 1, 1}, []int{caps.MaxInline, caps.MaxSegments, reader.QP.Info().InitiatorDepth})
	const reads, size = 8, 5000
	from := source.Register(conformance.Pattern(1, reads*size), verbs.RemoteRead)
	to := reader.Register(make([]byte, reads*size), verbs.LocalWrite)
	for off := 0; off < reads*size; off += size {
		reader.Post(verbs.SendWR{
			Op: verbs.OpRead, Segments: []verbs.Segment{to.Segment(off, size)},
			RemoteAddr: from.Addr + uint64(off), RemoteKey: from.RemoteKey,
		})
	}
	reader.Do(verbs.SendWR{Op: verbs.OpFlush})
	require.Equal(t, from.Buf, to.Buf)

	client, server := streamPair(t, rail)
	_, err := client.Write([]byte("hi"))
	require.NoError(t, err)
	got := make([]byte, 10)
	n, err := server.Read(got)
	require.NoError(t, err)
	require.Equal(t, "hi", string(got[:n]))
}

// quietPair returns a receiver with a receive posted, and a function that fills
// it. Keepalives are off, so a waiter that misses that completion never wakes.
func quietPair(t *testing.T, rail lab.Rail) (receiver *queuePair, send func() error) {
	cfg := conformance.Config()
	cfg.FailureTimeout, cfg.Timers.Keepalive = time.Hour, -1
	client, server := conformance.Pair(t, ownAddress(t, rail), cfg)
	require.NoError(t, server.PostRecv([]verbs.RecvWR{{ID: 7}}))
	time.Sleep(2 * maxSendHold)
	return server.(*queuePair), func() error { return client.PostSend([]verbs.SendWR{{Op: verbs.OpSend}}) }
}

func startWait(q *queuePair) <-chan verbs.Completion {
	done := make(chan verbs.Completion, 1)
	go func() {
		cs := make([]verbs.Completion, 1)
		_, _ = q.Wait(cs) // a failure leaves cs empty
		done <- cs[0]
	}()
	return done
}

func requireReceive(t *testing.T, done <-chan verbs.Completion) {
	select {
	case got := <-done:
		require.Equal(t, verbs.Completion{ID: 7, Op: verbs.OpRecv}, got)
	case <-time.After(lab.Patience / 4):
		t.Fatal("the waiter did not wake")
	}
}

// checkCompletionBeforeArming makes a completion arrive between the poll and the
// request for an event.
func checkCompletionBeforeArming(t *testing.T, rail lab.Rail) {
	q, send := quietPair(t, rail)
	var sent error
	q.cq.armCall.MayWait = true
	intercept(t, &q.cq.armCall.Func, func(_ [3]uintptr, arm func() uintptr) uintptr {
		sent = send()
		time.Sleep(100 * time.Millisecond)
		return arm()
	})
	requireReceive(t, startWait(q))
	require.NoError(t, sent)
}

// checkCompletionTaken makes another goroutine poll the completion that a parked
// waiter is waiting for.
func checkCompletionTaken(t *testing.T, rail lab.Rail) {
	q, send := quietPair(t, rail)
	done := startWait(q)
	require.Eventually(t, q.parked.Load, lab.Patience, time.Millisecond)
	time.Sleep(20 * time.Millisecond)
	q.pollMu.Lock()
	err := send()
	deadline := time.Now().Add(lab.Patience)
	for err == nil && !q.fillReadyLocked() && time.Now().Before(deadline) {
		time.Sleep(time.Millisecond)
	}
	q.pollMu.Unlock()
	require.NoError(t, err)
	requireReceive(t, done)
}

// checkSharedRoute checks the route cache. InfiniBand always uses it, and RoCE
// does for a path with a flow label.
func checkSharedRoute(t *testing.T, rail lab.Rail) {
	d, s := openDevice(t, rail), ownAddress(t, rail)
	var queries atomic.Int32
	intercept(t, ffi.Symbol("rdma_resolve_route"), func(_ [3]uintptr, call func() uintptr) uintptr {
		queries.Add(1)
		return call()
	})
	path, err := s.Client.Route(t.Context(), verbs.Query{Remote: netip.AddrPortFrom(s.ListenAddr, 1)})
	require.NoError(t, err)
	dial := func(label uint32) error {
		path, cfg := path, conformance.Config()
		path.FlowLabel, cfg.Class = label, qos.Bulk
		qp, err := s.Client.NewQP(t.Context(), path, cfg)
		if err != nil {
			return err
		}
		defer qp.Close()
		route := qp.(*queuePair).id.path()
		if route.FlowLabel != [4]byte{3: byte(label)} || route.TrafficClass != qos.Bulk.TrafficClass() {
			return fmt.Errorf("the route for label %d is %+v", label, *route)
		}
		return nil
	}
	var g errgroup.Group
	began := time.Now()
	for label := range uint32(20) {
		g.Go(func() error { return dial(1 + label) })
	}
	require.NoError(t, g.Wait())
	require.LessOrEqual(t, queries.Swap(0), 1+int32(time.Since(began)/routeMaxAge))
	d.dispatchAsyncEvent(ffi.AsyncLIDChange, nil)
	require.NoError(t, dial(1))
	require.EqualValues(t, 1, queries.Load())
}
