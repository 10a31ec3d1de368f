package softiwarp

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestBadConfig(t *testing.T) {
	for setting, c := range map[string]Config{
		"MPARevision": {MPARevision: 3}, "MaxFPDU": {MaxFPDU: 127}, "CongestionControl": {CongestionControl: "no such"},
	} {
		p := New(c)
		_, err := p.Listen(netip.AddrPortFrom(loopback, 0), verbs.ListenConfig{})
		require.ErrorContains(t, err, setting)

		path, err := p.Route(t.Context(), verbs.Query{Remote: listen(t, Config{}, verbs.ListenConfig{}).Addr()})
		require.NoError(t, err)
		q, err := p.NewQP(t.Context(), path, conformance.Config())
		if err == nil {
			_, err = q.Connect(t.Context(), depths)
			require.NoError(t, q.Close())
		}
		require.ErrorContains(t, err, setting)
	}
}
