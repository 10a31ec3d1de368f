//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/test/adapters"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestLabQueuesOnMLX5(t *testing.T) {
	if !lab.InGuest(t, 1, adapters.Layer(t), lab.Unprivileged(8<<20)) {
		return
	}
	adapters.Use(t, adapters.MLX5)
	t.Run("DeepQueue", checkDeepQueue)
	t.Run("MemoryLimit", checkQueuesAtMemoryLimit)
	t.Run("DeadPeer", checkDeadPeerUnderTimerFloor)
	t.Run("SlowQuery", checkCloseDuringSlowQuery)
}

func checkDeepQueue(t *testing.T) {
	d, cfg := openDevice(t, adapters.MLX5.Rail), conformance.Config()
	cfg.SendDepth, cfg.MaxSegments = 10000, 1
	client, _ := conformance.Pair(t, ownAddress(t, adapters.MLX5.Rail), cfg)
	require.Equal(t, 4096-reservedSends, client.Caps().SendDepth, "2^15 blocks hold 6,553 requests")
	require.Equal(t, cfg.MaxInline, client.Caps().MaxInline)
	require.EqualValues(t, maxInline, d.inlineLimit.Load())
}

// Each send queue takes just over 1 MiB, which mlx5 rounds up to 2. The fourth does not fit.
func checkQueuesAtMemoryLimit(t *testing.T) {
	s, cfg := ownAddress(t, adapters.MLX5.Rail), conformance.Config()
	cfg.SendDepth, cfg.MaxSegments = 3400, 1
	path, err := s.Client.Route(t.Context(), verbs.Query{Remote: netip.AddrPortFrom(s.ListenAddr, 1)})
	require.NoError(t, err)
	measured, err := QueueMemory(adapters.MLX5.Rail.Device(), cfg)
	require.NoError(t, err)
	require.EqualValues(t, (2048+4+256)<<10, measured)
	for range 3 {
		qp, err := s.Client.NewQP(t.Context(), path, cfg)
		require.NoError(t, err)
		defer qp.Close()
	}
	_, err = s.Client.NewQP(t.Context(), path, cfg)
	var short *verbs.MemoryLimitError
	require.ErrorAs(t, err, &short)
	require.InDelta(t, 2<<20, short.Need, 8<<10)
}

// pairWithDeadPeer returns a queue pair with credits, whose peer has stopped without a word.
func pairWithDeadPeer(t *testing.T) verbs.QP {
	cfg := conformance.Config()
	cfg.FailureTimeout, cfg.Credited = lab.GuestTimeout, true
	client, server := conformance.Pair(t, ownAddress(t, adapters.MLX5.Rail), cfg)
	peer := server.(*queuePair)
	peer.mu.Lock()
	defer peer.mu.Unlock()
	peer.watchdogTimer.Stop()
	peer.id.notifyOnEnd(nil) // or a disconnection would make it destroy its own queue pair
	const stateReset = 0
	require.Zero(t, ffi.ModifyQP(peer.qp, &ffi.QPAttr{State: stateReset}, ffi.MaskState))
	return client
}

// The device's own retries would end the connection later, and with another message.
func checkDeadPeerUnderTimerFloor(t *testing.T) {
	q := pairWithDeadPeer(t)
	require.Equal(t, lab.GuestTimeout, q.Info().DetectionTime)
	wr := verbs.SendWR{Op: verbs.OpSend, Flags: verbs.Inline, Segments: segmentsOf("data")}
	began := time.Now()
	for q.PostSend([]verbs.SendWR{wr}) == nil {
		time.Sleep(lab.GuestTimeout / 20)
	}
	t.Log("noticed after", time.Since(began))
	_, err := q.Wait(make([]verbs.Completion, 1))
	require.ErrorIs(t, err, verbs.ErrPeerLost)
	require.ErrorContains(t, err, "no answer for")
}

func checkCloseDuringSlowQuery(t *testing.T) {
	query, destroy := adapters.CallOf(t, "ibv_query_qp"), adapters.CallOf(t, "ibv_destroy_qp")
	release := query.Block()
	q := pairWithDeadPeer(t)
	require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpFlush, Flags: verbs.Signaled}}))
	query.AwaitWaiting(1)
	destroyed := destroy.Count()
	require.NoError(t, q.Close())
	require.Equal(t, destroyed, destroy.Count(), "Close waited for the query, or destroyed its queue pair")
	release()
	require.Eventually(t, func() bool { return destroy.Count() > destroyed }, lab.Patience, time.Millisecond)
}
