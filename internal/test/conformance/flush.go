package conformance

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Endpoints use OpFlush as it comes, and streams call ProveWith first. With siw
// the two promise different things, so each has its own checks.
var flushChecks = []check{
	{"Delivery", testDelivery},
	{"FlushThenClose", testFlushThenClose},
	{"Flush", func(t *testing.T, s Setup) { testFlush(t, s, false) }},
	{"FlushAfterProveWith", func(t *testing.T, s Setup) { testFlush(t, s, true) }},
	{"FlushAfterProveWithFailsForRefusedWork", testFlushAfterProveWithFails},
}

// waitsForPeer reports whether e's flushes and keepalives need an answer. If that is
// only TCP's ack, which a proxy could give, DetectionTime is zero all the same.
func (e *End) waitsForPeer() bool {
	prover, ok := e.QP.(verbs.Prover)
	return e.QP.Info().DetectionTime != 0 || (ok && prover.Proves())
}

// flushProvesPlacement reports whether a plain flush by e shows what the peer has
// done with the earlier work. With siw at either end it waits only for TCP, which
// acknowledges bytes that the peer has yet to store or to refuse.
func (s Setup) flushProvesPlacement(e *End) bool {
	return e.waitsForPeer() && requesterGetsCause(s.Client) && requesterGetsCause(s.Server)
}

// proveWithRead makes from's flushes read a byte of to's memory, as a stream does.
func proveWithRead(from, to *End) {
	prover, ok := from.QP.(verbs.Prover)
	if !ok || !from.QP.Caps().Quirks.EarlyCompletion {
		return
	}
	source := to.Register(make([]byte, 1), verbs.RemoteRead)
	sink := from.Register(make([]byte, 1), verbs.RemoteWrite)
	prover.ProveWith(sink.Segment(0, 1), source.Addr, source.RemoteKey)
}

// writeAndFlush has from write a pattern to a new region of to's, and returns once
// a flush has completed.
func writeAndFlush(from, to *End, seed int) (want, got []byte, target *verbs.Region) {
	source := from.Register(Pattern(seed, 1<<20), 0)
	got = make([]byte, len(source.Buf))
	target = to.Register(got, verbs.RemoteWrite)
	from.Post(rdma(verbs.OpWrite, whole(source), target, 0), verbs.SendWR{Op: verbs.OpFlush})
	from.Do(verbs.SendWR{ID: 1, Op: verbs.OpFlush})
	return source.Buf, got, target
}

// testFlushThenClose checks what every flush promises, and what an endpoint's
// Close relies on: closing right after it loses nothing.
func testFlushThenClose(t *testing.T, s Setup) {
	for seed, clientWrites := range []bool{true, false} {
		from, to := Connect(t, s)
		exchange(from, to)
		if !clientWrites {
			from, to = to, from
		}
		want, got, _ := writeAndFlush(from, to, seed)
		require.NoError(t, from.QP.Close())
		require.ErrorIs(t, to.Failure(), verbs.ErrDisconnected)
		requireBytes(t, want, got, "a Write before a flush and Close")
	}
}

// testFlush checks that the data is in the peer's memory when a flush that proves
// placement completes.
func testFlush(t *testing.T, s Setup, proveWith bool) {
	client, server := Connect(t, s)
	for seed, pair := range [][2]*End{{client, server}, {server, client}} {
		from, to := pair[0], pair[1]
		provesPlacement := s.flushProvesPlacement(from)
		if proveWith {
			proveWithRead(from, to)
			provesPlacement = from.waitsForPeer()
		}
		from.Do(verbs.SendWR{ID: maxID, Op: verbs.OpFlush})

		want, got, target := writeAndFlush(from, to, seed)
		if !provesPlacement {
			from.sendAndReceive(to)
		}
		require.NoError(t, target.Close()) // what has not arrived by now never will
		requireBytes(t, want, got, "a Write before a flush")
	}
}

func testFlushAfterProveWithFails(t *testing.T, s Setup) {
	client, server := Connect(t, s)
	exchange(client, server)
	proveWithRead(client, server)
	readOnly := server.Register(make([]byte, 64), verbs.RemoteRead)
	wrs := []verbs.SendWR{rdma(verbs.OpWrite, whole(client.Register(Pattern(1, 64), 0)), readOnly, 0)}
	if client.waitsForPeer() {
		wrs = append(wrs, verbs.SendWR{Op: verbs.OpFlush, Flags: verbs.Signaled})
	}
	_ = client.QP.PostSend(wrs) // it may have failed already
	require.Error(t, client.Failure())
}

// testDelivery checks that Delivery follows what is posted, and nothing else.
func testDelivery(t *testing.T, s Setup) {
	client, server := Connect(t, s)
	exchange(client, server)
	for seed, pair := range [][2]*End{{client, server}, {server, client}} {
		from, to := pair[0], pair[1]
		before, start := from.QP.Delivery(), time.Now()
		writeAndFlush(from, to, seed)
		after := from.QP.Delivery()
		require.Greater(t, after.Acked, before.Acked)
		// TCP's times are rounded to the kernel's tick.
		require.LessOrEqual(t, after.SinceAck, time.Since(start)+10*time.Millisecond)
		require.LessOrEqual(t, after.MinRoundTrip, after.RoundTrip)
		require.False(t, after.Starved)
		require.Eventually(t, func() bool { return !from.QP.Delivery().Pending }, slack, time.Millisecond)

		const pause = 20 * time.Millisecond
		settled := from.QP.Delivery()
		time.Sleep(pause)
		idle := from.QP.Delivery()
		require.Equal(t, settled.Acked, idle.Acked)
		require.GreaterOrEqual(t, idle.SinceAck, settled.SinceAck+pause)
	}
	acked := client.QP.Delivery().Acked
	require.NoError(t, client.QP.Close())
	require.GreaterOrEqual(t, client.QP.Delivery().Acked, acked)
}
