//go:build lab

package softiwarp

import (
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/iwpm"
)

func listenOn(t *testing.T, addr netip.Addr) verbs.Listener {
	l, err := New(Config{}).Listen(netip.AddrPortFrom(addr, 0), verbs.ListenConfig{})
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func TestLabPortMapperOnALink(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	link := lab.NewLink(t, lab.Shape{RoundTrip: ms})
	plain := netip.AddrPortFrom(link.Far, 7471)

	t.Run("PlainPortIsDropped", func(t *testing.T) {
		defer link.Drop(func(p lab.Packet) bool { return p.To == plain })()
		l := listenOn(t, link.Far)
		m := startMockMapper(t, link.Far, plain.Port(), l.Addr().Port())
		_, server := connectTo(t, m.config, plain, l)
		require.EqualValues(t, m.source.Load(), server.Info().Remote.Port())
	})
	t.Run("UDPIsDropped", func(t *testing.T) {
		requests := make(chan struct{}, 100)
		defer link.Drop(func(p lab.Packet) bool {
			if p.Protocol == syscall.IPPROTO_UDP {
				requests <- struct{}{}
			}
			return p.Protocol == syscall.IPPROTO_UDP
		})()
		start := time.Now()
		for range 10 {
			require.ErrorIs(t, dialErr(t, Config{}, plain), verbs.ErrNoListener)
		}
		took := time.Since(start)
		require.Less(t, took, 8*time.Second, "one dial in a second waits, for 100 ms")
		require.NotEmpty(t, requests)
		require.LessOrEqual(t, len(requests), 2*(1+int(took/time.Second)))
	})
	t.Run("WildcardListener", func(t *testing.T) {
		port := listenOn(t, netip.IPv6Unspecified()).Addr().Port()
		c, err := net.ListenUDP("udp", nil)
		require.NoError(t, err)
		defer c.Close()
		require.NoError(t, c.SetDeadline(time.Now().Add(testTimeout)))
		ask := func(host string) iwpm.Message {
			addr := netip.MustParseAddr(host)
			request := iwpm.Message{Handle: 1, Listener: netip.AddrPortFrom(addr, port), Dialer: netip.AddrPortFrom(addr, 9)}
			_, err := c.WriteToUDPAddrPort(request.Append(nil), netip.AddrPortFrom(addr, iwpm.Port))
			require.NoError(t, err)
			return request
		}
		ask("127.255.255.255") // a broadcast gets no answer
		for _, host := range []string{"127.0.0.2", "::1"} {
			request := ask(host)
			buf := make([]byte, 100)
			n, from, err := c.ReadFromUDPAddrPort(buf)
			require.NoError(t, err)
			require.Equal(t, request.Answer(iwpm.Accept).Append(nil), buf[:n])
			require.Equal(t, host, from.Addr().Unmap().String())
		}
	})
}
