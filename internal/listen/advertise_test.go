package listen

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// simulated returns a provider for which this host's interfaces are not looked up.
func simulated(network string, addrs ...string) *fakeProvider {
	return newFake(network, provider.Simulated, addrs...)
}

func boundTo(p *fakeProvider, addr string) dial.Attempt {
	return dial.Attempt{Provider: p, Addr: netip.AddrPortFrom(ip(addr), testPort)}
}

func newAdvertiser(a Advertise, bindings ...dial.Attempt) *advertiser {
	return &advertiser{Advertise: a, bindings: func() []dial.Attempt { return bindings }}
}

func TestAdvertisedAddresses(t *testing.T) {
	roce := simulated("roce", "10.0.0.1", "10.0.1.1", "fe80::1%eth0")
	iwarp := simulated("iwarp", "10.0.0.1")
	failed := boundTo(iwarp, "::")
	failed.Err = verbs.ErrNoDevice
	only := []netip.Prefix{netip.MustParsePrefix("10.0.1.0/24"), netip.MustParsePrefix("fe80::/64")}

	for name, tc := range map[string]struct {
		advertiser *advertiser
		want       []string
	}{
		"one address": {
			newAdvertiser(Advertise{}, boundTo(roce, "10.0.1.1"), failed),
			[]string{"10.0.1.1 [roce]"},
		},
		"both families, and two networks on one address": {
			newAdvertiser(Advertise{}, boundTo(roce, "::"), boundTo(iwarp, "::")),
			[]string{"10.0.0.1 [roce iwarp]", "10.0.1.1 [roce]", "fe80::1%eth0 [roce]"},
		},
		"IPv4 alone": {
			newAdvertiser(Advertise{}, boundTo(roce, "0.0.0.0")),
			[]string{"10.0.0.1 [roce]", "10.0.1.1 [roce]"},
		},
		"addresses that no device lists": {
			newAdvertiser(Advertise{}, boundTo(roce, "127.0.0.9"), boundTo(roce, "10.9.9.9")),
			[]string{"127.0.0.9 [roce]"},
		},
		"Only": {
			newAdvertiser(Advertise{Only: only}, boundTo(roce, "::")),
			[]string{"10.0.1.1 [roce]", "fe80::1%eth0 [roce]"},
		},
		"Off": {newAdvertiser(Advertise{Off: true}, boundTo(roce, "::")), nil},
	} {
		var got []string
		for _, a := range tc.advertiser.addresses() {
			got = append(got, fmt.Sprint(a.Addr, a.Networks))
		}
		assert.Equal(t, tc.want, got, name)
	}
}

func TestLabelsAndRatesAreAdvertised(t *testing.T) {
	p := simulated("roce", "10.0.0.1")
	p.device.Interface = "eth0"
	p.device.Rate = 100 * qos.Gbps
	labels := []qos.Label{
		{Kind: "rack", Name: "r1"},
		{Kind: "rack", Name: "r1", Prefix: netip.MustParsePrefix("10.0.0.0/24")},
		{Kind: "rack", Name: "r2", Prefix: netip.MustParsePrefix("10.0.1.0/24")},
		{Kind: "power", Name: "a", Interface: "eth0"},
		{Kind: "power", Name: "b", Interface: "eth1"},
	}
	assert.Equal(t, []probe.Address{{
		Addr:     ip("10.0.0.1"),
		Networks: []string{"roce"},
		Rate:     100 * qos.Gbps,
		Components: []qos.Component{
			{Kind: "rack", Side: qos.Local, Name: "r1", Source: qos.Configured},
			{Kind: "power", Side: qos.Local, Name: "a", Source: qos.Configured},
		},
	}}, newAdvertiser(Advertise{Labels: labels}, boundTo(p, "::")).addresses())
}

func TestProbesShareOneListingOfDevices(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := simulated("roce", "10.0.0.1")
		a := newAdvertiser(Advertise{}, boundTo(p, "10.0.0.1"), boundTo(p, "10.0.0.2"))
		first := a.addresses()
		p.setAddrs("10.0.0.2")
		time.Sleep(addressesLifetime)
		assert.Equal(t, first, a.addresses())
		assert.Equal(t, 1, p.timesListed())

		time.Sleep(time.Nanosecond)
		second := a.addresses()
		require.Len(t, second, 1)
		assert.Equal(t, ip("10.0.0.2"), second[0].Addr)
		assert.Equal(t, ip("10.0.0.1"), first[0].Addr, "a probe may still be reading the first list")
	})
}

func TestValidateAdvertise(t *testing.T) {
	labels := slices.Repeat([]qos.Label{{Kind: "rack", Name: "r1"}}, 33)
	assert.NoError(t, Advertise{Labels: labels[:32]}.Validate())
	assert.EqualError(t, Advertise{Labels: labels}.Validate(), "33 Advertise.Labels are over the limit of 32")

	err := Advertise{Labels: []qos.Label{{Kind: "rack"}}, Only: []netip.Prefix{{}}}.Validate()
	assert.ErrorContains(t, err, "needs a name")
	assert.ErrorContains(t, err, "a prefix in Advertise.Only is invalid")
}

func TestDescriptionKeepsToOnly(t *testing.T) {
	shown, hidden := netip.MustParsePrefix("10.0.0.1/24"), netip.MustParsePrefix("10.9.0.1/24")
	fixesFor := func(p netip.Prefix, table uint32) []verbs.Fix {
		return []verbs.Fix{
			{Kind: verbs.FixRoute, Prefix: p.Masked(), Table: table},
			{Kind: verbs.FixRule, Prefix: p, Table: table},
			{Kind: verbs.FixNeighbour, Prefix: p},
		}
	}
	var d probe.Description
	d.Fixes = slices.Concat(fixesFor(hidden, 1), fixesFor(shown, 2))
	d.Seen.Subnets = []netip.Prefix{hidden.Masked(), shown.Masked()}
	Advertise{Only: []netip.Prefix{shown.Masked()}}.withhold(&d)
	assert.Equal(t, fixesFor(shown, 2), d.Fixes)
	assert.Equal(t, []netip.Prefix{shown.Masked()}, d.Seen.Subnets)
}
