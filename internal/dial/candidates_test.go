package dial_test

import (
	"context"
	"errors"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestEachProviderTriesEveryAddressBeforeTheNext(t *testing.T) {
	d := newFakeDial(fails(errNoListener), fails(errNoListener))
	d.fakes[1].network = "iwarp"
	d.Address = "storage.test.:9"
	d.Resolver = nameServer(2).Resolver()
	r := d.inTurn(t.Context())

	var order []string
	for _, a := range d.trace.failed {
		order = append(order, a.Provider.Network()+" "+a.Addr.String())
	}
	assert.Equal(t, []string{"roce 127.0.0.2:9", "roce 127.0.0.3:9", "iwarp 127.0.0.2:9", "iwarp 127.0.0.3:9"}, order)
	assert.Equal(t, dial.Outcome{Remote: netip.MustParseAddrPort("127.0.0.2:9")}, r.Outcome)
}

func TestSourceChoosesTheAddressFamily(t *testing.T) {
	d := newFakeDial(connects)
	d.Address = ":9"
	d.Source = netip.IPv6Loopback()
	r := d.race(t.Context())
	require.NoError(t, r.err)
	assert.Empty(t, r.Others)
	path := d.fakes[0].tried()[0].path
	assert.Equal(t, d.Source, path.Local)
	assert.Equal(t, "[::1]:9", path.Remote.String())

	d.Address = "10.0.0.1:9"
	assert.EqualError(t, d.race(t.Context()).err, `"10.0.0.1:9" has no address of the same family as Source ::1`)
}

func TestNothingIsTriedOnceTheContextHasEnded(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	d := newFakeDial(connects)
	assert.Equal(t, &dial.ContextError{Err: context.Canceled}, d.race(ctx).err)
	assert.Empty(t, d.fakes[0].tried())
}

func TestPathsIsToldTheSettings(t *testing.T) {
	d := newFakeDial(connects, connects)
	d.fakes[0].network = "iwarp"
	d.Network = "roce"
	d.Address = "storage.test.:9"
	d.Source = netip.MustParseAddr("10.1.0.1")
	names := nameServer(1)
	d.Resolver = names.Resolver()
	d.Options.Class = qos.Bulk
	requests := answerWith(&d.Config, planOf(d.fakes[1].path("a")))
	require.NoError(t, d.race(t.Context()).err)

	assert.Equal(t, []dial.PathRequest{{
		Network:        "roce",
		Address:        "storage.test.:9",
		Providers:      []provider.Provider{d.fakes[1]},
		Source:         d.Source,
		Resolver:       d.Resolver,
		Class:          qos.Bulk,
		FailureTimeout: qos.DefaultFailureTimeout,
	}}, *requests)
	assert.Equal(t, []verbs.Stage{verbs.StagePaths}, d.trace.stages)
	assert.Zero(t, names.Queries.Load(), "looking up the name is left to Paths")
}

func TestThePlanSetsThePathClassAndRate(t *testing.T) {
	for planned, want := range map[qos.Class]qos.Class{qos.DefaultClass: qos.Bulk, qos.LowLatency: qos.LowLatency} {
		d := newFakeDial(connects)
		d.Options.Class = qos.Bulk
		path := d.fakes[0].path("mlx5_1")
		answerWith(&d.Config, dial.PathPlan{Paths: []provider.Path{path}, Class: planned, ServiceRate: qos.Gbps})
		r := d.race(t.Context())
		require.NoError(t, r.err)

		tried := d.fakes[0].tried()[0]
		assert.Equal(t, path, tried.path)
		assert.Equal(t, want, tried.options.Class)
		assert.Equal(t, want, r.Options.Class)
		assert.Equal(t, qos.Gbps, r.ServiceRate)
	}
}

func TestUnusablePlans(t *testing.T) {
	admitted := newFake(connects).path("a")
	ruledOut := (&fakeProvider{network: "ib", backend: provider.Adapter}).path("b")
	for want, plan := range map[string]dial.PathPlan{
		"peer unreachable: Paths gave no path":                           planOf(),
		"path 1 has no provider":                                         planOf(admitted, provider.Path{}),
		"path 0 uses ib/adapter, which the network or Backend rules out": planOf(ruledOut, admitted),
	} {
		d := newFakeDial(connects)
		d.Network = "roce"
		answerWith(&d.Config, plan)
		assert.EqualError(t, d.race(t.Context()).err, string(verbs.StagePaths)+": "+want)
	}
}

func TestErrorOfPaths(t *testing.T) {
	errNoPath := errors.New("no path is fast enough")
	d := newFakeDial(connects)
	d.Paths = func(context.Context, dial.PathRequest) (dial.PathPlan, error) { return dial.PathPlan{}, errNoPath }
	assert.Equal(t, &verbs.StageError{Stage: verbs.StagePaths, Err: errNoPath}, d.race(t.Context()).err)

	// If the context ended meanwhile, that is taken to be the cause.
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	d.Paths = func(context.Context, dial.PathRequest) (dial.PathPlan, error) {
		cancel()
		return dial.PathPlan{}, errNoPath
	}
	assert.Equal(t, &dial.ContextError{Err: context.Canceled}, d.race(ctx).err)
}
