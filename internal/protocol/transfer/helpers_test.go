package transfer_test

import (
	"context"
	"math/rand/v2"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdmaconn/rdmaconn/conn"
	engine "github.com/rdmaconn/rdmaconn/internal/protocol/transfer"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/transfer"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// An end is a node with one pool, on a simulated host.
type end struct {
	*transfer.Node
	t      *testing.T
	host   *simfabric.Host
	config transfer.Config
	memory []byte
	pool   *transfer.Pool
}

func newEnd(t *testing.T, host *simfabric.Host, size int, cfg transfer.Config) *end {
	e := &end{t: t, host: host, config: cfg, memory: make([]byte, size)}
	e.listen()
	t.Cleanup(func() { _ = e.Close() })
	return e
}

func (e *end) listen() {
	var err error
	e.config.Providers = e.host.Providers()
	e.Node, err = transfer.Listen(context.Background(), "rdma", ":7471", e.config)
	require.NoError(e.t, err)
	e.pool, err = e.Register(e.memory)
	require.NoError(e.t, err)
}

// replace closes the node, and starts another with the same address and memory.
func (e *end) replace() {
	require.NoError(e.t, e.Close())
	e.listen()
}

// A rig is a fabric on which the host A has the initiator, and B the owner.
type rig struct {
	simtest.Rig
	t                *testing.T
	initiator, owner *end
}

func newRig(t *testing.T, fabric simfabric.Config, rails, poolSize int, cfg transfer.Config) *rig {
	r := &rig{Rig: simtest.Pair(t, fabric, rails), t: t}
	r.initiator, r.owner = newEnd(t, r.A, poolSize, cfg), newEnd(t, r.B, poolSize, cfg)
	return r
}

// onBothKinds runs test in virtual time, with devices that count as software and as adapters.
func onBothKinds(t *testing.T, test func(*testing.T)) {
	t.Run("software", func(t *testing.T) { synctest.Test(t, test) })
	t.Run("adapters", func(t *testing.T) {
		engine.UseAdapters(t)
		synctest.Test(t, test)
	})
}

const bothRights = conn.RemoteRead | conn.RemoteWrite

// lease lends n bytes of the owner's pool, from offset on.
func (r *rig) lease(offset, n int) *transfer.Lease {
	l, err := r.owner.pool.Lease(bothRights, transfer.Range{Offset: offset, Len: n})
	require.NoError(r.t, err)
	return l
}

// write fills the lease, which begins at offset, from the same offset of the initiator's pool.
func (r *rig) write(ctx context.Context, l *transfer.Lease, offset int) error {
	return r.initiator.pool.Write(ctx, l.Ticket(), transfer.Block{Local: offset, Len: l.Ticket().Len()})
}

// start calls f in a goroutine, and returns a channel for its result.
func start(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return result
}

func randomize(b []byte) {
	_, _ = rand.NewChaCha8([32]byte{byte(rand.Uint32()), byte(rand.Uint32())}).Read(b)
}
