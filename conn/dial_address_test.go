package conn_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// named returns an address with a host name and l's port.
func named(l net.Listener) string {
	return fmt.Sprintf("storage.test.:%d", l.Addr().(*net.TCPAddr).Port)
}

func TestDialTriesEachAddressOfAName(t *testing.T) {
	s := softwareIWARP()
	s.Address = "127.0.0.9:0"
	names := &conntest.NameServer{}
	for i := range 30 {
		names.Addrs = append(names.Addrs, netip.AddrFrom4([4]byte{127, 0, 0, byte(2 + i)}))
	}
	s.Dialer.Resolver = names.Resolver()
	l := s.Listener(t)
	c, err := s.Dialer.Dial("rdma", named(l))
	require.NoError(t, err)
	defer c.Close()
	require.Equal(t, l.Addr().String(), c.RemoteAddr().String())
	require.Len(t, c.(*conn.Conn).Info().Others, 15, "a name has at most 16 addresses")
}

func TestUnknownName(t *testing.T) {
	d := conn.Dialer{Resolver: new(conntest.NameServer).Resolver()}
	_, err := d.Dial("rdma", "storage.test.:9")
	dns, ok := errors.AsType[*net.DNSError](err)
	require.True(t, ok, err)
	require.True(t, dns.IsNotFound)
}

func TestAddressForms(t *testing.T) {
	for listen, hosts := range map[string][]string{
		"":            {"127.0.0.1", "::1", "localhost", "", "0.0.0.0", "::"},
		"0.0.0.0:0":   {"127.0.0.1", "::ffff:127.0.0.1"},
		"[::]:":       {"127.0.0.1", "::1"},
		"[::1]:0":     {"::1", ""},
		"localhost:0": {"localhost", "127.0.0.1"},
	} {
		s := conntest.Setup{Network: "rdma", Address: listen}
		l := s.Listener(t)
		for network, want := range networksToThisHost() {
			for _, host := range hosts {
				c, err := s.Dialer.DialStream(t.Context(), network, at(host, l))
				require.NoError(t, err, "%q to %q", host, listen)
				require.Equal(t, want, c.Info().Network, "%q to %q", host, listen)
				server := conntest.Accept(t, l)
				require.Equal(t, c.LocalAddr().String(), server.RemoteAddr().String())
				require.Equal(t, c.RemoteAddr().String(), server.LocalAddr().String())
				require.NoError(t, c.Close())
			}
		}
	}
}
