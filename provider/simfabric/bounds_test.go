package simfabric_test

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The tests here are of FailureTimeout's promises, with no slack: time is virtual.

// scaled returns a rig whose round trip is a fiftieth of timeout, and whose links
// carry 128 KiB in that timeout, so that keeping them busy costs little.
func scaled(t *testing.T, kind simfabric.Kind, timeout time.Duration) (rig, conntest.Setup) {
	rate := qos.Rate(8 * (128 << 10) / timeout.Seconds())
	r := pair(t, simfabric.Config{Kind: kind, MTU: 1024, Faults: simfabric.Faults{Rate: rate, Delay: timeout / 200, Queue: timeout / 10}}, 1)
	return r, r.within(timeout)
}

var cuts = map[string]func(rig){
	"both ways": func(r rig) { r.uplink().Cut() },
	"outbound":  func(r rig) { r.uplink().From(r.a.Port(0)).Cut() },
	"inbound":   func(r rig) { r.uplink().To(r.a.Port(0)).Cut() },
}

// A use keeps one end of a connection in some state until a call fails.
type use func(c *conn.Conn, timeout time.Duration) error

var loads = map[string][2]use{
	"idle":           {drain, drain},
	"upload":         {flood, drain},
	"download":       {drain, flood},
	"both ways":      {duplex, duplex},
	"requests":       {ask, echo},
	"trickle":        {trickle, drain},
	"stalled writes": {flood, flood},
}

func drain(c *conn.Conn, _ time.Duration) error {
	_, err := io.Copy(io.Discard, c)
	return cmp.Or(err, io.EOF)
}

func echo(c *conn.Conn, _ time.Duration) error {
	_, err := io.Copy(c, c)
	return cmp.Or(err, io.EOF)
}

func flood(c *conn.Conn, _ time.Duration) (err error) {
	for b := make([]byte, 16<<10); err == nil; {
		_, err = c.Write(b)
	}
	return err
}

func duplex(c *conn.Conn, timeout time.Duration) error {
	read := make(chan error)
	go func() { read <- drain(c, timeout) }()
	return cmp.Or(flood(c, timeout), <-read)
}

func ask(c *conn.Conn, _ time.Duration) (err error) {
	for b := make([]byte, 8); err == nil; {
		if _, err = c.Write(b); err == nil {
			_, err = io.ReadFull(c, b)
		}
	}
	return err
}

// trickle writes just before each keepalive would be due, which puts it off.
func trickle(c *conn.Conn, timeout time.Duration) error {
	for {
		_ = c.SetReadDeadline(time.Now().Add(timeout / 5))
		if _, err := c.Read(make([]byte, 1)); !os.IsTimeout(err) {
			return err
		}
		if _, err := c.Write([]byte{1}); err != nil {
			return err
		}
	}
}

// A crowd is connection ends that are in use, and how each has ended.
type crowd struct {
	ends   []*end
	wg     sync.WaitGroup
	failed atomic.Pointer[end] // the first
}

type end struct {
	*conn.Conn
	err error
	at  time.Time
}

func (w *crowd) start(c *conn.Conn, u use) {
	e := &end{Conn: c}
	w.ends = append(w.ends, e)
	w.wg.Go(func() {
		e.err = u(c, c.Info().FailureTimeout)
		e.at = time.Now()
		w.failed.CompareAndSwap(nil, e)
	})
}

// busy opens a connection for each load.
func busy(t *testing.T, s conntest.Setup, loads ...[2]use) *crowd {
	w, l := new(crowd), s.Listener(t)
	var conns [][2]*conn.Conn
	for range loads {
		conns = append(conns, [2]*conn.Conn{s.Dial(t, l), conntest.Accept(t, l)})
	}
	for i, load := range loads {
		w.start(conns[i][0], load[0])
		w.start(conns[i][1], load[1])
	}
	t.Cleanup(w.stop)
	return w
}

func (w *crowd) stop() {
	for _, e := range w.ends {
		e.Abort()
	}
	w.wg.Wait()
}

func (w *crowd) requireAlive(t *testing.T) {
	t.Helper()
	if e := w.failed.Load(); e != nil {
		require.NoError(t, e.err)
	}
}

// requireLost checks that a fault which has just begun fails every end in time.
func (w *crowd) requireLost(t *testing.T) {
	t.Helper()
	w.requireAlive(t)
	start, timeout := time.Now(), w.ends[0].Info().FailureTimeout
	time.Sleep(2 * timeout)
	w.stop()
	for i, e := range w.ends {
		bound := e.Info().DetectionTime
		require.LessOrEqual(t, bound, timeout)
		require.LessOrEqual(t, e.at.Sub(start), bound, "end %d: %v", i, e.err)
		require.ErrorIs(t, e.err, conn.ErrPeerLost, "end %d", i)
		require.False(t, os.IsTimeout(e.err))
	}
}

// atEveryPhase runs test on busy connections, for each load and cut, at moments
// that are spread over the cycles of keepalives and retries.
func atEveryPhase(t *testing.T, test func(t *testing.T, r rig, w *crowd, cut func(rig), timeout time.Duration)) {
	mixes := map[string][][2]use{"mixed": {loads["idle"], loads["upload"], loads["idle"], loads["requests"], loads["idle"]}}
	for name, load := range loads {
		mixes[name] = [][2]use{load}
	}
	timeouts := []time.Duration{100 * time.Millisecond, time.Second, qos.DefaultFailureTimeout}
	phases, n := scale(6), 0
	for _, load := range slices.Sorted(maps.Keys(mixes)) {
		for _, way := range slices.Sorted(maps.Keys(cuts)) {
			n++
			for phase := range phases {
				kind, timeout := kinds[(n+phase)%2], timeouts[(n+phase)%3]
				bubble(t, fmt.Sprint(load, "/", way, "/", kind, ",", timeout, ",", phase), func(t *testing.T) {
					r, s := scaled(t, kind, timeout)
					w := busy(t, s, mixes[load]...)
					if load == "stalled writes" {
						time.Sleep(3 * timeout)
					}
					time.Sleep(timeout/2 + timeout/4*time.Duration(phase)/time.Duration(phases))
					test(t, r, w, cuts[way], timeout)
				})
			}
		}
	}
}

func TestASilentCutFailsBothEndsInTime(t *testing.T) {
	atEveryPhase(t, func(t *testing.T, r rig, w *crowd, cut func(rig), _ time.Duration) {
		cut(r)
		w.requireLost(t)
	})
}

func TestACutOfAQuarterIsSurvived(t *testing.T) {
	atEveryPhase(t, func(t *testing.T, r rig, w *crowd, cut func(rig), timeout time.Duration) {
		cut(r)
		time.Sleep(timeout / 4)
		r.uplink().Mend()
		time.Sleep(3 * timeout / 2)
		w.requireAlive(t)
	})
}

func TestDialAndCloseOutlastACutOfAQuarter(t *testing.T) {
	for way, cut := range cuts {
		t.Run(way, func(t *testing.T) {
			onBoth(t, func(t *testing.T, cfg simfabric.Config) {
				r, s := scaled(t, cfg.Kind, time.Second)
				outage := func() {
					cut(r)
					time.AfterFunc(time.Second/4, r.uplink().Mend)
				}
				transfer(t, s, 0) // which has the administrator's answer cached
				outage()
				client, server := s.Pair(t)
				outage()
				data := conntest.Bytes(1, 8<<10)
				_, err := client.Write(data)
				require.NoError(t, err)
				require.NoError(t, client.Close())
				conntest.RequireStream(t, server, data)
			})
		})
	}
}

func TestAPausedReaderLosesNothing(t *testing.T) {
	onBoth(t, func(t *testing.T, cfg simfabric.Config) {
		const timeout = time.Second
		cfg.Faults = simfabric.Faults{Delay: time.Millisecond, Loss: 0.01}
		client, server := pair(t, cfg, 1).within(timeout).Pair(t)
		data, sent := conntest.Bytes(1, 3<<20), make(chan error, 1)
		go func() { sent <- send(client, data) }()

		for _, part := range [][]byte{data[:100], data[100 : 1<<20]} {
			time.Sleep(10 * timeout)
			require.Empty(t, sent, "the writer should be waiting")
			conntest.RequireStream(t, io.LimitReader(server, int64(len(part))), part)
		}
		time.Sleep(10 * timeout)
		conntest.RequireStream(t, server, data[1<<20:])
		require.NoError(t, <-sent)
	})
}

// A queue pair that took its timers from the administrator would try for 17 s.
func TestALongPacketLifetimeDoesNotLoosenTheBound(t *testing.T) {
	const timeout = time.Second
	suggested := qos.Timeout(19)
	for name, timers := range map[string]qos.Timers{
		"derived timers":       {},
		"the suggested timers": {QP: qos.QPTimers{AckTimeout: suggested, Retries: 7}},
	} {
		for load, uses := range loads {
			bubble(t, name+"/"+load, func(t *testing.T) {
				r := pair(t, simfabric.Config{Kind: simfabric.InfiniBand, Rate: 4 * qos.Mbps, Faults: simfabric.Faults{Delay: time.Millisecond, Queue: time.Minute}}, 1)
				s := r.within(timeout)
				s.Dialer.Timers, s.Listen.Timers = timers, timers
				w := busy(t, s, uses)
				info := w.ends[0].Info()
				require.Equal(t, suggested, info.SuggestedAckTimeout)
				require.Greater(t, qos.Timeout(info.Path.InfiniBand.PacketLifetime), timeout)
				require.Equal(t, timers.QP.Retries != 0, len(info.Unapplied) == 1, "%q", info.Unapplied)
				time.Sleep(timeout / 3)
				r.uplink().Cut()
				w.requireLost(t)
			})
		}
	}
}

func TestManyIdleConnectionsAllFailInTime(t *testing.T) {
	onBoth(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.Faults.Delay = 100 * time.Microsecond
		r, idle := pair(t, cfg, 1), make([][2]use, lighter(300))
		for i := range idle {
			idle[i] = loads["idle"]
		}
		w := busy(t, r.within(time.Second), idle...)
		time.Sleep(2 * time.Second)
		r.uplink().Cut()
		w.requireLost(t)
	})
}

func TestDialAndCloseGiveUpInTime(t *testing.T) {
	for way, cut := range cuts {
		t.Run(way, func(t *testing.T) {
			onBoth(t, func(t *testing.T, cfg simfabric.Config) {
				const timeout = time.Second
				r, s := scaled(t, cfg.Kind, timeout)
				l := s.Listener(t)
				client := s.Dial(t, l)
				synctest.Wait()
				cut(r)

				start := time.Now()
				_, err := client.Write([]byte("never acknowledged"))
				require.NoError(t, err)
				require.ErrorIs(t, client.Close(), conn.ErrPeerLost)
				require.LessOrEqual(t, time.Since(start), timeout)

				start = time.Now()
				_, err = s.Dialer.Dial(s.Network, l.Addr().String())
				require.ErrorIs(t, err, conn.ErrUnreachable)
				require.LessOrEqual(t, time.Since(start), timeout)
			})
		})
	}
}

// One keepalive vouches for all the connections to a peer, so it cannot be what
// finds one that the peer dropped during an outage which the others survived.
func TestAConnectionThatDiesAloneFailsInTime(t *testing.T) {
	onBoth(t, func(t *testing.T, cfg simfabric.Config) {
		r := pair(t, cfg, 1)
		s := r.streams()
		l := s.Listener(t)
		others := func() {
			for range 20 {
				s.Dial(t, l)
				conntest.Accept(t, l)
			}
		}
		others()
		hasty := s
		hasty.Dialer.FailureTimeout = 100 * time.Millisecond
		hasty.Dial(t, l)
		w := new(crowd)
		w.start(conntest.Accept(t, l), drain)
		others()

		r.uplink().Cut()
		time.AfterFunc(time.Second, r.uplink().Mend)
		w.requireLost(t)
	})
}

// On a slow path, retries that were timed by the round trip alone would be few.
func TestAnOutageOfMostOfThePatienceIsSurvived(t *testing.T) {
	for outage := 450 * time.Millisecond; outage <= 550*time.Millisecond; outage += 20 * time.Millisecond {
		bubble(t, outage.String(), func(t *testing.T) {
			r := pair(t, simfabric.Config{Faults: simfabric.Faults{Delay: 25 * time.Millisecond}}, 1)
			s := r.within(time.Second)
			s.Listen.FailureTimeout = time.Minute
			client, server := s.Pair(t)
			_, err := client.Ping(t.Context())
			require.NoError(t, err)
			r.uplink().Cut()
			time.AfterFunc(outage, r.uplink().Mend)
			exchange(t, client, server, 10)
		})
	}
}
