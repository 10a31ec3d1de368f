package listen

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

func TestPlanTargets(t *testing.T) {
	const displaced = "no RDMA device that has the address to itself"
	for name, tc := range map[string]struct {
		providers []verbs.Provider
		want      string
		targets   []string
	}{
		"software binds one wildcard": {
			[]verbs.Provider{software("iwarp", "10.0.0.1", "10.0.0.2")}, "::",
			[]string{"iwarp/software ::"},
		},
		"an adapter binds each address once": {
			[]verbs.Provider{adapter("roce", "10.0.0.1", "fd00::1", "10.0.0.1")}, "::",
			[]string{"roce/adapter 10.0.0.1", "roce/adapter fd00::1"},
		},
		"a link-local address needs a zone": {
			[]verbs.Provider{adapter("roce", "fe80::1", "fe80::2%eth0", "169.254.0.1")}, "::",
			[]string{"roce/adapter fe80::2%eth0", "roce/adapter 169.254.0.1"},
		},
		"software leaves an adapter its addresses": {
			[]verbs.Provider{adapter("iwarp", "10.0.0.1"), software("iwarp", "10.0.0.1", "10.0.0.2")}, "::",
			[]string{"iwarp/adapter 10.0.0.1", "iwarp/software 10.0.0.2"},
		},
		"an adapter of another network displaces nothing": {
			[]verbs.Provider{adapter("roce", "10.0.0.1"), software("iwarp", "10.0.0.1")}, "::",
			[]string{"roce/adapter 10.0.0.1", "iwarp/software ::"},
		},
		"an adapter has the only address": {
			[]verbs.Provider{adapter("iwarp", "10.0.0.1", "10.0.0.2"), software("iwarp")}, "10.0.0.1",
			[]string{"iwarp/adapter 10.0.0.1", "iwarp/software 10.0.0.1: " + displaced},
		},
		"software tries an address that no device lists": {
			[]verbs.Provider{adapter("iwarp", "10.0.0.1"), software("iwarp")}, "127.0.0.9",
			[]string{
				"iwarp/adapter 127.0.0.9: no RDMA device has the address 127.0.0.9; those that one has are [10.0.0.1]",
				"iwarp/software 127.0.0.9",
			},
		},
		"no device has any address": {
			[]verbs.Provider{adapter("iwarp")}, "::",
			[]string{"iwarp/adapter ::: no RDMA device has an address in this network namespace"},
		},
		"no device has this address or another": {
			[]verbs.Provider{adapter("iwarp")}, "10.0.0.1",
			[]string{"iwarp/adapter 10.0.0.1: no RDMA device has the address 10.0.0.1, or any other"},
		},
		"software displaces nothing": {
			[]verbs.Provider{newFake("roce", provider.Simulated, "10.0.0.1"), software("roce")}, "::",
			[]string{"roce/simulated 10.0.0.1", "roce/software ::"},
		},
	} {
		var got []string
		targets, complete := planTargets(tc.providers, ip(tc.want), verbs.AnyFamily, nil, nil)
		assert.True(t, complete, name)
		for _, target := range targets {
			line := fmt.Sprint(verbs.Name(target.provider), " ", target.addr)
			if target.err != nil {
				assert.ErrorIs(t, target.err, verbs.ErrNoDevice, name)
				line += ": " + target.err.Error()
			}
			got = append(got, line)
		}
		assert.Equal(t, tc.targets, got, name)
	}
}

func TestFailingToListDevicesIsNotAMissingDevice(t *testing.T) {
	p := adapter("roce")
	p.devicesErr = errors.New("permission denied")
	targets, complete := planTargets([]verbs.Provider{p}, wildcard.Addr(), verbs.AnyFamily, nil, nil)
	assert.False(t, complete)
	require.Len(t, targets, 1)
	assert.Equal(t, p.devicesErr, targets[0].err)
}
