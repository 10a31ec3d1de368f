package pathsel_test

import (
	"context"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestBadArguments(t *testing.T) {
	for want, c := range map[string]pathsel.Config{
		"Providers[0]":   {Providers: make([]provider.Provider, 1)},
		"65 Addrs":       {Addrs: make([]netip.Addr, 65)},
		"Addrs[0]":       {Addrs: []netip.Addr{netip.IPv4Unspecified()}},
		"FlowLabels":     {FlowLabels: 65},
		"Probe 9":        {Probe: 9},
		"Timeout":        {Timeout: -1},
		"Interval":       {Interval: 1},
		"Figures[0]":     {Figures: []pathsel.Figures{{Latency: -1}}},
		"needs a name":   {Labels: []qos.Label{{Kind: "rack"}}},
		"another family": {Source: netip.IPv6Loopback()},
	} {
		_, err := c.Enumerate(t.Context(), "rdma", "127.0.0.1:1")
		assert.ErrorContains(t, err, want)
	}
	_, err := pathsel.Enumerate(t.Context(), "rdma", "127.0.0.1")
	require.ErrorContains(t, err, "missing port")
	for u := range pathsel.Watch(t.Context(), "tcp", "127.0.0.1:1") {
		err = u.Err
	}
	require.ErrorContains(t, err, "unknown network")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = pathsel.Enumerate(ctx, "iwarp", "127.0.0.1:1")
	require.ErrorIs(t, err, context.Canceled)

	for want, a := range map[string]conn.Advertise{
		"over the limit": {Labels: make([]qos.Label, 33)}, "one kind": {Labels: make([]qos.Label, 1)}, "Only": {Only: make([]netip.Prefix, 1)},
	} {
		_, err := (&conn.ListenConfig{Advertise: a}).Listen(t.Context(), "iwarp", "127.0.0.1:0")
		assert.ErrorContains(t, err, want)
	}
}
