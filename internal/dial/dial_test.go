package dial_test

import (
	"context"
	"errors"
	"io"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// distinctCopies returns n providers that all use p. None has won a dial.
func distinctCopies(p verbs.Provider, n int) []provider.Provider {
	var copies []provider.Provider
	for range n {
		copies = append(copies, &struct{ verbs.Provider }{p})
	}
	return copies
}

func TestLosersOfTheRaceAreNeverAccepted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const dials = 20
		d := newFabricDial(t, 1)
		l := d.listen(t)
		for i := range dials {
			// The attempts overlap by a different part of the handshake each time.
			d.Providers = distinctCopies(simtest.Provider(d.A), 3)
			d.FallbackDelay = 1 + time.Duration(i)*200*time.Microsecond
			c, _, err := dial.Stream(t.Context(), d.Config)
			require.NoError(t, err)
			_, err = c.Single.Write([]byte{byte(i)})
			require.NoError(t, err)
			require.NoError(t, c.Single.Close())

			server, err := l.Accept()
			require.NoError(t, err)
			conntest.RequireStream(t, server, []byte{byte(i)})
		}
		require.NoError(t, l.SetDeadline(time.Now().Add(time.Minute)))
		_, err := l.Accept()
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.Greater(t, d.Stats().ConnectRequests, 2*dials, "the attempts did not race")
		require.Zero(t, d.A.Port(0).Device().QueuePairs())
		require.Zero(t, d.B.Port(0).Device().QueuePairs())
	})
}

// A slowProvider's Connect returns a second after the handshake has completed.
type slowProvider struct{ verbs.Provider }

func (p *slowProvider) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	qp, err := p.Provider.NewQP(ctx, path, cfg)
	return slowQP{qp}, err
}

type slowQP struct{ verbs.ActiveQP }

func (q slowQP) Connect(ctx context.Context, params verbs.Params) (verbs.Params, error) {
	reply, err := q.ActiveQP.Connect(ctx, params)
	time.Sleep(time.Second)
	return reply, err
}

func TestALoserThatCompletedItsHandshakeIsNotAccepted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFabricDial(t, 1)
		l := d.listen(t)
		d.Providers = []provider.Provider{&slowProvider{simtest.Provider(d.A)}, simtest.Provider(d.A)}
		c, _, err := dial.Stream(t.Context(), d.Config)
		require.NoError(t, err)
		use(t, c)
		_, err = l.Accept()
		require.NoError(t, err)

		require.NoError(t, l.SetDeadline(time.Now().Add(time.Minute)))
		_, err = l.Accept()
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.Equal(t, 1, d.B.Port(0).Device().QueuePairs())
	})
}

func TestWinnerIsAcceptedThoughItNeverWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFabricDial(t, 1)
		l := d.listen(t)
		d.Providers = distinctCopies(simtest.Provider(d.A), 2)
		c, _, err := dial.Stream(t.Context(), d.Config)
		require.NoError(t, err)
		client := use(t, c)

		server, err := l.Accept()
		require.NoError(t, err)
		require.NoError(t, server.Close())
		_, err = client.Read(make([]byte, 1))
		require.Equal(t, io.EOF, err)
	})
}

func TestFellBackMeansThatAnAdapterWasTried(t *testing.T) {
	for name, tc := range map[string]struct {
		first  behaviour
		second provider.Backend
		want   bool
	}{
		"software after a refusal":  {fails(errNoListener), provider.Software, true},
		"software after no answer":  {hangs, provider.Software, true},
		"software after no device":  {fails(verbs.ErrNoDevice), provider.Software, false},
		"an unusable device":        {fails(verbs.Unusable(verbs.ErrNoDevice)), provider.Software, true},
		"a second adapter connects": {fails(errNoListener), provider.Adapter, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			d := newFakeDial(tc.first, connects)
			d.fakes[0].backend = provider.Adapter
			d.fakes[1].backend = tc.second
			r := d.race(t.Context())
			require.Equal(t, 1, r.winner, name)
			assert.Equal(t, tc.want, r.FellBack, name)
			time.Sleep(time.Minute) // an adapter's attempt carries on
		})
	}
}

func TestStalePathsArePlannedOnceMore(t *testing.T) {
	d := newFakeDial(fails(verbs.ErrStalePath), connects)
	stale, fresh := planOf(d.fakes[0].path("a")), planOf(d.fakes[1].path("b"))

	stale.Class = qos.Bulk
	requests := answerWith(&d.Config, stale, fresh)
	r := d.race(t.Context())
	assert.Equal(t, 1, r.winner)
	assert.Empty(t, r.Others)
	require.Len(t, *requests, 2)
	assert.False(t, (*requests)[0].Redial)
	assert.True(t, (*requests)[1].Redial)
	assert.Equal(t, qos.DefaultClass, (*requests)[1].Class, "the stale plan's class was asked for")
	assert.Equal(t, qos.DefaultClass, r.Options.Class)

	requests = answerWith(&d.Config, stale, stale, fresh)
	assert.ErrorIs(t, d.race(t.Context()).err, verbs.ErrStalePath)
	assert.Len(t, *requests, 2)

	answerWith(&d.Config, stale, planOf())
	r = d.race(t.Context())
	assert.ErrorContains(t, r.err, "Paths gave no path")
	assert.Equal(t, peer, r.Remote, "the first plan's address is still known")
}

func TestInTurnRefusesAPlanThatNeedsSeveralPaths(t *testing.T) {
	d := newFakeDial(connects)
	paths := []provider.Path{d.fakes[0].path("a"), d.fakes[0].path("b")}
	for _, plan := range []dial.PathPlan{{Paths: paths, Together: true}, {Paths: paths, Survive: qos.Port}} {
		answerWith(&d.Config, plan)
		err := d.inTurn(t.Context()).err
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "dial one endpoint on each path")
	}
	assert.Empty(t, d.fakes[0].tried())
}
