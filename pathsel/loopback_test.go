package pathsel_test

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/qos"
)

// longTimeout is a Timeout that no loaded machine reaches.
const longTimeout = time.Minute

func TestLoopback(t *testing.T) {
	software := []provider.Provider{iwarp.Software(iwarp.Config{})}
	rack := qos.Label{Kind: "rack", Name: "r1"}
	server := serveEcho(t, conn.ListenConfig{Providers: software, Advertise: conn.Advertise{Labels: []qos.Label{rack}}}, "rdma", "127.0.0.1:0")
	address := server.Addr().String()

	config := pathsel.Config{Providers: software, Probe: pathsel.ProbeBandwidth, Timeout: longTimeout}
	paths, err := config.Enumerate(t.Context(), "rdma", address)
	require.NoError(t, err)
	require.Len(t, paths, 1)
	p := paths[0]
	assert.Equal(t, qos.Figure[bool]{Value: true, Source: qos.Measured}, p.Reachable)
	assert.Equal(t, []qos.Source{qos.Reported, qos.Measured, qos.Measured}, []qos.Source{p.MTU.Source, p.Latency.Source, p.Bandwidth.Source}, p.Notes)
	assert.Equal(t, []qos.Component{{Kind: "rack", Side: qos.Remote, Name: "r1", Source: qos.Configured}}, p.Components)

	chosen, err := pathsel.Select(paths, qos.Requirements{Class: qos.Bulk})
	require.NoError(t, err)
	assert.Equal(t, qos.Bulk, dialAndEcho(t, conn.Dialer{Paths: pathsel.Use(chosen...)}, "rdma", address).Class)
	assert.EqualValues(t, 1, server.accepted.Load(), "probes are not accepted")

	_, err = (&conn.Dialer{Paths: pathsel.Use(chosen...)}).Dial("rdma", "127.0.0.1:1")
	require.ErrorContains(t, err, fmt.Sprintf("lead to %q", address))
	_, err = (&conn.Dialer{Paths: pathsel.Use()}).Dial("rdma", address)
	require.ErrorContains(t, err, "no path")

	server.Close()
	_, err = (&conn.Dialer{Providers: software, Paths: pathsel.Require(qos.Requirements{})}).Dial("rdma", address)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
}
