package conn_test

import (
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestBadArguments(t *testing.T) {
	type foreign struct{ provider.Provider }
	for says, tc := range map[string]struct {
		d                conn.Dialer
		network, address string
	}{
		"unknown network tcp (want rdma, ib, roce, iwarp or shm)": {network: "tcp", address: "127.0.0.1:9"},
		"missing address":                       {network: "rdma"},
		"missing port":                          {network: "rdma", address: "127.0.0.1"},
		"invalid port":                          {network: "rdma", address: "127.0.0.1:65536"},
		"too many colons":                       {network: "rdma", address: "::1:9"},
		"FailureTimeout 1ms is outside 10ms to": {conn.Dialer{FailureTimeout: time.Millisecond}, "rdma", "127.0.0.1:9"},
		"FailureTimeout -1s is outside":         {conn.Dialer{FailureTimeout: -time.Second}, "rdma", "127.0.0.1:9"},
		"BusyPoll 1s is over the limit of":      {conn.Dialer{BusyPoll: time.Second}, "rdma", "127.0.0.1:9"},
		"MaxWindow 1 is outside 16384 to":       {conn.Dialer{MaxWindow: 1}, "rdma", "127.0.0.1:9"},
		"FallbackDelay -1ns is outside":         {conn.Dialer{FallbackDelay: -1}, "rdma", "127.0.0.1:9"},
		"Providers[0] is a <nil>":               {conn.Dialer{Providers: []provider.Provider{nil}}, "rdma", "127.0.0.1:9"},
		"which no provider package returned":    {conn.Dialer{Providers: []provider.Provider{foreign{}}}, "rdma", "127.0.0.1:9"},
	} {
		c, err := tc.d.Dial(tc.network, tc.address)
		require.Nil(t, c)
		require.IsType(t, &net.OpError{}, err)
		require.ErrorContains(t, err, says)

		if tc.address != "" && tc.d.FallbackDelay == 0 {
			lc := conn.ListenConfig{FailureTimeout: tc.d.FailureTimeout, BusyPoll: tc.d.BusyPoll, MaxWindow: tc.d.MaxWindow, Providers: tc.d.Providers}
			l, err := lc.Listen(t.Context(), tc.network, tc.address)
			require.Nil(t, l)
			require.IsType(t, &net.OpError{}, err)
			require.ErrorContains(t, err, says)
		}
	}
}

func TestATimerOutOfRangeIsInvalid(t *testing.T) {
	d := conn.Dialer{Timers: qos.Timers{CM: qos.CMTimers{Retries: 16}}}
	_, err := d.Dial("rdma", "127.0.0.1:9")
	require.ErrorIs(t, err, os.ErrInvalid)
	require.ErrorContains(t, err, "CM.Retries 16")
}
