package conn_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
)

func softwareIWARP() conntest.Setup { return over(iwarp.Software(iwarp.Config{}), "127.0.0.1:0") }

func named(l net.Listener) string {
	return fmt.Sprintf("storage.test.:%d", l.Addr().(*net.TCPAddr).Port)
}

func TestConcurrentDialsShareOneLookup(t *testing.T) {
	const dials = 1000
	names := &conntest.NameServer{Addrs: []netip.Addr{netip.MustParseAddr("127.0.0.1")}, Ready: make(chan struct{})}
	var looking, done sync.WaitGroup
	looking.Add(dials)
	d := conn.Dialer{
		Resolver:  names.Resolver(),
		Providers: []provider.Provider{&scripted{Provider: verbsProvider(iwarp.Software(iwarp.Config{})), before: failsWith(errNobodyThere)}},
		Trace:     &conn.Trace{StageStart: func(conn.Step) { looking.Done() }},
	}
	for range dials {
		done.Go(func() {
			_, err := d.Dial("rdma", "storage.test.:9")
			assert.ErrorIs(t, err, conn.ErrNoListener)
		})
	}
	looking.Wait()
	require.Eventually(t, func() bool { return waitingIn("net.(*Resolver).lookupIPAddr") >= dials }, time.Minute, 20*time.Millisecond)
	close(names.Ready)
	done.Wait()
	require.EqualValues(t, 1, names.Queries.Load())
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
		for _, host := range hosts {
			c, err := conn.Dial("rdma", net.JoinHostPort(host, fmt.Sprint(l.Addr().(*net.TCPAddr).Port)))
			require.NoError(t, err, "%q to %q", host, listen)
			server := conntest.Accept(t, l)
			require.Equal(t, c.LocalAddr().String(), server.RemoteAddr().String())
			require.Equal(t, c.RemoteAddr().String(), server.LocalAddr().String())
			require.NoError(t, c.Close())
		}
	}
}
