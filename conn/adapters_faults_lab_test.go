//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package conn_test

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/test/adapters"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// checkAdapterFaults does each thing that the profile's driver is known to get wrong or
// to refuse, as a program would.
func checkAdapterFaults(t *testing.T, p adapters.Profile, setup func(*testing.T) conntest.Setup) {
	type under = []adapters.Profile
	for _, check := range []struct {
		name     string
		run      func(endpointTest)
		profiles under
	}{
		{"ShortMessage", checkShortMessage, under{adapters.HFI1, adapters.MANA, adapters.BnxtRE}},
		{"ShortMessageInPieces", checkShortMessageInPieces, under{adapters.IRDMA, adapters.IRDMAIWARP, adapters.BnxtRE}},
		{"RegisteredPieces", checkRegisteredPieces, under{adapters.MANA}},
		{"ShortWriteBeforeShortSend", checkShortWriteBeforeShortSend, under{adapters.CXGB4}},
		{"EmptyWorkAfterData", checkEmptyWorkAfterData, under{adapters.IRDMA, adapters.IRDMAIWARP, adapters.BnxtRE, adapters.MANA}},
		{"EmptyReceiveAfterAnother", checkEmptyReceiveAfterAnother, under{adapters.IRDMA, adapters.IRDMAIWARP, adapters.MANA}},
		{"CreditsAfterData", checkCreditsAfterData, under{adapters.BnxtRE}},
		{"ReadIntoRegion", checkReadIntoRegion, under{adapters.IRDMAIWARP, adapters.CXGB4}},
		{"ManyReads", checkManyReads, under{adapters.MANA}},
		{"OddReadDepth", checkOddReadDepth, under{adapters.MLX5, adapters.MLX5VF}},
		{"RevokedKeyComesBack", checkRevokedKeyComesBack, under{adapters.MLX5}},
		{"FailedPoll", checkFailedPoll, under{adapters.MLX5}},
		{"FirmwareOutOfResources", checkFirmwareOutOfResources, under{adapters.MLX5}},
		{"NoDatagrams", checkNoDatagrams, under{adapters.MANA}},
	} {
		if slices.Contains(check.profiles, p) {
			t.Run(check.name, func(t *testing.T) { check.run(newEndpointTest(t, setup(t))) })
		}
	}
}

func (t endpointTest) postAll(ep *conn.Endpoint, works ...conn.Work) {
	t.Helper()
	require.NoError(t, ep.Post(works...))
	for _, c := range t.collect(ep, len(works)) {
		require.NoError(t, c.Err)
	}
}

// hfi1 and mana have no inline data, and bnxt_re may corrupt it.
func checkShortMessage(t endpointTest) {
	client, server := t.pair()
	t.sendAndReceive(client, server)
}

// irdma sends only the first piece of inline data, and bnxt_re scrambles the pieces.
func checkShortMessageInPieces(t endpointTest) {
	client, server := t.pair()
	want := conntest.Bytes(1, 40)
	require.NoError(t, client.Send(t.ctx, want[:5], want[5:]))
	t.requireReceives(server, want)
}

// mana repeats the first segment of a request.
func checkRegisteredPieces(t endpointTest) {
	client, server := t.pair()
	b := t.alloc(client, 3000)
	copy(b, conntest.Bytes(1, len(b)))
	require.NoError(t, client.Send(t.ctx, b[2000:], b[:1000]))
	t.requireReceives(server, slices.Concat(b[2000:], b[:1000]))
}

// cxgb4 joins these two, and then needs a key for the Write's inline data.
func checkShortWriteBeforeShortSend(t endpointTest) {
	client, server := t.pair()
	theirs, written, sent := make([]byte, 8), conntest.Bytes(1, 8), conntest.Bytes(2, 16)
	remote := t.expose(server, theirs, conn.RemoteWrite).Remote()
	t.postAll(client, conn.Work{Op: conn.OpWrite, Buf: written, Remote: remote}, conn.Work{Op: conn.OpSend, Buf: sent})
	t.requireReceives(server, sent)
	t.requireSame(written, theirs)
}

// bnxt_re gives an empty request the length of the one before, and irdma gives it
// whatever segment it points to.
func checkEmptyWorkAfterData(t endpointTest) {
	client, server := t.pair()
	ours := t.alloc(client, 1000)
	remote := t.expose(server, make([]byte, len(ours)), conn.RemoteRead|conn.RemoteWrite).Remote()
	write := conn.Work{Op: conn.OpWrite, Buf: ours, Remote: remote}
	for _, op := range []conn.Op{conn.OpWrite, conn.OpRead, conn.OpFlush, conn.OpSend} {
		t.postAll(client, write, conn.Work{Op: op, Remote: remote}, write)
	}
	t.requireReceives(server, nil)
}

// irdma gives an empty receive another receive's buffer, and mana cannot post one.
func checkEmptyReceiveAfterAnother(t endpointTest) {
	var memory []byte
	client, server := t.pairWith(conn.EndpointConfig{DirectReceives: true, Prepare: func(ep *conn.Endpoint) ([]byte, error) {
		r, err := ep.Alloc(100)
		if err != nil {
			return nil, err
		}
		memory = r.Bytes()
		return nil, ep.Post(conn.Work{Op: conn.OpReceive, Buf: memory}, conn.Work{Op: conn.OpReceive})
	}}, conn.EndpointConfig{})
	first := conntest.Bytes(1, 100)
	require.NoError(t, server.Send(t.ctx, first))
	require.NoError(t, t.collect(client, 1)[0].Err)

	_ = server.Send(t.ctx, conntest.Bytes(2, 100)) // on iWARP it may complete before it is refused
	require.Error(t, t.collect(client, 1)[0].Err, "a message that is too long for its receive")
	t.requireSame(first, memory)
}

// A stream's credits are an empty request that follows a Write, which bnxt_re gets wrong.
func checkCreditsAfterData(t endpointTest) {
	client, server := t.Pair(t)
	go io.Copy(server, server) //nolint:errcheck // the client would notice
	for i := range 60 {
		require.NoError(t, conntest.Echo(client, conntest.Bytes(byte(i), 100)))
	}
}

// An iWARP adapter places a Read's answer only where the peer may write.
func checkReadIntoRegion(t endpointTest) {
	client, server := t.pair()
	theirs, ours := conntest.Bytes(1, 100), t.alloc(client, 100)
	require.NoError(t, client.Read(t.ctx, t.expose(server, theirs, conn.RemoteRead).Remote(), ours))
	t.requireSame(theirs, ours)
}

// mana has room for 128 Reads, whatever the depth of its send queue. An endpoint posts
// no more than its read depth, so this goes straight to the back end.
func checkManyReads(t endpointTest) {
	device := rdmacore.New(t.Network, nil)
	s := conformance.Setup{Client: device, Server: device, ListenAddr: netip.MustParseAddrPort(t.Address).Addr()}
	cfg := conformance.Config()
	cfg.SendDepth = 140
	clientQP, serverQP := conformance.Pair(t, s, cfg)
	client, server := conformance.Drive(t, clientQP), conformance.Drive(t, serverQP)
	source, sink := server.Register([]byte{1}, verbs.RemoteRead), client.Register([]byte{0}, verbs.LocalWrite)
	read := verbs.SendWR{
		Op: verbs.OpRead, Flags: verbs.Signaled, Segments: []verbs.Segment{sink.Segment(0, 1)},
		RemoteAddr: source.Addr, RemoteKey: source.RemoteKey,
	}
	depth := clientQP.Caps().SendDepth
	client.Post(slices.Repeat([]verbs.SendWR{read}, depth)...)
	for range depth {
		client.Sent()
	}
	t.requireSame(source.Buf, sink.Buf)
}

// mlx5 rounds a depth of 3 up to 4, which is more than the peer serves. The profile's
// rule notices that.
func checkOddReadDepth(t endpointTest) {
	cfg := conn.EndpointConfig{InitiatorDepth: 3, ResponderDepth: 3}
	client, server := t.pairWith(cfg, cfg)
	for _, ep := range []*conn.Endpoint{client, server} {
		require.Contains(t, []int{2, 3}, ep.Limits().InitiatorDepth)
	}
}

// mlx5 gives a new region the key of the last one that was freed.
func checkRevokedKeyComesBack(t endpointTest) {
	adapters.Enable(t, "freed_key_comes_back")
	client, server := t.pair()
	theirs := make([]byte, 100)
	first := t.expose(server, theirs, conn.RemoteWrite)
	revoked := first.Remote()
	require.NoError(t, first.Revoke())
	require.Equal(t, revoked.Key, t.expose(server, theirs, conn.RemoteWrite).Remote().Key)

	require.ErrorIs(t, client.Write(t.ctx, revoked, []byte("late")), conn.ErrAccess)
	t.requireSame(make([]byte, 100), theirs)
}

func checkFailedPoll(t endpointTest) {
	client, _ := t.pair()
	adapters.CallOf(t, "ibv_poll_cq").Fail(syscall.EINVAL, 1<<30)
	ctx, cancel := context.WithTimeout(t.ctx, 10*time.Second)
	defer cancel()
	require.ErrorContains(t, client.Send(ctx, []byte("ping")), "poll")
}

// mlx5 gives EAGAIN when its firmware is out of resources, as the rdma cgroup does.
func checkFirmwareOutOfResources(t endpointTest) {
	l := t.listen()
	adapters.CallOf(t, "ibv_create_qp").Fail(syscall.EAGAIN, 1<<30)
	_, err := t.Dialer.DialEndpoint(t.ctx, t.Network, l.Addr().String(), conn.EndpointConfig{})
	require.ErrorIs(t, err, conn.ErrNoQueuePairs)
	require.ErrorContains(t, err, "firmware")
}

func checkNoDatagrams(t endpointTest) {
	_, err := t.Listen.ListenPacket(t.ctx, t.Network, t.Address)
	require.ErrorIs(t, err, errors.ErrUnsupported)
}
