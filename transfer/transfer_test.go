package transfer_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"net/netip"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/qos"
	"github.com/rdmaconn/rdmaconn/transfer"
)

func newNode(t *testing.T, network string, cfg transfer.Config) *transfer.Node {
	node, err := transfer.Listen(t.Context(), network, "127.0.0.1:0", cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, node.Close()) })
	return node
}

func newPool(t *testing.T, node *transfer.Node, size int) *transfer.Pool {
	pool, err := node.Register(make([]byte, size))
	require.NoError(t, err)
	return pool
}

// onEachBackEnd runs test with two nodes, and checks that their rail was on the expected network.
func onEachBackEnd(t *testing.T, test func(t *testing.T, owner, initiator *transfer.Node)) {
	networks := map[string]string{"iwarp": "iwarp"}
	if runtime.GOOS == "linux" {
		networks["rdma"], networks["shm"], networks["roce"] = "shm", "shm", "roce"
	}
	for network, want := range networks {
		t.Run(network, func(t *testing.T) {
			// Software RoCE holds a whole address, so each node has one that no other test has.
			listen := func() *transfer.Node {
				addr := netip.AddrFrom4([4]byte{127, 0, 0, 1})
				if network == "roce" {
					addr = netip.AddrFrom4([4]byte{127, byte(1 + rand.N(200)), byte(rand.N(256)), byte(1 + rand.N(200))})
				}
				node, err := transfer.Listen(t.Context(), network, netip.AddrPortFrom(addr, 0).String(), transfer.Config{})
				require.NoError(t, err)
				t.Cleanup(func() { require.NoError(t, node.Close()) })
				return node
			}
			owner, initiator := listen(), listen()
			test(t, owner, initiator)
			rails := initiator.Stats().Rails
			require.Len(t, rails, 1)
			require.Equal(t, want, rails[0].Path.Provider.Network())
		})
	}
}

// scatter lends every other page of pool in a random order, and returns a block for each.
func scatter(t *testing.T, pool *transfer.Pool, page int) (*transfer.Lease, []transfer.Range, []transfer.Block) {
	var ranges []transfer.Range
	var blocks []transfer.Block
	count := pool.Len() / page / 2
	for i, n := range rand.Perm(count) {
		ranges = append(ranges, transfer.Range{Offset: 2 * n * page, Len: page})
		blocks = append(blocks, transfer.Block{Local: (count - 1 - i) * page, Remote: i * page, Len: page})
	}
	lease, err := pool.Lease(conn.RemoteRead|conn.RemoteWrite, ranges...)
	require.NoError(t, err)
	return lease, ranges, blocks
}

func TestScatteredPagesGoBothWays(t *testing.T) {
	onEachBackEnd(t, func(t *testing.T, owner, initiator *transfer.Node) {
		const page = 4099
		size := testsize.Count(3000) * page
		there, here := newPool(t, owner, 2*size), newPool(t, initiator, size)
		registered := verbs.RegisteredBytes.Load()
		lease, ranges, blocks := scatter(t, there, page)
		require.Equal(t, registered, verbs.RegisteredBytes.Load())
		_, _ = rand.NewChaCha8([32]byte{}).Read(here.Bytes())
		sent := bytes.Clone(here.Bytes())

		ticket, err := transfer.ParseTicket(lease.Ticket().String())
		require.NoError(t, err)
		require.NoError(t, here.Write(t.Context(), ticket, blocks...))
		notice, err := lease.Wait(t.Context())
		require.NoError(t, err)
		require.Equal(t, transfer.Notice{Op: conn.OpWrite, Len: size}, notice)
		want := make([]byte, 2*size)
		for i, r := range ranges {
			copy(want[r.Offset:][:page], sent[blocks[i].Local:])
		}
		require.True(t, bytes.Equal(want, there.Bytes()))

		clear(here.Bytes())
		require.NoError(t, here.Read(t.Context(), ticket, blocks...))
		require.True(t, bytes.Equal(sent, here.Bytes()))
		require.NoError(t, lease.Revoke())
		require.ErrorIs(t, here.Read(t.Context(), ticket, blocks...), transfer.ErrRevoked)
	})
}

func TestAPreparedBatchAllocatesNothing(t *testing.T) {
	if testsize.Race() {
		t.Skip("the race detector makes sync.Pool drop what it holds")
	}
	onEachBackEnd(t, func(t *testing.T, owner, initiator *transfer.Node) {
		lease, _, blocks := scatter(t, newPool(t, owner, 2000*64), 64)
		pool, ticket, ctx := newPool(t, initiator, 1000*64), lease.Ticket(), t.Context()
		var err error
		move := func() {
			err = errors.Join(err, pool.Write(ctx, ticket, blocks...), pool.Read(ctx, ticket, blocks...))
			for range 2 {
				_, _ = lease.Wait(ctx)
			}
		}
		for range 20 {
			move()
		}
		require.Zero(t, testing.AllocsPerRun(100, move))
		require.NoError(t, err)
	})
}

func TestANodeCanUseItsOwnTicket(t *testing.T) {
	pool := newPool(t, newNode(t, "rdma", transfer.Config{}), 2)
	pool.Bytes()[0] = 7
	lease, err := pool.Lease(conn.RemoteWrite, transfer.Range{Offset: 1, Len: 1})
	require.NoError(t, err)
	require.NoError(t, pool.Write(t.Context(), lease.Ticket(), transfer.Block{Len: 1}))
	_, err = lease.Wait(t.Context())
	require.NoError(t, err)
	require.Equal(t, []byte{7, 7}, pool.Bytes())
}

func TestBadLeasesAreRefused(t *testing.T) {
	pool := newPool(t, newNode(t, "iwarp", transfer.Config{}), 10)
	for _, ranges := range [][]transfer.Range{nil, {{}}, {{Offset: 5, Len: 6}}, {{Offset: -1, Len: 1}}, {{Len: 1}, {Len: -1}}} {
		_, err := pool.Lease(conn.RemoteRead, ranges...)
		require.ErrorIs(t, err, os.ErrInvalid, ranges)
	}
	for _, rights := range []conn.Rights{0, 4, 255} {
		_, err := pool.Lease(rights, transfer.Range{Len: 1})
		require.ErrorIs(t, err, os.ErrInvalid)
	}
}

func TestBadSettingsAreRefused(t *testing.T) {
	for text, cfg := range map[string]transfer.Config{
		"FailureTimeout": {FailureTimeout: time.Millisecond},
		"ServiceRate":    {Need: qos.Requirements{ServiceRate: qos.Gbps}},
		"Advertise":      {Advertise: []netip.Prefix{{}}},
	} {
		_, err := transfer.Listen(t.Context(), "rdma", "127.0.0.1:0", cfg)
		require.ErrorContains(t, err, text)
	}
	_, err := transfer.Listen(t.Context(), "udp", "127.0.0.1:0", transfer.Config{})
	require.ErrorContains(t, err, "unknown network")

	hidden := newNode(t, "iwarp", transfer.Config{Advertise: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}})
	_, err = newPool(t, hidden, 1).Lease(conn.RemoteRead, transfer.Range{Len: 1})
	require.ErrorContains(t, err, "no address to put in a ticket")
	_, err = hidden.Register(nil)
	require.ErrorIs(t, err, os.ErrInvalid)
}

func TestRailsHaveToMeetTheNeed(t *testing.T) {
	lease, _, blocks := scatter(t, newPool(t, newNode(t, "rdma", transfer.Config{}), 2), 1)
	demanding := newNode(t, "rdma", transfer.Config{Need: qos.Requirements{MaxLatency: time.Nanosecond}})
	err := newPool(t, demanding, 1).Read(t.Context(), lease.Ticket(), blocks...)
	require.ErrorAs(t, err, new(*pathsel.NoPathError))
}

func TestAnOwnerThatHasClosedIsReportedAtOnce(t *testing.T) {
	owner, err := transfer.Listen(t.Context(), "iwarp", "127.0.0.1:0", transfer.Config{})
	require.NoError(t, err)
	lease, _, blocks := scatter(t, newPool(t, owner, 2), 1)
	pool := newPool(t, newNode(t, "iwarp", transfer.Config{}), 1)
	require.NoError(t, owner.Close())
	err = pool.Read(t.Context(), lease.Ticket(), blocks...)
	require.True(t, errors.Is(err, conn.ErrNoListener) || errors.Is(err, transfer.ErrRevoked), err) // the port may be reused
}

func TestATicketIsText(t *testing.T) {
	owner := newNode(t, "iwarp", transfer.Config{})
	lease, _, _ := scatter(t, newPool(t, owner, 20_000), 1)
	ticket := lease.Ticket()
	require.Regexp(t, `^rdmaconn1\.[\w-]{50,100}$`, ticket.String())
	require.Equal(t, 10_000, ticket.Len())
	require.Equal(t, conn.RemoteRead|conn.RemoteWrite, ticket.Rights())
	require.Equal(t, owner.Addr().String(), ticket.Addr().String())

	encoded, err := json.Marshal([]transfer.Ticket{ticket, {}})
	require.NoError(t, err)
	var decoded []transfer.Ticket
	require.NoError(t, json.Unmarshal(encoded, &decoded))
	require.Equal(t, []transfer.Ticket{ticket, {}}, decoded)
}
