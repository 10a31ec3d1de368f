package simulated

import (
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// dialAtOnce makes n dials, and returns their errors and how long the last one took.
func dialAtOnce(t *testing.T, s conntest.Setup, l net.Listener, n int) (errs []error, took time.Duration) {
	errs = make([]error, n)
	var dials sync.WaitGroup
	start := time.Now()
	for i := range errs {
		dials.Go(func() {
			var c net.Conn
			c, errs[i] = s.Dialer.Dial(s.Network, l.Addr().String())
			if errs[i] == nil {
				t.Cleanup(c.(*conn.Conn).Abort)
			}
		})
	}
	dials.Wait()
	return errs, time.Since(start)
}

// A packet crosses two links each way.
func TestAThousandDialsAtOnceAreAllAccepted(t *testing.T) {
	for name, c := range map[string]struct {
		faults simfabric.Faults
		within time.Duration
	}{
		"distant":   {simfabric.Faults{Delay: 75 * time.Millisecond}, 3 * time.Second},
		"lossy":     {simfabric.Faults{Delay: 75 * time.Millisecond, Loss: 0.025}, 15 * time.Second},
		"congested": {simfabric.Faults{Delay: 5 * time.Millisecond, Rate: 400e3, Queue: 50 * time.Millisecond}, time.Minute},
	} {
		simtest.Run(t, name, func(t *testing.T) {
			s := simtest.Pair(t, simfabric.Config{Faults: c.faults}, 1).Setup()
			l := s.Listener(t)
			errs, took := dialAtOnce(t, s, l, testsize.FewerIfSlow(1000))
			t.Log(took)
			require.Less(t, took, c.within)
			for _, err := range errs {
				require.NoError(t, err)
			}
			require.NoError(t, l.SetDeadline(time.Now().Add(time.Minute)))
			for range errs {
				accepted, err := l.Accept()
				require.NoError(t, err)
				t.Cleanup(accepted.(*conn.Conn).Abort)
			}
		})
	}
}

func TestAStormOfDialsEndsWithinTheFailureTimeout(t *testing.T) {
	const dials = 100
	simtest.Run(t, "dead", func(t *testing.T) {
		r := simtest.Pair(t, simfabric.Config{}, 1)
		s := r.Setup()
		l := s.Listener(t)
		r.B.Port(0).Link().Cut()
		errs, took := dialAtOnce(t, s, l, dials)
		require.LessOrEqual(t, took, 10*time.Second)
		for _, err := range errs {
			require.ErrorIs(t, err, conn.ErrUnreachable)
		}
	})
	simtest.Run(t, "busy", func(t *testing.T) {
		s := simtest.Pair(t, simfabric.Config{Faults: simfabric.Faults{Delay: 75 * time.Millisecond}}, 1).Setup()
		s.Listen.Backlog = 1
		l := s.Listener(t)
		s.Dial(t, l)
		errs, took := dialAtOnce(t, s, l, dials)
		require.Less(t, took, 11*time.Second)
		for _, err := range errs {
			require.ErrorIs(t, err, conn.ErrBusy)
		}
	})
}

// Opening and closing these connections fills the link for half a minute. The commit of a
// dial that has several candidates waits behind that, and must not be given up on.
func TestShortConnectionsShareASlowLink(t *testing.T) {
	simtest.Run(t, "400kbps", func(t *testing.T) {
		r := simtest.Pair(t, simfabric.Config{MTU: 1024}, 1)
		r.Uplink().Impair(simfabric.Faults{Delay: time.Millisecond, Rate: 400e3, Queue: 600 * time.Millisecond})
		s := r.Setup()
		s.Dialer.Providers = slices.Repeat(s.Dialer.Providers, 2)
		l := s.Listener(t)
		go func() {
			for {
				c, err := l.Accept()
				if err != nil {
					return
				}
				go func() {
					defer c.Close()
					_, _ = io.Copy(c, c) // the client notices a failure
				}()
			}
		}()
		var clients sync.WaitGroup
		var failed atomic.Int32
		start := time.Now()
		for range testsize.FewerIfSlow(1000) {
			clients.Go(func() {
				c, err := s.Dialer.Dial(s.Network, l.Addr().String())
				if err == nil {
					err = errors.Join(conntest.Echo(c, []byte("ping")), c.Close())
				}
				if err != nil && failed.Add(1) == 1 {
					t.Error(err)
				}
			})
		}
		clients.Wait()
		t.Log(time.Since(start))
		require.Zero(t, failed.Load())
	})
}
