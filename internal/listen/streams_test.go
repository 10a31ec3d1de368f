package listen

import (
	"context"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// An accepted is what a StreamListener passed to its wrap function.
type accepted struct {
	dial.Conn
	options verbs.Options
}

func wrapStream(c dial.Conn, o dial.Outcome) accepted { return accepted{c, o.Options} }

func (a accepted) Abort() {
	if a.Multi != nil {
		a.Multi.Abort()
	} else {
		a.Single.Abort()
	}
}

// streams listens until the test ends.
func (r *rig) streams(t *testing.T) *StreamListener[accepted] {
	t.Helper()
	l, err := Streams(r.Config, wrapStream)
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

// tryDial makes one attempt at a stream, which is aborted when the test ends.
func (r *rig) tryDial(t *testing.T, cfg stream.Config) (*stream.Conn, error) {
	s, err := stream.Dial(t.Context(), providerOf(r.client), r.path(t, 0), cfg)
	if err == nil {
		t.Cleanup(s.Abort)
	}
	return s, err
}

func (r *rig) dial(t *testing.T, cfg stream.Config) *stream.Conn {
	t.Helper()
	s, err := r.tryDial(t, cfg)
	require.NoError(t, err)
	return s
}

// accept returns l's next connection, which is aborted when the test ends.
func accept(t *testing.T, l *StreamListener[accepted]) accepted {
	t.Helper()
	require.NoError(t, l.SetDeadline(time.Now().Add(time.Minute)))
	c, err := l.Accept()
	require.NoError(t, err)
	t.Cleanup(c.Abort)
	return c
}

// requireNoneWaiting checks that l has nothing to accept for a while.
func requireNoneWaiting(t *testing.T, l *StreamListener[accepted], wait time.Duration) {
	t.Helper()
	require.NoError(t, l.SetDeadline(time.Now().Add(wait)))
	_, err := l.Accept()
	require.Equal(t, os.ErrDeadlineExceeded, err)
}

func TestAStreamFollowsTheDialersClassByDefault(t *testing.T) {
	for own, want := range map[qos.Class]qos.Class{qos.DefaultClass: qos.LowLatency, qos.Bulk: qos.Bulk} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, 1)
			r.Options.Class = own
			l := r.streams(t)
			assert.Equal(t, wildcard, l.Addr())
			client := r.dial(t, stream.Config{Options: verbs.Options{Class: qos.LowLatency}})
			server := accept(t, l)
			assert.Equal(t, client.Info().Local, server.Single.Info().Remote)
			assert.Equal(t, want.DSCP(), server.options.Class.DSCP())
		})
	}
}

func TestAFullBacklogRefusesStreamsButNotProbes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.Backlog = 1
		l := r.streams(t)
		r.dial(t, stream.Config{})
		_, err := r.tryDial(t, stream.Config{})
		assert.ErrorIs(t, stream.Refused(err), stream.ErrBacklog)
		assert.True(t, verbs.Retryable(err))
		assert.Equal(t, []error{verbs.AtStage(verbs.StageAccept, stream.ErrBacklog)}, r.trace.failures())

		c, err := r.probe(t)
		require.NoError(t, err)
		c.Close()

		accept(t, l)
		r.dial(t, stream.Config{})
	})
}

func TestSubflowsTakeNoPlaceInTheBacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 2)
		r.Backlog = 1
		l := r.streams(t)
		plan := dial.PathPlan{Paths: []provider.Path{r.path(t, 0), r.path(t, 1)}, Together: true, Survive: qos.Port}
		cfg := r.dialConfig()
		cfg.Paths = func(context.Context, dial.PathRequest) (dial.PathPlan, error) { return plan, nil }
		client, _, err := dial.Stream(t.Context(), cfg)
		require.NoError(t, err)
		defer client.Multi.Abort()

		server := accept(t, l)
		requireNoneWaiting(t, l, time.Second)
		assert.True(t, server.Multi.Status().Redundant)
	})
}

func TestARacingStreamIsAcceptedOnceCommitted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		l := r.streams(t)
		racing := r.dial(t, stream.Config{Racing: true})
		requireNoneWaiting(t, l, time.Second)

		// Its handshake holds up no other.
		other := r.dial(t, stream.Config{})
		assert.Equal(t, other.Info().Local, accept(t, l).Single.Info().Remote)

		require.NoError(t, racing.Commit())
		assert.Equal(t, racing.Info().Local, accept(t, l).Single.Info().Remote)
	})
}

func TestUnfinishedHandshakesGiveUpTheirPlaces(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.Backlog = 1
		r.Options.FailureTimeout = time.Second
		l := r.streams(t)

		// The dialer stops answering before it can commit its attempt.
		r.dial(t, stream.Config{Racing: true})
		time.Sleep(10 * time.Millisecond)
		link := r.client.Port(0).Link()
		link.Cut()
		requireNoneWaiting(t, l, time.Minute)
		require.Len(t, r.trace.failures(), 1)
		require.ErrorIs(t, r.trace.failures()[0], verbs.ErrPeerLost)

		link.Mend()
		r.dial(t, stream.Config{})
		accept(t, l)
	})
}

func TestRequestsThatAreNotStreamsAreRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.Backlog = 1
		l := r.streams(t)

		// This has the mark of a probe, but not its tag.
		_, err := r.tryDial(t, stream.Config{Probe: true})
		assert.Equal(t, verbs.ErrProtocol, stream.Refused(err))

		qp, err := providerOf(r.client).NewQP(t.Context(), r.path(t, 0), verbs.QPConfig{SendDepth: 1, RecvDepth: 1})
		require.NoError(t, err)
		defer qp.Close()
		_, err = qp.Connect(t.Context(), verbs.Params{PrivateData: []byte("another protocol")})
		assert.Equal(t, verbs.ErrProtocol, stream.Refused(err))

		assert.Len(t, r.trace.failures(), 2)
		requireNoneWaiting(t, l, time.Second)
		r.dial(t, stream.Config{})
	})
}

func TestCloseAbortsWhatHasNotBeenAccepted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		l := r.streams(t)
		kept := r.dial(t, stream.Config{})
		accept(t, l)
		queued := r.dial(t, stream.Config{})
		inHandshake := r.dial(t, stream.Config{Racing: true})
		time.Sleep(10 * time.Millisecond)

		start := time.Now()
		require.NoError(t, l.Close())
		assert.Zero(t, time.Since(start), "Close waited for a peer")
		assert.Equal(t, net.ErrClosed, l.Close())
		for _, s := range []*stream.Conn{queued, inHandshake} {
			_, err := s.Read(make([]byte, 1))
			assert.ErrorIs(t, err, verbs.ErrPeerLost)
		}
		_, err := kept.Ping(t.Context())
		assert.NoError(t, err)
	})
}

func TestAHandshakeThatCompletesDuringCloseIsAborted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		l, err := Streams(r.Config, func(c dial.Conn, o dial.Outcome) accepted {
			time.Sleep(time.Minute)
			return accepted{c, o.Options}
		})
		require.NoError(t, err)
		client := r.dial(t, stream.Config{})
		time.Sleep(time.Second)
		require.NoError(t, l.Close())
		_, err = client.Read(make([]byte, 1))
		assert.ErrorIs(t, err, verbs.ErrPeerLost)
	})
}

func TestListenerOutlivesItsOnlyDevice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.Addr = r.path(t, 0).Remote
		l := r.streams(t)
		device := r.server.Port(0).Device()
		device.Remove()
		requireNoneWaiting(t, l, time.Minute)
		require.Empty(t, served(l.Bindings()))

		device.Restore()
		time.Sleep(time.Second)
		r.dial(t, stream.Config{})
		accept(t, l)
	})
}

func TestACProgramWaitsBrieflyForAPlace(t *testing.T) {
	// This is the request of an rsockets client, which has no extensions and does not retry.
	hello := make([]byte, 56)
	copy(hello, []byte{1, 0, 0, 32})
	hello[23], hello[38] = 8, 64
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1)
		r.Backlog = 1
		l := r.streams(t)
		r.dial(t, stream.Config{})
		assert.Equal(t, stream.ErrBacklog, stream.Refused(<-r.request(t, hello)))

		result := r.request(t, hello)
		accept(t, l)
		assert.NoError(t, <-result)
	})
}
