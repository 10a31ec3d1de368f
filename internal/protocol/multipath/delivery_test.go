package multipath_test

import (
	"context"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The peer's application reads nothing, so the proof cannot depend on that.
func TestIdleCloseReturnsAtOnce(t *testing.T) {
	for name, cut := range map[string]func(*rig){
		"no cut":     func(*rig) {},
		"active cut": func(r *rig) { r.rail(0).Cut() },
		"all cut, and the standby is mended": func(r *rig) {
			r.cutAll()
			time.AfterFunc(3*time.Second, r.rail(1).Mend)
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, standby, func(t *testing.T, r *rig) {
				client, server := r.Pair(t)
				write(t, client, []byte("unread"))
				time.Sleep(20 * time.Millisecond)
				cut(r)
				took, err := timed(client.Close)
				require.NoError(t, err)
				require.Zero(t, took)
				conntest.RequireStream(t, server, []byte("unread"))
			})
		})
	}
}

func TestBackgroundCloseEndsInTime(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, _ := r.echoPair(t)
		r.cutAll()
		require.NoError(t, client.Close())
		time.Sleep(qos.DefaultFailureTimeout + time.Millisecond)
		require.Zero(t, closing.ReadStats().Lingering)
		time.Sleep(time.Minute)
		require.Zero(t, r.queuePairs())
	})
}

// Time stops when a bubble's test returns, so nothing may be left waiting for a timer.
func TestBackgroundCloseEndsWithTheFabric(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.Pair(t)
		r.cutAll()
		require.NoError(t, client.Close())
		require.NoError(t, server.Close())
	})
	require.Zero(t, closing.ReadStats().Lingering)
}

func TestCloseWaitsWhileThePeerTakesData(t *testing.T) {
	for name, plan := range modes {
		t.Run(name, func(t *testing.T) {
			simulate(t, plan, func(t *testing.T, r *rig) {
				r.Dialer.FailureTimeout, r.Listen.FailureTimeout = 4*time.Second, 4*time.Second
				client, server := r.Pair(t)
				transfer(t, client, server, 2<<20, 1<<20)
				r.impair(simfabric.Faults{Rate: 400 * qos.Kbps})

				data := conntest.Bytes(4, 1_000_000)
				var writer sync.WaitGroup
				defer writer.Wait()
				writer.Go(func() {
					_, err := client.Write(data)
					assert.NoError(t, err)
					assert.NoError(t, client.Close())
					r.cutAll() // as if the process had exited
				})
				reader := &gapReader{Reader: server}
				conntest.RequireStream(t, reader, data)
				require.Less(t, reader.longest, 3*time.Second, "the longest wait for data")
				require.Zero(t, total(client, server).Rejoins)
			})
		})
	}
}

// A gapReader records the longest that a Read has taken.
type gapReader struct {
	io.Reader
	longest time.Duration
}

func (g *gapReader) Read(b []byte) (int, error) {
	start := time.Now()
	n, err := g.Reader.Read(b)
	g.longest = max(g.longest, time.Since(start))
	return n, err
}

func TestCloseFailsWithoutProgress(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, _ := r.echoPair(t)
		exchange(t, client)
		r.cutAll()
		write(t, client, []byte("is lost"))
		require.NoError(t, client.SetDeadline(time.Now()))
		took, err := timed(client.Close)
		require.ErrorIs(t, err, conn.ErrPeerLost)
		require.ErrorContains(t, err, "may not have arrived")
		require.InDelta(t, qos.DefaultFailureTimeout, took, float64(10*time.Millisecond))
	})
}

func TestCancellingCloseDeliversInTheBackground(t *testing.T) {
	for name, block := range map[string]func(*conn.Conn) error{
		"Read": func(c *conn.Conn) error {
			_, err := c.Read(make([]byte, 1))
			return err
		},
		"Write": func(c *conn.Conn) error {
			_, err := c.Write(make([]byte, 1<<20))
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, standby, func(t *testing.T, r *rig) {
				client, server := r.Pair(t)
				time.Sleep(time.Second)
				r.cutAll()
				write(t, client, []byte("request"))
				go func() { assert.Error(t, block(client)) }()
				time.Sleep(300 * time.Millisecond)
				took, err := timed(client.Close)
				require.ErrorIs(t, err, closing.ErrUnproven)
				require.Less(t, took, 10*time.Millisecond)

				time.Sleep(3 * time.Second)
				r.rail(1).Mend()
				requireRead(t, server, "request")
				rest, err := io.ReadAll(server)
				require.NoError(t, err)
				require.EqualValues(t, client.Stats().BytesSent, len("request")+len(rest))
			})
		})
	}
}

func TestCloseBesideAReadWaitsForAFailover(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.Pair(t)
		go func() { _, _ = io.Copy(io.Discard, client) }() // Close ends it
		time.Sleep(time.Second)
		r.rail(0).Cut()
		data := conntest.Bytes(5, 10_000)
		write(t, client, data)
		require.NoError(t, client.Close())
		r.cutAll()
		conntest.RequireStream(t, server, data)
	})
}

func TestFlush(t *testing.T) {
	for name, plan := range modes {
		t.Run(name, func(t *testing.T) {
			simulate(t, plan, func(t *testing.T, r *rig) {
				client, server := r.Pair(t)
				time.Sleep(time.Second)
				r.cutAll()
				require.NoError(t, client.Flush(t.Context()), "nothing has been written")

				data := conntest.Bytes(6, 10_000)
				write(t, client, data)
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				require.ErrorIs(t, client.Flush(ctx), context.DeadlineExceeded)

				r.rail(1).Mend()
				require.NoError(t, client.Flush(t.Context()))
				r.cutAll()
				requireRead(t, server, string(data))

				write(t, client, data)
				require.ErrorIs(t, client.Flush(t.Context()), conn.ErrPeerLost)
			})
		})
	}
}

func TestLingerBoundsClose(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, _ := r.echoPair(t)
		r.cutAll()
		write(t, client, []byte("is lost"))
		require.NoError(t, client.SetLinger(2))
		took, err := timed(client.Close)
		require.ErrorContains(t, err, "may not have arrived")
		require.Equal(t, 2*time.Second, took)
		require.Zero(t, closing.ReadStats().Lingering)
	})
}
