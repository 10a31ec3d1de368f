package softiwarp

import (
	"context"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/iwpm"
)

// A mockMapper is a port mapper that has one mapping.
type mockMapper struct {
	config   Config // asks this mapper
	requests atomic.Int32
	// source is the port from which the last Request promised a connection.
	source atomic.Uint32
}

func startMockMapper(t *testing.T, host netip.Addr, plain, mapped uint16) *mockMapper {
	c, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(host, 0)))
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	m := &mockMapper{config: Config{mapper: &portMapper{}}}
	m.config.mapper.client.Port = c.LocalAddr().(*net.UDPAddr).AddrPort().Port()
	m.config.mapper.client.MinWait = testTimeout
	go func() {
		buf := make([]byte, 100)
		for {
			n, from, err := c.ReadFromUDPAddrPort(buf)
			if err != nil {
				return
			}
			request, err := iwpm.Parse(buf[:n])
			if err != nil || request.Type != iwpm.Request {
				continue
			}
			m.requests.Add(1)
			m.source.Store(uint32(request.MappedDialer.Port()))
			answer := request.Answer(iwpm.Reject)
			if request.Listener.Port() == plain {
				answer.Type = iwpm.Accept
				answer.Listener = netip.AddrPortFrom(host, mapped)
			}
			_, _ = c.WriteToUDPAddrPort(answer.Append(nil), from) // the dial reports a loss
		}
	}()
	return m
}

// closedPort returns a TCP address that refuses connections, and that nothing else can take.
func closedPort(t *testing.T) netip.AddrPort {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	d := net.Dialer{LocalAddr: &net.TCPAddr{IP: loopback.AsSlice()}}
	c, err := d.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return addrOf(c.LocalAddr())
}

// connectTo dials addr, and accepts that on l.
func connectTo(t *testing.T, c Config, addr netip.AddrPort, l verbs.Listener) (client, server verbs.QP) {
	t.Helper()
	q := newActive(t, c, addr, conformance.Config())
	done := make(chan error, 1)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go func() {
		_, err := q.Connect(t.Context(), depths)
		done <- err
		cancel()
	}()
	r, err := l.Next(ctx)
	if err != nil {
		require.NoError(t, <-done)
	}
	server, err = r.NewQP(conformance.Config())
	require.NoError(t, err)
	t.Cleanup(func() { server.Close() })
	require.NoError(t, r.Accept(t.Context(), depths))
	require.NoError(t, <-done)
	return q, server
}

func dialErr(t *testing.T, c Config, addr netip.AddrPort) error {
	t.Helper()
	_, err := newActive(t, c, addr, conformance.Config()).Connect(t.Context(), depths)
	return err
}

func TestDialFindsAMappedListener(t *testing.T) {
	l := listen(t, Config{}, verbs.ListenConfig{})
	plain := closedPort(t)
	m := startMockMapper(t, loopback, plain.Port(), l.Addr().Port())
	client, _ := connectTo(t, m.config, plain, l)
	require.Equal(t, plain, client.Info().Remote)
	require.EqualValues(t, 1, m.requests.Load())

	require.ErrorIs(t, dialErr(t, m.config, closedPort(t)), verbs.ErrNoListener)
	require.EqualValues(t, 2, m.requests.Load())

	m.config.DisablePortMapper = true
	require.ErrorIs(t, dialErr(t, m.config, plain), verbs.ErrNoListener)
	require.EqualValues(t, 2, m.requests.Load())
}

func TestDialThatConnectsAsksNoMapper(t *testing.T) {
	l := listen(t, Config{}, verbs.ListenConfig{})
	m := startMockMapper(t, loopback, 0, 0)
	start := time.Now()
	connectTo(t, m.config, l.Addr(), l)
	require.LessOrEqual(t, time.Duration(m.requests.Load())*askAfter, time.Since(start), "only a slow dial asks")
}

func TestRefusalOfAMappedPortNamesIt(t *testing.T) {
	plain := closedPort(t)
	err := dialErr(t, startMockMapper(t, loopback, plain.Port(), closedPort(t).Port()).config, plain)
	require.ErrorIs(t, err, verbs.ErrNoListener)
	require.ErrorContains(t, err, "which the peer's port mapper gave")
}
