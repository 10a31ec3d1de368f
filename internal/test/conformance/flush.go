package conformance

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Endpoints use OpFlush as it comes, and streams call ProveWith first. With siw
// the two promise different things, so each has its own checks.
var flushChecks = []check{
	{"FlushThenClose", testFlushThenClose},
	{"Flush", func(t *testing.T, s Setup) { testFlush(t, s, false) }},
	{"FlushAfterProveWith", func(t *testing.T, s Setup) { testFlush(t, s, true) }},
	{"FlushAfterProveWithFailsForRefusedWork", testFlushAfterProveWithFails},
}

// flushProvesPlacement reports whether a plain flush by e shows what the peer has
// done with the earlier work. With siw at either end it waits only for TCP, which
// acknowledges bytes that the peer has yet to store or to refuse.
func (s Setup) flushProvesPlacement(e *End) bool {
	return e.QP.Info().DetectionTime != 0 && requesterGetsCause(s.Client) && requesterGetsCause(s.Server)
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
			provesPlacement = from.QP.Info().DetectionTime != 0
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
	if client.QP.Info().DetectionTime != 0 {
		wrs = append(wrs, verbs.SendWR{Op: verbs.OpFlush, Flags: verbs.Signaled})
	}
	_ = client.QP.PostSend(wrs) // it may have failed already
	require.Error(t, client.Failure())
}
