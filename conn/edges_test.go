package conn_test

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A stuckProvider's queue pairs finish Sends and nothing else, and revoke as
// slowly as siw's.
type stuckProvider struct {
	instantProvider
	delay time.Duration // of posting what does not finish
}

func (p stuckProvider) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	qp, err := p.instantProvider.NewQP(ctx, path, cfg)
	return stuckQP{qp, p.delay}, err
}

type stuckQP struct {
	verbs.ActiveQP
	delay time.Duration
}

func (q stuckQP) Caps() verbs.Caps {
	caps := q.ActiveQP.Caps()
	caps.Quirks.SlowRevoke = true
	return caps
}

func (q stuckQP) PostSend(wrs []verbs.SendWR) error {
	if wrs[0].Op != verbs.OpSend {
		time.Sleep(q.delay)
		return nil
	}
	return q.ActiveQP.PostSend(wrs)
}

func stuckEndpoint(t *testing.T, p provider.Provider, address string, delay time.Duration) *conn.Endpoint {
	d := conn.Dialer{Providers: []provider.Provider{stuckProvider{instantProvider{verbsProvider(p)}, delay}}}
	ep, err := d.DialEndpoint(t.Context(), "rdma", address, conn.EndpointConfig{})
	require.NoError(t, err)
	t.Cleanup(ep.Abort)
	return ep
}

func TestRevokeWaitsForAnEndpointThatIsClosing(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		ep := stuckEndpoint(t, h.a.Providers()[0], net.JoinHostPort(h.b.Port(0).Addr().String(), "1"), 0)
		domain, err := ep.ShareDomain()
		require.NoError(t, err)
		defer domain.Close()
		exposure, err := domain.Expose(make([]byte, 64), conn.RemoteRead)
		require.NoError(t, err)
		require.NoError(t, ep.Send(t.Context()))

		start := time.Now()
		var closing sync.WaitGroup
		defer closing.Wait()
		closing.Go(func() { assert.ErrorIs(t, ep.Close(), conn.ErrPeerLost) })
		synctest.Wait()
		require.NoError(t, exposure.Revoke())
		require.Equal(t, qos.DefaultFailureTimeout, time.Since(start), "the queue pair answers Reads until then")
	})
}

// Slow posts make the endpoint's mutex fair, so that Poll gets a turn whenever
// Close lets go of it.
func TestPollReportsAbandonedWorkBeforeTheClose(t *testing.T) {
	for range 10 {
		ep := stuckEndpoint(t, iwarp.Software(iwarp.Config{}), "127.0.0.1:1", 2*time.Millisecond)
		require.NoError(t, ep.Post(conn.Work{Op: conn.OpWrite}))
		var others sync.WaitGroup
		others.Go(func() {
			for err := error(nil); err == nil; {
				err = ep.Post(conn.Work{Op: conn.OpFlush})
			}
		})
		others.Go(func() {
			time.Sleep(10 * time.Millisecond)
			assert.NoError(t, ep.Close())
		})
		done := make([]conn.Completion, 1)
		n, err := ep.Poll(done)
		for n == 0 && err == nil {
			n, err = ep.Poll(done)
		}
		others.Wait()
		require.NoError(t, err)
		require.ErrorIs(t, done[0].Err, net.ErrClosed)
	}
}

func TestBoundHookMayAskForBindings(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		var l *conn.Listener
		var seen []conn.Attempt
		h.Listen.Trace = &conn.Trace{Bound: func(a conn.Attempt) {
			if a.Err != nil {
				seen = l.Bindings()
			}
		}}
		l = h.Listener(t)
		require.NoError(t, l.Close())
		require.Len(t, seen, 1)
		require.Error(t, seen[0].Err)
	})
}

// Comparing two errorLists with == panics.
type errorList []error

func (errorList) Error() string { return "several errors" }

func TestPacedCopyTakesAnyError(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.Dialer.Paths = pathsel.Require(qos.Requirements{ServiceRate: qos.Mbps})
		client, _ := h.Pair(t)
		_, err := client.ReadFrom(iotest.ErrReader(errorList{}))
		require.Equal(t, errorList{}, err)
	})
}

func TestPacedEmptyWriteSeesClose(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.Dialer.Paths = pathsel.Require(qos.Requirements{ServiceRate: qos.Mbps})
		client, _ := h.Pair(t)
		require.NoError(t, client.Close())
		_, err := client.Write(nil)
		require.ErrorIs(t, err, net.ErrClosed)
	})
}

// Software iWARP puts data straight into the buffer of a blocked Read, which a
// deadline can take back in the middle of a frame.
func TestReadsCutShortLoseNothing(t *testing.T) {
	for name, cfg := range map[string]iwarp.Config{"CRC": {}, "no CRC": {DisableCRC: true}} {
		t.Run(name, func(t *testing.T) {
			client, server := over(iwarp.Software(cfg), "127.0.0.1:0").Pair(t)
			data := conntest.Bytes(1, 16<<20)
			var writing sync.WaitGroup
			defer writing.Wait()
			defer server.Abort()
			writing.Go(func() {
				assert.NoError(t, conntest.WriteInPieces(client, data, 200_000))
				assert.NoError(t, client.CloseWrite())
			})
			rng, buf := rand.New(rand.NewPCG(1, 2)), make([]byte, 1<<18)
			for rest := data; ; {
				require.NoError(t, server.SetReadDeadline(time.Now().Add(time.Duration(rng.IntN(200))*time.Microsecond)))
				p := buf[:1+rng.IntN(1<<rng.IntN(19))]
				n, err := server.Read(p)
				require.True(t, bytes.HasPrefix(rest, p[:n]), "at byte %d", len(data)-len(rest))
				clear(p)
				if rest = rest[n:]; err == io.EOF {
					require.Empty(t, rest)
					return
				} else if err != nil {
					require.ErrorIs(t, err, os.ErrDeadlineExceeded)
				}
			}
		})
	}
}
