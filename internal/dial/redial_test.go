package dial_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func noExtension() stream.Extension { return stream.Extension{} }

// through returns path with one component.
func through(path provider.Path, kind qos.Domains, name string) provider.Path {
	path.Components = []qos.Component{{Kind: kind, Side: qos.Local, Name: name}}
	return path
}

func TestReplan(t *testing.T) {
	p := newFake(fails(errNoListener))
	kept := through(p.path("kept"), qos.Port, "eth0")
	lost := through(p.path("lost"), qos.Port, "eth1")
	spare := through(p.path("spare"), qos.Port, "eth2")
	onKeptPort := through(p.path("alias"), qos.Port, "eth0")
	onKeptCard := through(p.path("adapter"), qos.Device, "card")
	kept.Components = append(kept.Components, onKeptCard.Components...)
	ruledOut := (&fakeProvider{network: "ib"}).path("other")
	updated := lost
	updated.Notes = []string{"measured again"}

	for name, tc := range map[string]struct {
		offered []provider.Path
		want    provider.Path
	}{
		"the route is still offered": {[]provider.Path{spare, updated}, updated},
		"another route is offered":   {[]provider.Path{kept, spare}, spare},
		"only the last may be used":  {[]provider.Path{{}, ruledOut, onKeptPort, spare}, spare},
		"another kind is shared":     {[]provider.Path{onKeptCard}, onKeptCard},
		"none may be used":           {[]provider.Path{kept, onKeptPort}, lost},
	} {
		t.Run(name, func(t *testing.T) {
			d := newFakeDial(connects)
			d.Network = "roce"
			first := dial.PathPlan{Paths: []provider.Path{kept, lost}, Together: true, Survive: qos.Port}
			requests := answerWith(&d.Config, first, planOf(tc.offered...))
			r, err := dial.NewRedialer(t.Context(), d.Config)
			require.NoError(t, err)

			r.Replan(t.Context(), 1)
			assert.True(t, (*requests)[1].Redial)
			_, err = r.Dial(t.Context(), 1, time.Minute, noExtension)
			require.ErrorIs(t, err, errNoListener)
			tries := p.tried()
			assert.Equal(t, tc.want, tries[len(tries)-1].path)
			assert.Equal(t, []provider.Path{kept, lost}, first.Paths, "the caller's plan was changed")
		})
	}
}

func TestReplanLetsSomePathsOfASetShareAPort(t *testing.T) {
	p := newFake(fails(errNoListener))
	on := func(name, port string) provider.Path { return through(p.path(name), qos.Port, port) }
	d := newFakeDial(connects)
	d.Network = "roce"
	first := dial.PathPlan{Paths: []provider.Path{on("a", "eth0"), on("b", "eth1"), on("lost", "eth1")}, Together: true, Survive: qos.Port}
	answerWith(&d.Config, first, planOf(on("a", "eth0"), on("b", "eth1"), on("new", "eth1")))
	r, err := dial.NewRedialer(t.Context(), d.Config)
	require.NoError(t, err)

	r.Replan(t.Context(), 2)
	_, err = r.Dial(t.Context(), 2, time.Minute, noExtension)
	require.ErrorIs(t, err, errNoListener)
	assert.Equal(t, on("new", "eth1"), p.tried()[0].path)
}

func TestReplanWaitsForHalfOfTheFailureTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(connects)
		d.Paths = func(ctx context.Context, req dial.PathRequest) (dial.PathPlan, error) {
			if req.Redial {
				<-ctx.Done()
			}
			return planOf(d.fakes[0].path("a")), ctx.Err()
		}
		r, err := dial.NewRedialer(t.Context(), d.Config)
		require.NoError(t, err)
		start := time.Now()
		r.Replan(t.Context(), 0)
		assert.Equal(t, qos.DefaultFailureTimeout/2, time.Since(start))
	})
}

func TestAFailedRedialIsReportedUnlessItWasCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(hangs)
		answerWith(&d.Config, planOf(d.fakes[0].path("a")))
		r, err := dial.NewRedialer(t.Context(), d.Config)
		require.NoError(t, err)

		_, err = r.Dial(t.Context(), 0, 2*time.Second, noExtension)
		assert.ErrorContains(t, err, "no answer within 2s")
		reported := slices.Clone(d.trace.failed)
		assert.Equal(t, []dial.Attempt{{Provider: d.fakes[0], Addr: peer, Err: err}}, reported)

		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		_, err = r.Dial(ctx, 0, 2*time.Second, noExtension)
		assert.ErrorIs(t, err, context.Canceled)
		assert.Equal(t, reported, d.trace.failed)
	})
}
