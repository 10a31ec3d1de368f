package multipath_test

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestSurviveNeedsEveryPath(t *testing.T) {
	for cut := range 2 {
		simulate(t, standby, func(t *testing.T, r *rig) {
			l := r.Listener(t)
			r.rail(cut).Cut()
			start := time.Now()
			_, err := r.Dialer.Dial("rdma", l.Addr().String())
			require.ErrorIs(t, err, conn.ErrUnreachable)
			require.ErrorContains(t, err, "cannot survive the failure of a port without the path roce/simulated "+r.a.Port(cut).Device().String()[2:])
			require.Less(t, time.Since(start), qos.DefaultFailureTimeout)

			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			_, err = r.Dialer.DialContext(ctx, "rdma", l.Addr().String())
			require.ErrorIs(t, err, context.DeadlineExceeded)

			require.NoError(t, l.SetDeadline(time.Now().Add(time.Minute)))
			_, err = l.Accept()
			require.Error(t, err, "a dial that failed was accepted")
			require.Zero(t, r.queuePairs())
		})
	}
}

func TestMissingPathJoinsLater(t *testing.T) {
	for cut := range 2 {
		simulate(t, conn.PathPlan{}, func(t *testing.T, r *rig) {
			r.rail(cut).Cut()
			start := time.Now()
			client, server := r.Pair(t)
			require.Less(t, time.Since(start), 600*time.Millisecond)
			require.Equal(t, conn.PathDown, states(client)[cut])
			require.False(t, server.Info().Redundant)
			require.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())

			r.rail(cut).Mend()
			time.Sleep(10 * time.Second)
			requireStates(t, client, conn.PathActive, conn.PathStandby)
			requireStates(t, server, conn.PathActive, conn.PathStandby)
		})
	}
}

func TestPathsPerConnectionAreLimited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, simfabric.Config{}, 9, striped)
		l := r.Listener(t)
		_, err := r.Dialer.Dial("rdma", l.Addr().String())
		require.ErrorContains(t, err, "9 paths are over the limit of 8")

		r.Dialer.Paths = planOver(standby, r.routes(1)...)
		_, err = r.Dialer.Dial("rdma", l.Addr().String())
		require.ErrorContains(t, err, "cannot survive the failure of a port")
		require.Zero(t, r.Stats().ConnectRequests)

		r.Dialer.Paths = planOver(striped, r.routes(8)...)
		client, server := r.Dial(t, l), conntest.Accept(t, l)
		requireStates(t, server, slices.Repeat([]conn.PathState{conn.PathActive}, 8)...)
		for i := range 7 {
			r.rail(i).Cut()
		}
		data := conntest.Bytes(3, 250_000)
		_, err = client.Write(data)
		require.NoError(t, err)
		require.NoError(t, client.Close())
		conntest.RequireStream(t, server, data)
	})
}

func TestOnePathKnowsNothingOfSeveral(t *testing.T) {
	simulate(t, conn.PathPlan{}, func(t *testing.T, r *rig) {
		r.Dialer.Paths = planOver(conn.PathPlan{}, r.routes(1)...)
		client, server := r.Pair(t)
		require.Nil(t, client.Info().Paths)
		require.Nil(t, server.Info().Paths)
	})
}

func TestConnectionThatStartsWithNoPathTimesOut(t *testing.T) {
	simulate(t, conn.PathPlan{}, func(t *testing.T, r *rig) {
		l := r.Listener(t)
		r.rail(1).Cut()
		time.AfterFunc(100*time.Millisecond, r.a.Port(0).Device().Remove) // while Dial waits for the other
		client := r.Dial(t, l)
		requireStates(t, client, conn.PathDown, conn.PathDown)
		require.NoError(t, client.SetReadDeadline(time.Now().Add(qos.DefaultFailureTimeout+time.Millisecond)))
		_, err := client.Read(make([]byte, 1))
		require.ErrorIs(t, err, conn.ErrPeerLost)
	})
}

// The listener uses such a stream as a subflow, so the dialer must not use it as a plain one.
func TestAnswerInAnotherVersionFailsTheDial(t *testing.T) {
	for _, version := range []byte{0, 3} {
		simulate(t, conn.PathPlan{}, func(t *testing.T, r *rig) {
			addr := netip.AddrPortFrom(r.b.Port(0).Addr(), 7471)
			l, err := r.b.Providers()[0].(verbs.Provider).Listen(addr, verbs.ListenConfig{})
			require.NoError(t, err)
			defer l.Close()
			go func() {
				if req, err := l.Next(t.Context()); err == nil {
					hello, _ := stream.ParseHello(req.Params().PrivateData)
					// The dialer ends the stream.
					_, _ = stream.Accept(t.Context(), req, hello, stream.Config{Extension: stream.Extension{Kind: 1, Token: [16]byte{version}}})
				}
			}()
			_, err = r.Dialer.Dial("rdma", addr.String())
			require.ErrorIs(t, err, conn.ErrProtocol)
			time.Sleep(time.Minute)
			require.Zero(t, r.queuePairs())
		})
	}
}

func TestPeerWithoutTheExtension(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		addr := netip.AddrPortFrom(r.b.Port(0).Addr(), 7471)
		l, err := r.b.Providers()[0].(verbs.Provider).Listen(addr, verbs.ListenConfig{})
		require.NoError(t, err)
		defer l.Close()
		confirmed := make(chan *stream.Conn, 2)
		go func() {
			for req, err := l.Next(t.Context()); err == nil; req, err = l.Next(t.Context()) {
				hello, _ := stream.ParseHello(req.Params().PrivateData)
				if s, err := stream.Accept(t.Context(), req, hello, stream.Config{}); err == nil && s.AwaitCommit(t.Context()) == nil {
					confirmed <- s
				}
			}
		}()

		_, err = r.Dialer.Dial("rdma", addr.String())
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.ErrorContains(t, err, "cannot survive the failure of a port")

		r.Dialer.Paths = planOver(conn.PathPlan{}, r.routes(2)...)
		c, err := r.Dialer.Dial("rdma", addr.String())
		require.NoError(t, err)
		info := c.(*conn.Conn).Info()
		require.Nil(t, info.Paths)
		require.Equal(t, []string{"Paths: only one is used, since the peer cannot use several together"}, info.Unapplied)
		_, err = c.Write([]byte("plain"))
		require.NoError(t, err)
		require.NoError(t, c.Close())
		s := <-confirmed
		conntest.RequireStream(t, s, []byte("plain"))
		require.NoError(t, s.Close())
		require.Empty(t, confirmed)
	})
}

// The first paths connect at once, and their joins then queue for several failure timeouts.
func TestBurstOfDialsWaitsForItsJoins(t *testing.T) {
	const dials, timeout = 100, time.Second
	simulate(t, standby, func(t *testing.T, r *rig) {
		r.Dialer.FailureTimeout, r.Listen.FailureTimeout = timeout, timeout
		// The dialer's second device makes one queue pair at a time, and slowly.
		device := make(chan struct{}, 1)
		r.Dialer.Trace = &conn.Trace{StageStart: func(step conn.Step) {
			if step.Stage == conn.StageMemory && step.Remote.Addr() == r.b.Port(1).Addr() {
				device <- struct{}{}
				time.Sleep(25 * time.Millisecond)
				<-device
			}
		}}
		l := r.Listener(t)
		start := time.Now()
		var burst errgroup.Group
		for range dials {
			burst.Go(func() error {
				c, err := r.Dialer.Dial("rdma", l.Addr().String())
				if err == nil {
					t.Cleanup(c.(*conn.Conn).Abort)
				}
				return err
			})
		}
		require.NoError(t, burst.Wait())
		require.Greater(t, time.Since(start), 2*timeout)
		for range dials {
			require.True(t, conntest.Accept(t, l).Info().Redundant)
		}
	})
}
