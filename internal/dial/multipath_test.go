package dial_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/listen"
	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// newMultipathDial returns a dial over two rails together.
func newMultipathDial(t *testing.T, survive qos.Domains) *fabricDial {
	d := newFabricDial(t, 2)
	paths := []provider.Path{d.path(t, 0), d.path(t, 1)}
	answerWith(&d.Config, dial.PathPlan{Paths: paths, Together: true, Survive: survive})
	return d
}

// listenWithoutMultipath accepts every stream as a plain one, until the test ends.
// The channel gets the streams that the dialer commits.
func (d *fabricDial) listenWithoutMultipath(t *testing.T) <-chan *stream.Conn {
	committed := make(chan *stream.Conn, multipath.MaxPaths)
	b, err := listen.Requests(d.listenConfig(), func(ctx context.Context, _ verbs.Provider, req verbs.Request) {
		hello, err := stream.ParseHello(req.Params().PrivateData)
		assert.NoError(t, err)
		s, err := stream.Accept(ctx, req, hello, stream.Config{})
		if err != nil {
			return // the dialer gave up first
		}
		t.Cleanup(s.Abort)
		if s.AwaitCommit(ctx) == nil {
			committed <- s
		}
	})
	require.NoError(t, err)
	t.Cleanup(b.Close)
	return committed
}

func TestEveryPathJoinsBeforeTheDialReturns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newMultipathDial(t, qos.Port)
		d.listen(t)
		c, outcome, err := dial.Stream(t.Context(), d.Config)
		require.NoError(t, err)
		use(t, c)
		require.NotNil(t, c.Multi)
		assert.True(t, c.Multi.Status().Redundant)
		assert.Empty(t, outcome.Others)
	})
}

func TestAPathThatIsNotNeededJoinsLater(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newMultipathDial(t, "")
		d.listen(t)
		d.A.Port(1).Link().Cut()
		start := time.Now()
		c, _, err := dial.Stream(t.Context(), d.Config)
		require.NoError(t, err)
		use(t, c)
		assert.InDelta(t, 260*ms, time.Since(start), float64(10*ms), "a handshake and one fallback delay")
		assert.False(t, c.Multi.Status().Redundant)

		d.A.Port(1).Link().Mend()
		time.Sleep(time.Minute)
		assert.True(t, c.Multi.Status().Redundant)
	})
}

func TestSurvivingNeedsEveryPath(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newMultipathDial(t, qos.Port)
		d.listen(t)
		d.A.Port(1).Link().Cut()
		start := time.Now()
		_, _, err := dial.Stream(t.Context(), d.Config)
		assert.LessOrEqual(t, time.Since(start), qos.DefaultFailureTimeout)
		assert.ErrorIs(t, err, verbs.ErrUnreachable)
		assert.ErrorContains(t, err, "cannot survive the failure of a port without the path "+d.path(t, 1).String())

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, _, err = dial.Stream(ctx, d.Config)
		assert.Equal(t, &dial.ContextError{Err: context.DeadlineExceeded}, err)

		time.Sleep(time.Minute)
		assert.Zero(t, d.A.Port(0).Device().QueuePairs(), "the path that did connect is still open")
	})
}

func TestAPeerWithoutMultipathGetsOnePath(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newMultipathDial(t, "")
		committed := d.listenWithoutMultipath(t)
		c, outcome, err := dial.Stream(t.Context(), d.Config)
		require.NoError(t, err)
		use(t, c)
		assert.Nil(t, c.Multi)
		assert.Len(t, outcome.Others, 1)
		want := []string{"Paths: only one is used, since the peer cannot use several together"}
		assert.Equal(t, want, outcome.Unapplied)
		time.Sleep(time.Second)
		assert.Len(t, committed, 1)
	})
}

func TestSurvivingNeedsAPeerWithMultipath(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newMultipathDial(t, qos.Port)
		d.listenWithoutMultipath(t)
		_, _, err := dial.Stream(t.Context(), d.Config)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "connect: cannot survive the failure of a port: the peer cannot use several paths")
	})
}

func TestPlansThatCannotBeUsedTogether(t *testing.T) {
	d := newFakeDial(connects)
	paths := slices.Repeat([]provider.Path{d.fakes[0].path("a")}, multipath.MaxPaths+1)
	const noPaths = "cannot survive the failure of a port: Paths gave no paths to use together"
	tooMany := fmt.Sprintf("%d paths are over the limit of %d for one connection", len(paths), multipath.MaxPaths)
	for _, tc := range []struct {
		plan dial.PathPlan
		want string
	}{
		{dial.PathPlan{Paths: paths, Together: true}, tooMany},
		{dial.PathPlan{Paths: paths[:1], Together: true, Survive: qos.Port}, noPaths},
		{dial.PathPlan{Paths: paths[:2], Survive: qos.Port}, noPaths},
	} {
		answerWith(&d.Config, tc.plan)
		_, _, err := dial.Stream(t.Context(), d.Config)
		assert.EqualError(t, err, tc.want)
	}
	assert.Empty(t, d.fakes[0].tried())
}
