package conformance

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var memoryChecks = []check{
	{"Regions", testRegions},
	{"Access", testAccess},
	{"RevokeUnderWrites", testRevokeUnderWrites},
	{"SharedDomain", testSharedDomain},
	{"ForeignDomain", testForeignDomain},
}

func testRegions(t *testing.T, s Setup) {
	const n = 10_001
	client, server := Connect(t, s)
	_, err := server.QP.Domain().Register(nil, verbs.RemoteRead)
	require.Error(t, err, "an empty region")

	src := client.Register(Pattern(1, n), 0)
	for range 2 { // the second may reuse the memory of the first
		r, err := server.QP.Domain().Alloc(n, verbs.RemoteWrite)
		require.NoError(t, err)
		requireBytes(t, make([]byte, n), r.Buf, "new memory")
		client.Do(rdma(verbs.OpWrite, whole(src), r, 0))
		client.sendAndReceive(server)
		requireBytes(t, src.Buf, r.Buf, "allocated memory")
		require.NoError(t, r.Close())
		require.NoError(t, r.Close(), "a second Close")
	}

	// Regions may overlap, and each stands alone.
	buf := Pattern(2, n)
	outer, inner := server.Register(buf, verbs.RemoteRead), server.Register(buf[1:n-1], verbs.RemoteRead)
	require.NotEqual(t, outer.RemoteKey, inner.RemoteKey)
	require.NoError(t, outer.Close())
	dst := client.registerSink(make([]byte, n-2))
	client.Do(rdma(verbs.OpRead, whole(dst), inner, 0))
	requireBytes(t, buf[1:n-1], dst.Buf, "a region inside a revoked one")
}

func testAccess(t *testing.T, s Setup) {
	const size, n = 4096, 64
	type attempt struct {
		*testing.T
		wr     *verbs.SendWR
		region *verbs.Region
		need   verbs.Access
		server *End
	}
	use := func(a attempt, r *verbs.Region) { a.wr.RemoteAddr, a.wr.RemoteKey = r.Addr, r.RemoteKey }
	const both = verbs.RemoteRead | verbs.RemoteWrite
	faults := []struct {
		name  string
		spoil func(attempt)
	}{
		{"WrongKey", func(a attempt) { a.wr.RemoteKey ^= 0x00555500 }},
		{"WrongKeyLowByte", func(a attempt) { a.wr.RemoteKey ^= 1 }},
		{"BelowStart", func(a attempt) { a.wr.RemoteAddr-- }},
		{"PastEnd", func(a attempt) { a.wr.RemoteAddr += size - n + 1 }},
		{"Wrapping", func(a attempt) { a.wr.RemoteAddr = 1<<64 - n/2 }},
		{"MissingRight", func(a attempt) { use(a, a.server.Register(a.region.Buf, verbs.LocalWrite|both&^a.need)) }},
		{"Revoked", func(a attempt) { require.NoError(a, a.region.Close()) }},
		{"OtherDomain", func(a attempt) {
			_, other := Connect(a.T, s)
			use(a, other.Register(a.region.Buf, both))
		}},
	}
	for _, fault := range faults {
		for _, op := range []struct {
			name string
			op   verbs.Op
			need verbs.Access
		}{{"Write", verbs.OpWrite, verbs.RemoteWrite}, {"Read", verbs.OpRead, verbs.RemoteRead}} {
			s.subtest(t, fault.name+op.name, func(t *testing.T) {
				client, server := Connect(t, s)
				memory := Pattern(1, 3*size)
				region := server.Register(memory[size:2*size], both)
				local := client.registerSink(Pattern(2, n))
				exchange(client, server)

				wr := rdma(op.op, whole(local), region, 0)
				fault.spoil(attempt{t, &wr, region, op.need, server})
				s.requireRefused(t, client, server, wr, verbs.ErrAccess)
				requireBytes(t, Pattern(1, 3*size), memory, "the responder's memory")
				requireBytes(t, Pattern(2, n), local.Buf, "the requester's memory")
			})
		}
	}
}

func testRevokeUnderWrites(t *testing.T, s Setup) {
	const n = 1 << 18
	client, server := Connect(t, s)
	buf := make([]byte, n)
	region := server.Register(buf, verbs.RemoteWrite)
	write := rdma(verbs.OpWrite, whole(client.Register(bytes.Repeat([]byte{0xff}, n), 0)), region, 0)
	server.PostRecv(1)
	client.Post(append([]verbs.SendWR{write, {Op: verbs.OpSend}}, slices.Repeat([]verbs.SendWR{write}, 16)...)...)
	server.requireReceived(1, 0)

	require.NoError(t, region.Close())
	clear(buf)
	s.requireRefused(t, client, server, write, verbs.ErrAccess)
	requireBytes(t, make([]byte, n), buf, "revoked memory")
}

func testSharedDomain(t *testing.T, s Setup) {
	const n = 1000
	firstClient, firstServer := Connect(t, s)
	// These regions outlive the queue pairs that they were made through.
	share := func(e *End, buf []byte) (*verbs.Region, verbs.QPConfig) {
		cfg := Config()
		cfg.Domain = e.QP.Domain()
		r, err := cfg.Domain.Register(buf, verbs.RemoteRead|verbs.RemoteWrite)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, r.Close()) })
		return r, cfg
	}
	local, clientCfg := share(firstClient, Pattern(1, 2*n))
	remote, serverCfg := share(firstServer, make([]byte, n))
	connect := func() *End {
		h := s.begin(t, s.listen(t), clientCfg, params(nil))
		h.accept(t, serverCfg, params(nil))
		client, _ := h.drive(t)
		return client
	}

	second := connect()
	second.Do(rdma(verbs.OpWrite, part(local, 0, n/2), remote, 0))
	firstClient.Do(rdma(verbs.OpWrite, part(local, n/2, n/2), remote, n/2))
	firstClient.sendAndReceive(firstServer)
	require.NoError(t, firstClient.QP.Close())
	require.NoError(t, firstServer.QP.Close())
	for _, client := range []*End{second, connect()} {
		clear(local.Buf[n:])
		client.Do(rdma(verbs.OpRead, part(local, n, n), remote, 0))
		requireBytes(t, local.Buf[:n], local.Buf[n:], "a shared region")
	}
}

type foreignDomain struct{ verbs.Domain }

func testForeignDomain(t *testing.T, s Setup) {
	l := s.listen(t)
	cfg := Config()
	cfg.Domain = foreignDomain{}
	path, err := s.Client.Route(bounded(t), s.query(l.Addr()))
	require.NoError(t, err)
	_, err = s.Client.NewQP(bounded(t), path, cfg)
	require.ErrorIs(t, err, verbs.ErrForeignDomain)

	h := s.begin(t, l, Config(), params(nil))
	_, err = h.request.NewQP(cfg)
	require.ErrorIs(t, err, verbs.ErrForeignDomain)
	require.NoError(t, h.request.Reject(nil))
	require.ErrorIs(t, h.outcome(t), verbs.ErrRejected)
}
