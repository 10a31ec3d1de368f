package datagram

import (
	"context"
	"net/netip"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// A slowRequest takes a millisecond to make its queue pair, as a device may.
type slowRequest struct {
	verbs.Request
	made *atomic.Int32
}

func (r slowRequest) NewQP(cfg verbs.QPConfig) (verbs.QP, error) {
	r.made.Add(1)
	time.Sleep(time.Millisecond)
	return r.Request.NewQP(cfg)
}

// A peer's new request cancels its earlier one. Those that are cancelled while they
// wait for their turn are rejected before a queue pair is made.
func TestDisplacedRequestsCostNoQueuePair(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, a, b := simfabric.Pair(simfabric.Config{}, 1)
		defer f.Close()
		dialer := startNode(t, a, 1, Fail)
		n := startNode(t, b, 1, Fail)
		defer dialer.stop()
		defer n.stop()
		l, err := n.socket.provider.Listen(netip.AddrPortFrom(b.Port(0).Addr(), 9), verbs.ListenConfig{})
		require.NoError(t, err)
		defer l.Close()

		const requests = 20
		var made, toldToRetry atomic.Int32
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		for range requests {
			go func() {
				conn, err := dialer.socket.dialOnce(ctx, l.Addr(), dialer.socket.linkConfig(n.socket.own.instance))
				if err == nil {
					conn.Abort()
				} else if stream.Refused(err) == stream.ErrBacklog {
					toldToRetry.Add(1)
				}
			}()
			req, err := l.Next(ctx)
			require.NoError(t, err)
			require.NoError(t, n.socket.startAccept(slowRequest{req, &made}))
			synctest.Wait()
		}
		time.Sleep(time.Second)
		require.EqualValues(t, 2, made.Load(), "the first and the last")
		require.EqualValues(t, requests-2, toldToRetry.Load())
	})
}
