package closing

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	ms      = time.Millisecond
	timeout = 10 * time.Second
	never   = time.Hour
)

// A peer describes what a connection learns, in times from the start of Close.
type peer struct {
	unproven  int64
	silence   time.Duration // how long the data has waited when Close begins
	roundTrip time.Duration
	acks      []time.Duration // the transport's acks
	drained   time.Duration   // when the transport has delivered everything
	progress  []time.Duration // the peer's own confirmations
	proven    time.Duration
	done      time.Duration
	starved   bool
	adapter   bool // it times neither round trips nor acks
}

// A fakeConn plays a peer.
type fakeConn struct {
	peer
	start time.Time
	// pause makes the first Wait that blocks return late, and learn nothing meanwhile.
	pause    time.Duration
	released atomic.Int32
}

func newConn(p peer) *fakeConn { return &fakeConn{peer: p, start: time.Now()} }

func (c *fakeConn) Release() { c.released.Add(1) }

func (c *fakeConn) Wait(limit time.Duration) Status {
	if limit > 0 && c.pause > 0 {
		s := c.status()
		time.Sleep(c.pause)
		c.pause = 0
		return s
	}
	time.Sleep(min(limit, c.done-time.Since(c.start)))
	return c.status()
}

func (c *fakeConn) status() Status {
	now := time.Since(c.start)
	s := Status{Done: now >= c.done, Since: c.start.Add(-c.silence)}
	if now < c.proven {
		s.Unproven = c.unproven
	}
	s.Delivery = verbs.Delivery{RoundTrip: max(c.roundTrip, ms), Pending: now < c.drained, SinceAck: now + c.silence}
	s.Delivery.Starved = c.starved
	for _, at := range c.acks {
		if at <= now {
			s.Delivery.Acked++
			s.Delivery.SinceAck = now - at
		}
	}
	if c.adapter {
		s.Delivery.RoundTrip, s.Delivery.SinceAck = 0, now
	}
	for _, at := range c.progress {
		if at <= now {
			s.Progress++
			s.Since = c.start.Add(at)
		}
	}
	return s
}

// every returns the multiples of step up to last.
func every(step, last time.Duration) (times []time.Duration) {
	for at := step; at <= last; at += step {
		times = append(times, at)
	}
	return times
}

func at(times ...time.Duration) []time.Duration { return times }

// silent returns a peer that never confirms its data.
func silent(unproven int64, silence, drained time.Duration, acks ...time.Duration) peer {
	return peer{unproven: unproven, silence: silence, drained: drained, acks: acks, proven: never, done: never}
}

// finishing returns p changed to confirm everything at the given time.
func (p peer) finishing(at time.Duration) peer {
	p.drained, p.proven, p.done = min(p.drained, at), at, at
	return p
}

func TestFinish(t *testing.T) {
	reading, writing := Options{InterruptedRead: true}, Options{InterruptedWrite: true}
	slowLink := silent(1<<20, 5*time.Second, never, append(at(-10*ms), every(200*ms, 30*time.Second)...)...)
	distant := silent(200, 300*ms, never)
	distant.roundTrip = 300 * ms
	starved := silent(200, time.Second, never).finishing(3 * timeout)
	starved.starved = true
	adapter := silent(200, 300*ms, never)
	adapter.adapter = true
	heardOnce := silent(200, 100*ms, 0)
	heardOnce.progress = at(20 * ms)

	for name, test := range map[string]struct {
		peer    peer
		options Options
		wantErr error
		want    time.Duration
	}{
		"idle":                {peer{done: never}, reading, nil, 0},
		"the end is awaited":  {peer{unproven: 9, proven: 20 * ms, done: 500 * ms}, Options{}, nil, 500 * ms},
		"the end is lost":     {peer{unproven: 9, proven: 20 * ms, done: never}, Options{}, nil, lossGrace},
		"silent":              {silent(200, time.Second, never), Options{}, verbs.ErrPeerLost, timeout},
		"slow link":           {slowLink.finishing(30 * time.Second), Options{}, nil, 30 * time.Second},
		"slow link, reading":  {slowLink.finishing(30 * time.Second), reading, nil, 30 * time.Second},
		"slow link, then cut": {slowLink, Options{}, verbs.ErrPeerLost, 30*time.Second + timeout},
		"slow link, writing":  {slowLink, writing, ErrUnproven, 0},
		"starved":             {starved, Options{}, nil, 3 * timeout},
		"starved, reading":    {starved, reading, ErrUnproven, 0},
		"keepalives acked by a stopped peer's kernel": {
			silent(200, 0, ms, every(time.Second, time.Minute)...), Options{}, verbs.ErrPeerLost, timeout},

		"timeout of 300 ms, cut off": {silent(200, 300*ms, never), reading, ErrUnproven, 0},
		"timeout of 100 ms, cut off": {silent(200, 100*ms, never), reading, ErrUnproven, 150 * ms},
		"timeout of 100 ms, stopped": {silent(200, 100*ms, 40*ms, 40*ms), reading, ErrUnproven, 150 * ms},
		"timeout under TLS, stopped": {silent(224, 300*ms, 40*ms, 0, 40*ms), reading, ErrUnproven, 40 * ms},
		"only TLS's alert, stopped":  {silent(24, 0, 40*ms, 0, 40*ms), reading, ErrUnproven, cancelGrace},
		"timeout on an adapter":      {adapter, reading, ErrUnproven, 0},
		"timeout, far away":          {distant, reading, ErrUnproven, 900 * ms},
		"write, close, cut off":      {silent(1000, 0, never), reading, ErrUnproven, lossGrace},
		"write, close, three losses": {silent(1000, 0, never).finishing(1500 * ms), reading, nil, 1500 * ms},
		"heard, then a long stall":   {heardOnce.finishing(5 * time.Second), reading, nil, 5 * time.Second},
		"acked, then a long stall": {
			silent(200, 100*ms, never, 20*ms).finishing(5 * time.Second), reading, nil, 5 * time.Second},
		"the proof trails the last ack": {
			silent(9000, 100*ms, 300*ms, 100*ms, 300*ms).finishing(500 * ms), reading, nil, 500 * ms},

		"linger": {
			slowLink, Options{InterruptedWrite: true, Patient: true, Linger: time.Second}, ErrLingerExpired, time.Second},
		"holding memory": {slowLink, Options{InterruptedWrite: true, HoldsMemory: true}, errHoldsMemory, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := newConn(test.peer)
				err := Finish(c, timeout, test.options)
				took := time.Since(c.start)
				require.NoError(t, Wait(t.Context()))

				require.ErrorIs(t, err, test.wantErr)
				require.GreaterOrEqual(t, took, test.want)
				precision := maxCheck
				if test.want > lossGrace {
					precision = slowCheck
				}
				require.LessOrEqual(t, took, test.want+precision)
				require.EqualValues(t, 1, c.released.Load())
			})
		})
	}
}

func TestASeriesOfAlertsSharesOneGrace(t *testing.T) {
	stopped := silent(24, 0, 0)
	alert := Options{InterruptedRead: true, DeadlineExpired: true}
	for name, test := range map[string]struct {
		peer    peer
		options Options
		gap     time.Duration
		want    time.Duration
	}{
		"stopped":        {stopped, alert, 0, cancelGrace},
		"healthy":        {stopped.finishing(100 * ms), alert, 0, cancelGrace},
		"with pauses":    {stopped, alert, time.Second, 5 * cancelGrace},
		"with some data": {silent(47, 0, 0), alert, 0, 5 * cancelGrace},
		"not under TLS":  {stopped, Options{InterruptedRead: true}, 0, 5 * cancelGrace},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var waited time.Duration
				for range 5 {
					time.Sleep(test.gap)
					c := newConn(test.peer)
					err := Finish(c, time.Second, test.options)
					require.Equal(t, c.status().Unproven == 0, err == nil, "%v", err)
					waited += time.Since(c.start)
				}
				require.InDelta(t, test.want, waited, float64(5*maxCheck))
				require.NoError(t, Wait(t.Context()))
			})
		})
	}
}

func TestAPauseOfThisProcessIsNotThePeersSilence(t *testing.T) {
	for _, o := range []Options{{}, {InterruptedRead: true}} {
		synctest.Test(t, func(t *testing.T) {
			c := newConn(silent(200, 100*ms, never).finishing(time.Minute + ms))
			c.pause = time.Minute
			require.NoError(t, Finish(c, timeout, o))
		})
	}
}

func TestDeliveryGoesOnInTheBackground(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		before := ReadStats()
		cutOff := silent(200, time.Second, never)
		late, lost := newConn(cutOff.finishing(time.Second)), newConn(cutOff)
		require.ErrorIs(t, Finish(late, timeout, Options{InterruptedRead: true}), ErrUnproven)
		require.ErrorIs(t, Finish(lost, timeout, Options{InterruptedRead: true}), ErrUnproven)
		require.Equal(t, Stats{Lingering: 2, Abandoned: before.Abandoned}, ReadStats())
		require.Zero(t, late.released.Load())

		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		require.ErrorIs(t, Wait(ctx), context.DeadlineExceeded)
		require.Equal(t, Stats{Lingering: 1, Abandoned: before.Abandoned}, ReadStats())

		require.NoError(t, Wait(t.Context()))
		require.Equal(t, Stats{Abandoned: before.Abandoned + 1}, ReadStats())
	})
}

func TestWhatLingersIsBounded(t *testing.T) {
	const short = 100 * ms
	cancel := func(unproven int64) (*fakeConn, error) {
		c := newConn(silent(unproven, time.Second, never))
		return c, Finish(c, short, Options{InterruptedRead: true})
	}
	synctest.Test(t, func(t *testing.T) {
		_, err := cancel(MaxLingeringBytes)
		require.ErrorIs(t, err, ErrUnproven)
		c, err := cancel(1)
		require.ErrorIs(t, err, errTooMany)
		require.EqualValues(t, 1, c.released.Load())
		require.NoError(t, Wait(t.Context()))

		for range MaxLingering {
			_, err = cancel(0)
			require.NoError(t, err)
		}
		require.EqualValues(t, maxLingeringEnds, ReadStats().Lingering)
		results := make(chan error)
		for range MaxLingering {
			go func() {
				_, err := cancel(1)
				results <- err
			}()
		}
		admitted := 0
		for range MaxLingering {
			if <-results == ErrUnproven {
				admitted++
			}
		}
		require.Equal(t, MaxLingering-maxLingeringEnds, admitted)
		require.NoError(t, Wait(t.Context()))
	})
}
