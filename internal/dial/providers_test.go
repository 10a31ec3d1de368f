package dial_test

import (
	"errors"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

func mixedProviders() []provider.Provider {
	return []provider.Provider{
		&fakeProvider{network: "roce", backend: provider.Adapter},
		&fakeProvider{network: "iwarp", backend: provider.Software},
		&fakeProvider{network: "roce", backend: provider.Software},
	}
}

func TestFilterKeepsTheGivenOrder(t *testing.T) {
	for filter, want := range map[dial.Filter][]string{
		{Network: "rdma"}: {"roce/adapter", "iwarp/software", "roce/software"},
		{Network: "roce"}: {"roce/adapter", "roce/software"},

		{Network: "rdma", Backend: provider.Software}: {"iwarp/software", "roce/software"},
		{Network: "roce", Backend: provider.Adapter}:  {"roce/adapter"},
	} {
		selected, err := filter.Select(mixedProviders())
		require.NoError(t, err)
		var names []string
		for _, p := range selected {
			names = append(names, verbs.Name(p))
		}
		assert.Equal(t, want, names, filter)
	}
}

func TestFilterNamesTheSettingThatLeavesNoProvider(t *testing.T) {
	_, err := dial.Filter{Network: "ib"}.Select(mixedProviders())
	assert.ErrorIs(t, err, verbs.ErrNoDevice)
	assert.EqualError(t, err, `no RDMA device: none of the providers given serves network "ib"`)

	_, err = dial.Filter{Network: "iwarp", Backend: provider.Adapter}.Select(mixedProviders())
	assert.ErrorIs(t, err, verbs.ErrNoDevice)
	assert.EqualError(t, err, `no RDMA device: no provider of network "iwarp" has the back end "adapter"`)
}

func TestFilterRefusesAnUnknownNetwork(t *testing.T) {
	filter := dial.Filter{Network: "udp"}
	assert.Equal(t, net.UnknownNetworkError("udp"), filter.Validate())

	_, err := filter.Select(mixedProviders())
	assert.EqualError(t, err, "unknown network udp (want rdma, ib, roce, iwarp or shm)")
	_, ok := errors.AsType[net.UnknownNetworkError](err)
	assert.True(t, ok)
}

func TestFilterRefusesAForeignProvider(t *testing.T) {
	type foreign struct{ provider.Provider }
	given := append(mixedProviders(), foreign{})
	filter := dial.Filter{Network: "roce"}

	_, index := filter.Apply(given)
	assert.Equal(t, 3, index)
	_, err := filter.Select(given)
	assert.EqualError(t, err, "Providers[3] is a dial_test.foreign, which no provider package returned")
}
