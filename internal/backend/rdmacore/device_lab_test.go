//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"net/netip"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// openDevice holds the device on a rail open until the test ends.
func openDevice(tb testing.TB, rail lab.Rail) *device {
	addr := lab.Guest(tb, 1).Addr(rail)
	port, _, err := New(rail.Network(), nil).binding(addr)
	require.NoError(tb, err)
	d, err := acquire(port, addr)
	require.NoError(tb, err)
	tb.Cleanup(d.release)
	return d
}

// intercept has calls of *f go through around, until the test ends.
func intercept[F function | uintptr](tb testing.TB, f *F, around func(args [3]uintptr, call func() uintptr) uintptr) {
	original := *f
	*f = F(purego.NewCallback(func(a, b, c uintptr) uintptr {
		return around([3]uintptr{a, b, c}, func() uintptr {
			r, _, _ := purego.SyscallN(uintptr(original), a, b, c)
			return r
		})
	}))
	tb.Cleanup(func() { *f = original })
}

// streamPair returns the ends of a stream through the device on a rail.
func streamPair(tb testing.TB, rail lab.Rail) (client, server *stream.Conn) {
	s := ownAddress(tb, rail)
	l, err := s.Server.Listen(netip.AddrPortFrom(s.ListenAddr, 0), verbs.ListenConfig{})
	require.NoError(tb, err)
	defer l.Close()
	path, err := s.Client.Route(tb.Context(), verbs.Query{Remote: l.Addr()})
	require.NoError(tb, err)
	g, ctx := errgroup.WithContext(tb.Context())
	g.Go(func() (err error) {
		client, err = stream.Dial(ctx, s.Client, path, stream.Config{})
		return err
	})
	g.Go(func() error {
		req, err := l.Next(ctx)
		if err != nil {
			return err
		}
		hello, err := stream.ParseHello(req.Params().PrivateData)
		if err == nil {
			server, err = stream.Accept(ctx, req, hello, stream.Config{})
		}
		return err
	})
	require.NoError(tb, g.Wait())
	tb.Cleanup(client.Abort)
	tb.Cleanup(server.Abort)
	return client, server
}

func TestLabDevice(t *testing.T) {
	eachDevice(t, func(t *testing.T, rail lab.Rail) {
		t.Run("Vendor", func(t *testing.T) {
			require.Equal(t, map[lab.Rail]uint32{lab.RXE1: vendorRXE, lab.SIW: vendorSIW}[rail], openDevice(t, rail).limits.vendor)
		})
		t.Run("Meagre", func(t *testing.T) { checkMeagreDevice(t, rail) })
		t.Run("CompletionBeforeArming", func(t *testing.T) { checkCompletionBeforeArming(t, rail) })
		t.Run("CompletionTakenByAnother", func(t *testing.T) { checkCompletionTaken(t, rail) })
		if rail != lab.SIW {
			t.Run("SharedRoute", func(t *testing.T) { checkSharedRoute(t, rail) })
		}
	})
}

// checkMeagreDevice has a device claim one segment and one Read, and refuse
// inline data.
func checkMeagreDevice(t *testing.T, rail lab.Rail) {
	d := openDevice(t, rail)
	limits := d.limits
	t.Cleanup(func() { d.limits = limits; d.inlineLimit.Store(maxInline) })
	d.limits.maxSGE, d.limits.maxReadSGE, d.limits.maxInitiator, d.limits.maxResponder = 1, 1, 1, 1
	intercept(t, &c.createQP, func(args [3]uintptr, call func() uintptr) uintptr {
		if at[ibvQPInitAttr](args[1]).inline == 0 {
			return call()
		}
		errno, _, _ := purego.SyscallN(uintptr(c.errnoLocation))
		*at[int32](errno) = int32(unix.EINVAL)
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
// it. No keepalive will rescue a waiter that sleeps through that.
func quietPair(t *testing.T, rail lab.Rail) (receiver *queuePair, send func() error) {
	cfg := conformance.Config()
	cfg.FailureTimeout, cfg.Timers.Keepalive = time.Hour, -1
	client, server := conformance.Pair(t, ownAddress(t, rail), cfg)
	require.NoError(t, server.PostRecv([]verbs.RecvWR{{ID: 7}}))
	time.Sleep(2 * holdSends)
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

func checkCompletionBeforeArming(t *testing.T, rail lab.Rail) {
	q, send := quietPair(t, rail)
	var sent error
	q.cq.armCall.callsGo = true
	intercept(t, &q.cq.armCall.f, func(_ [3]uintptr, arm func() uintptr) uintptr {
		sent = send()
		time.Sleep(100 * time.Millisecond)
		return arm()
	})
	requireReceive(t, startWait(q))
	require.NoError(t, sent)
}

func checkCompletionTaken(t *testing.T, rail lab.Rail) {
	q, send := quietPair(t, rail)
	done := startWait(q)
	require.Eventually(t, q.parked.Load, lab.Patience, time.Millisecond)
	time.Sleep(20 * time.Millisecond)
	q.pollMu.Lock()
	err := send()
	for deadline := time.Now().Add(lab.Patience); err == nil && !q.fetch() && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	q.pollMu.Unlock()
	require.NoError(t, err)
	requireReceive(t, done)
}

// checkSharedRoute takes InfiniBand's way through resolution, which on RoCE is
// that of a path with a flow label.
func checkSharedRoute(t *testing.T, rail lab.Rail) {
	d, s := openDevice(t, rail), ownAddress(t, rail)
	var queries atomic.Int32
	intercept(t, &c.resolveRoute, func(_ [3]uintptr, call func() uintptr) uintptr {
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
		if route := qp.(*queuePair).id.path(); route.flowLabel != [4]byte{3: byte(label)} || route.trafficClass != qos.Bulk.TrafficClass() {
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
	d.asyncEvent(asyncLIDChange, nil)
	require.NoError(t, dial(1))
	require.EqualValues(t, 1, queries.Load())
}

// TestLabWhatIsMissing takes each prerequisite away in turn, in a mount namespace.
func TestLabWhatIsMissing(t *testing.T) {
	guest := lab.Guest(t, 1)
	if !guest.Enter(t) {
		return
	}
	if lab.Role() == "deprived" {
		_, err := New(RoCE, nil).Listen(netip.AddrPortFrom(guest.Addr(lab.RXE1), 0), verbs.ListenConfig{})
		require.ErrorIs(t, err, verbs.ErrNoDevice)
		fmt.Println(err)
		return
	}
	const libraries = "/usr/lib/x86_64-linux-gnu/"
	for hide, want := range map[string]string{
		"mount --bind /dev/null " + libraries + cmLibrary:    "cannot load librdmacm.so.1 .* install librdmacm1",
		"mount --bind /dev/null " + libraries + verbsLibrary: "cannot load libibverbs.so.1 .* install libibverbs1",
		"mount -t tmpfs none /etc/libibverbs.d":              "no driver for rxe1; install ibverbs-providers",
		"mount -t tmpfs none /dev/infiniband":                "/dev/infiniband/rdma_cm is missing",
		"mount -t tmpfs none /sys/class/infiniband":          "this host has none",
	} {
		line := fmt.Sprintf("%s && LAB_DIR=%s LAB_ROLE=deprived %s -test.run '^%s$'", hide, os.Getenv("LAB_DIR"), os.Args[0], t.Name())
		require.Regexp(t, want, guest.Run(t, "unshare --mount bash -c %s", lab.Quote(line)))
	}
	_, err := New(InfiniBand, nil).Devices()
	require.ErrorContains(t, err, "this host has no InfiniBand port, only rxe1 (RoCE), rxe2 (RoCE), siw3 (iWARP)")
}
