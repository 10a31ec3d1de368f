package conn_test

import (
	"errors"
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

var (
	families = []string{"", "4", "6"}
	hosts    = []string{"", "0.0.0.0", "::", "127.0.0.1", "::1", "::ffff:127.0.0.1", "::ffff:0.0.0.0"}
)

// hostOrError describes the result of a dial or a listen, without its port.
func hostOrError(addr func() net.Addr, err error) string {
	if addrErr, ok := errors.AsType[*net.AddrError](err); ok {
		return addrErr.Error()
	}
	if err != nil {
		return "failed"
	}
	return addr().(*net.TCPAddr).IP.String()
}

func TestFamiliesListenAsTCPDoes(t *testing.T) {
	t.Parallel()
	for _, family := range families {
		for _, host := range hosts {
			describe := func(l net.Listener, err error) string {
				if err == nil {
					defer l.Close()
				}
				return hostOrError(func() net.Addr { return l.Addr() }, err)
			}
			address := net.JoinHostPort(host, "0")
			want := describe(net.Listen("tcp"+family, address))
			assert.Equal(t, want, describe(conn.Listen("rdma"+family, address)), "rdma%s %s", family, address)
		}
	}
}

func TestFamiliesDialAsTCPDoes(t *testing.T) {
	t.Parallel()
	l := conntest.Setup{Network: "rdma", Address: ":0"}.Listener(t)
	for _, family := range families {
		for _, host := range hosts {
			if family == "" && host == "::" {
				continue // both loopback addresses are tried, in the other order
			}
			describe := func(c net.Conn, err error) string {
				if err == nil {
					defer c.Close()
				}
				return hostOrError(func() net.Addr { return c.RemoteAddr() }, err)
			}
			want := describe(net.Dial("tcp"+family, at(host, l)))
			for network := range networksToThisHost() {
				assert.Equal(t, want, describe(conn.Dial(network+family, at(host, l))), "%s%s %q", network, family, host)
			}
		}
	}
}

func TestEachFamilyCanHaveItsOwnListenerOnAPort(t *testing.T) {
	t.Parallel()
	// A connection that was accepted on the port keeps the system from giving it to others.
	s := conntest.Setup{Network: "iwarp", Address: ":0"}
	both := s.Listener(t)
	s.Dial(t, both)
	conntest.Accept(t, both)
	both.Close()
	names := conntest.NameServer{Addrs: []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()}}
	d := conn.Dialer{Resolver: names.Resolver()}
	for network, want := range map[string]string{"iwarp4": "127.0.0.1", "iwarp6": "::1"} {
		l := conntest.Setup{Network: network, Address: at("", both)}.Listener(t)
		c, err := d.Dial(network, named(l))
		require.NoError(t, err)
		defer c.Close()
		require.Equal(t, at(want, l), conntest.Accept(t, l).LocalAddr().String())
	}
}

func TestAFamilyLimitsEveryKindOfConnection(t *testing.T) {
	for family, other := range map[string]string{"4": "6", "6": "4"} {
		inVirtualTime(t, func(t endpointTest, h *twoHosts) {
			h.a.Port(0).AddAddr(netip.MustParseAddr("fd00::a"))
			h.b.Port(0).AddAddr(netip.MustParseAddr("fd00::b"))
			addrs := map[string]netip.Addr{"4": h.b.Port(0).Addr(), "6": netip.MustParseAddr("fd00::b")}
			address := func(family string, port uint16) string { return netip.AddrPortFrom(addrs[family], port).String() }
			network := "rdma" + family

			l, err := h.Listen.Listen(t.ctx, network, ":1")
			require.NoError(t, err)
			defer l.Close()
			endpoints, err := h.Listen.ListenEndpoint(t.ctx, network, ":2")
			require.NoError(t, err)
			defer endpoints.Close()
			go func() {
				if req, err := endpoints.Next(t.ctx); err == nil {
					_ = req.Reject(nil)
				}
			}()
			packets, err := h.Listen.ListenPacket(t.ctx, network, ":3")
			require.NoError(t, err)
			defer packets.Close()

			for kind, dial := range map[string]func(network, family string) error{
				"stream": func(network, family string) error {
					c, err := h.Dialer.Dial(network, address(family, 1))
					if err == nil {
						c.Close()
					}
					return err
				},
				"endpoint": func(network, family string) error {
					_, err := h.Dialer.DialEndpoint(t.ctx, network, address(family, 2), conn.EndpointConfig{})
					if errors.Is(err, conn.ErrRejected) {
						return nil // the listener had the request
					}
					return err
				},
				"packet": func(network, family string) error {
					c, err := h.Dialer.DialPacket(t.ctx, network, address(family, 3))
					if err == nil {
						c.Close()
					}
					return err
				},
			} {
				assert.NoError(t, dial(network, family), kind)
				assert.ErrorContains(t, dial(network, other), "no suitable address", kind)
				assert.ErrorIs(t, dial("rdma", other), conn.ErrNoListener, kind)
			}

			elsewhere := netip.MustParseAddr(map[string]string{"4": h.a.Port(0).Addr().String(), "6": "fd00::a"}[other])
			_, err = packets.WriteTo(nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(elsewhere, 3)))
			assert.ErrorContains(t, err, "different families")

			h.Dialer.Source = elsewhere
			_, err = h.Dialer.Dial(network, address(family, 1))
			assert.ErrorContains(t, err, "same family as Source")
		})
	}
}

func TestAFamilyLimitsThePathsThatAreListed(t *testing.T) {
	withTwoHosts(t, 2, func(t *testing.T, h *twoHosts) {
		// The second rail has only IPv6.
		for addr, host := range map[string]*simfabric.Host{"fd00::a": h.a, "fd00::b": h.b} {
			port := host.Port(1)
			port.RemoveAddr(port.Addr())
			port.AddAddr(netip.MustParseAddr(addr))
		}
		h.Address = ":0"
		address := at(h.b.Port(0).Addr().String(), h.Listener(t))
		h.Dialer.Paths = pathsel.Require(qos.Requirements{Survive: qos.Port})
		c, err := h.Dialer.Dial("rdma", address)
		require.NoError(t, err)
		c.Close()
		_, err = h.Dialer.Dial("rdma4", address)
		require.ErrorAs(t, err, new(*pathsel.NoPathError))
	})
}
