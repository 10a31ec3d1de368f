package simulated

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A chaosRun uploads data again and again while every kind of fault comes and goes.
type chaosRun struct {
	simtest.Rig
	t         *testing.T
	data      []byte
	wg        sync.WaitGroup
	listeners []net.Listener
	listening bool
}

const chaosTimeout = 200 * time.Millisecond

// checkErrorKind checks that err is of a kind that a failing network may cause.
func (s *chaosRun) checkErrorKind(err error) {
	kinds := []error{
		conn.ErrPeerLost, conn.ErrUnreachable, conn.ErrDeviceRemoved, conn.ErrNoDevice, conn.ErrNoListener,
		conn.ErrRejected, conn.ErrNoQueuePairs, conn.ErrStalePath,
	}
	assert.True(s.t, slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) }), "%v", err)
	assert.IsType(s.t, new(net.OpError), err)
}

func (s *chaosRun) listen() {
	if s.listening {
		return
	}
	lc := conn.ListenConfig{Providers: s.B.Providers(), FailureTimeout: chaosTimeout}
	l, err := lc.Listen(s.t.Context(), "rdma", ":7471")
	if err != nil {
		s.checkErrorKind(err)
		return
	}
	s.listeners = append(s.listeners, l)
	s.listening = true
	s.wg.Go(func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			s.wg.Go(func() { s.receive(c) })
		}
	})
}

// receive checks that what arrives is the start of the data, and that only all
// of it ends in io.EOF.
func (s *chaosRun) receive(c net.Conn) {
	defer c.Close()
	got, err := io.ReadAll(c)
	assert.True(s.t, bytes.HasPrefix(s.data, got), "wrong bytes")
	if err != nil {
		s.checkErrorKind(err)
	} else {
		assert.Equal(s.t, len(s.data), len(got), "an orderly end")
	}
}

func (s *chaosRun) upload() error {
	d, start := conn.Dialer{Providers: s.A.Providers(), FailureTimeout: chaosTimeout}, time.Now()
	c, err := d.Dial("rdma", simtest.Addr(s.B, 0, 7471).String())
	assert.LessOrEqual(s.t, time.Since(start), chaosTimeout)
	if err != nil {
		return err
	}
	if err = conntest.WriteInPieces(c, s.data, 8<<10); err != nil {
		c.(*conn.Conn).Abort()
		return err
	}
	start = time.Now()
	err = c.Close()
	// Progress renews the timeout, and a fault may end just before it runs out.
	assert.LessOrEqual(s.t, time.Since(start), 4*chaosTimeout)
	return err
}

// injectFault causes a fault, and returns what ends it.
func (s *chaosRun) injectFault(random *rand.Rand) (undo func()) {
	links := s.Links()
	link, spine := links[random.IntN(len(links))], s.Switch(fmt.Sprint("spine", 1+random.IntN(2)))
	host := []*simfabric.Host{s.A, s.B}[random.IntN(2)]
	port := host.Port(0)
	die := func(how func()) func() {
		return func() {
			how()
			s.listening = s.listening && host != s.B
		}
	}
	bad := simfabric.Faults{Loss: 0.2, Corrupt: 0.1, Duplicate: 0.2, Reorder: 0.3, Delay: time.Millisecond}
	faults := [][2]func(){
		{link.Cut, link.Mend},
		{port.Link().To(port).Cut, port.Link().Mend},
		{link.Down, link.Up},
		{func() { link.Impair(bad) }, func() { link.Impair(simfabric.Faults{}) }},
		{func() { spine.Cut(); s.Reroute() }, spine.Mend},
		{spine.Down, spine.Up},
		{port.Device().Remove, port.Device().Restore},
		{func() { port.Device().LimitQueuePairs(1) }, func() { port.Device().LimitQueuePairs(-1) }},
		{func() { host.LoseResolutions(2) }, func() { host.LoseResolutions(0) }},
		{die(host.Restart), s.listen},
		{die(host.Kill), s.listen},
	}
	if port.LID() != 0 {
		faults = append(faults, [2]func(){port.ChangeLID, func() {}})
	}
	fault := faults[random.IntN(len(faults))]
	fault[0]()
	return fault[1]
}

func TestNoMixOfFaultsCorruptsHangsOrLeaks(t *testing.T) {
	var succeeded, failed atomic.Int64
	for seed := range uint64(scale(24)) {
		simtest.Run(t, fmt.Sprint(seed), func(t *testing.T) {
			cfg := simfabric.Config{Kind: simtest.Kinds[seed%2], Seed: seed, LMC: 1, Rate: 10 * qos.Mbps, MTU: 1024}
			s := &chaosRun{Rig: simtest.Tree(t, cfg, 2), t: t, data: conntest.Bytes(1, 40<<10)}
			s.listen()
			var finished atomic.Bool
			var clients sync.WaitGroup
			for range 3 {
				clients.Go(func() {
					for !finished.Load() {
						if err := s.upload(); err != nil {
							s.checkErrorKind(err)
							failed.Add(1)
						} else {
							succeeded.Add(1)
						}
						time.Sleep(20 * time.Millisecond)
					}
				})
			}
			random := rand.New(rand.NewPCG(seed, 0))
			pause := func() { time.Sleep(time.Duration(random.Int64N(int64(chaosTimeout)))) }
			for range 5 {
				pause()
				first := s.injectFault(random)
				pause()
				second := s.injectFault(random)
				pause()
				second()
				first()
			}
			finished.Store(true)
			clients.Wait()

			time.Sleep(2 * time.Minute) // for caches that missed their traps
			s.listen()
			require.NoError(t, s.upload())
			for _, l := range s.listeners {
				require.NoError(t, l.Close())
			}
			s.wg.Wait()
			simtest.RequireNothingLeft(t, s.Rig)
		})
	}
	t.Logf("%d uploads succeeded, and %d failed", succeeded.Load(), failed.Load())
	require.Positive(t, min(succeeded.Load(), failed.Load()))
}
