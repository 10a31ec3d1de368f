package listen

import (
	"context"
	"net"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/datagram"
	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// rejectAll listens until the test ends. The channel gets the provider of each
// request that reaches the handler.
func (r *rig) rejectAll(t *testing.T) (*Binder[verbs.Listener], <-chan verbs.Provider) {
	t.Helper()
	handled := make(chan verbs.Provider, 16)
	b, err := Requests(r.Config, func(_ context.Context, p verbs.Provider, req verbs.Request) {
		handled <- p
		assert.NoError(t, req.Reject(nil))
	})
	require.NoError(t, err)
	t.Cleanup(b.Close)
	return b, handled
}

func (r *rig) probe(t *testing.T) (*probe.Client, error) {
	return dial.Probe(t.Context(), providerOf(r.client), r.path(t, 0), verbs.Options{})
}

func TestRequestsOnEveryAddressReachTheHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 2)
		_, handled := r.rejectAll(t)
		for rail := range 2 {
			_, err := stream.Dial(t.Context(), providerOf(r.client), r.path(t, rail), stream.Config{})
			require.ErrorIs(t, err, verbs.ErrRejected)
			assert.Equal(t, r.Providers[0], <-handled)
		}
	})
}

func TestAPortInUseFailsAtTheBindStage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.rejectAll(t)
		_, err := Streams(r.Config, wrapStream)
		assert.ErrorIs(t, err, syscall.EADDRINUSE)
		assert.ErrorContains(t, err, "[roce/simulated: bind]")
	})
}

func TestProbesBypassTheHandlerAndEndWithTheListener(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 2)
		b, handled := r.rejectAll(t)
		c, err := r.probe(t)
		require.NoError(t, err)
		defer c.Close()
		require.Len(t, c.Addresses, 2)
		assert.Equal(t, r.server.Port(1).Addr(), c.Addresses[1].Addr)
		assert.Empty(t, handled)

		start := time.Now()
		b.Close()
		assert.Zero(t, time.Since(start), "Close waited for the prober")
		_, err = c.Latency()
		assert.ErrorIs(t, err, verbs.ErrUnreachable)
	})
}

func TestRefuseProbes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.Advertise.RefuseProbes = true
		_, handled := r.rejectAll(t)
		_, err := r.probe(t)
		assert.ErrorIs(t, err, verbs.ErrRejected)
		assert.Empty(t, handled)
	})
}

func TestDatagramsHoldThePortUntilTheTableCloses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 2)
		newTable := func() *datagram.Table { return datagram.New(datagram.Config{MaxPeers: 1}) }
		first, second := newTable(), newTable()
		b, err := Datagrams(r.Config, first)
		require.NoError(t, err)
		assert.Equal(t, []string{"roce/simulated 10.1.0.2:7471", "roce/simulated 10.2.0.2:7471"}, served(b.Bindings()))
		_, err = Datagrams(r.Config, second)
		assert.ErrorIs(t, err, syscall.EADDRINUSE)

		// A table may take a while to close. Nothing is bound again meanwhile.
		r.trace.takeBound()
		require.NoError(t, first.Close(func() {
			time.Sleep(time.Minute)
			assert.Empty(t, r.trace.takeBound())
			b.Close()
		}))
		assert.Equal(t, net.ErrClosed, first.Err())
		for _, binding := range b.Bindings() {
			assert.Equal(t, ErrClosed, binding.Err)
		}
		b, err = Datagrams(r.Config, second)
		require.NoError(t, err)
		require.NoError(t, second.Close(b.Close))
	})
}
