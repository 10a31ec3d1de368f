package softib_test

import (
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

func TestRequestFloodIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const backlog, flood = 8, 5000
		n := newNetwork(t)
		s, _, server := n.setup()
		client, _ := conformance.Connect(t, s)
		req := requests(n.sent())[0]
		l, err := server.Listen(netip.AddrPortFrom(serverAddr, 0), verbs.ListenConfig{Backlog: backlog})
		require.NoError(t, err)
		defer l.Close()

		req.Service = mad.SpaceTCP.Service(l.Addr().Port())
		for i := range uint64(flood) {
			req.LocalID++
			req.GUID++
			n.arrive(serverAddr, from(clientAddr, management(mad.Encode(i, req))))
		}
		n.flush(client)
		require.EqualValues(t, flood-backlog, server.Counters().Overflowed)
	})
}
