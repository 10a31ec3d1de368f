package conn_test

import (
	"context"
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func (t endpointTest) openDomain(p provider.Provider, device string) *conn.Domain {
	t.Helper()
	domain, err := conn.OpenDomain(t.ctx, p, device)
	require.NoError(t, err)
	t.Cleanup(func() { domain.Close() })
	return domain
}

// checkOpenedDomain gives each end a domain that no endpoint has made.
func checkOpenedDomain(t endpointTest) {
	const size = 10_000
	l := t.listen()
	req, outcome := t.dial(l, conn.EndpointConfig{})
	require.Equal(t, req.Provider.Backend() == provider.Adapter, req.Device != "", req.Device)
	served := t.openDomain(req.Provider, req.Device)
	want := conntest.Bytes(1, size)
	exposure, err := served.Expose(want, conn.RemoteRead)
	require.NoError(t, err)
	server := t.accept(req, conn.EndpointConfig{Domain: served})
	require.False(t, server.Limits().Invalidate)
	first, err := outcome()
	require.NoError(t, err)

	path := first.Info().Path
	dialing := t.openDomain(path.Provider, path.Device)
	sink, err := dialing.Alloc(size)
	require.NoError(t, err)
	req, outcome = t.dial(l, conn.EndpointConfig{Domain: dialing})
	t.accept(req, conn.EndpointConfig{Domain: served})
	second, err := outcome()
	require.NoError(t, err)
	for _, client := range []*conn.Endpoint{first, second} {
		clear(sink.Bytes())
		require.NoError(t, client.Read(t.ctx, exposure.Remote(), sink.Bytes()))
		t.requireSame(want, sink.Bytes())
	}

	require.NoError(t, served.Close())
	t.sendAndReceive(first, server)
	t.requireEnded(first, first.Read(t.ctx, exposure.Remote(), sink.Bytes()), conn.ErrAccess)
	require.ErrorIs(t, served.Close(), net.ErrClosed)
}

func TestOneDomainServesEverySoftwareBackEnd(tt *testing.T) {
	t := newEndpointTest(tt, simulated(tt, simfabric.InfiniBand))
	domain := t.openDomain(iwarp.Software(iwarp.Config{}), "")
	exposure, err := domain.Expose([]byte("hello"), conn.RemoteRead)
	require.NoError(t, err)
	client, _ := t.pairWith(conn.EndpointConfig{}, conn.EndpointConfig{Domain: domain})
	got := make([]byte, 5)
	require.NoError(t, client.Read(t.ctx, exposure.Remote(), got))
	require.Equal(t, "hello", string(got))
}

func TestOpenDomainRefuses(t *testing.T) {
	_, err := conn.OpenDomain(t.Context(), nil, "")
	require.ErrorIs(t, err, os.ErrInvalid)
	_, err = conn.OpenDomain(t.Context(), iwarp.Adapters(), "no-such-device")
	require.ErrorIs(t, err, conn.ErrNoDevice)

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = conn.OpenDomain(ended, iwarp.Software(iwarp.Config{}), "")
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorAs(t, err, new(*net.OpError))
}
