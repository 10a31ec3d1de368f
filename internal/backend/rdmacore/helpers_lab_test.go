//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"net/netip"
	"testing"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// rails has one rail for each kind of device.
var rails = []lab.Rail{lab.RXE1, lab.SIW}

// eachDevice runs test in guest 1, once for each kind of device.
func eachDevice(t *testing.T, test func(*testing.T, lab.Rail), options ...lab.Option) {
	if lab.InGuest(t, 1, options...) {
		for _, rail := range rails {
			t.Run(rail.Device(), func(t *testing.T) { test(t, rail) })
		}
	}
}

// ownAddress joins guest 1 to itself through the device on a rail.
func ownAddress(tb testing.TB, rail lab.Rail) conformance.Setup {
	p := New(rail.Network(), nil)
	return conformance.Setup{Client: p, Server: p, ListenAddr: lab.Guest(tb, 1).Addr(rail)}
}

// openDevice holds the device on a rail open until the test ends.
func openDevice(tb testing.TB, rail lab.Rail) *device {
	addr := lab.Guest(tb, 1).Addr(rail)
	port, _, err := New(rail.Network(), nil).listenPort(addr)
	require.NoError(tb, err)
	d, err := acquireDevice(port, addr)
	require.NoError(tb, err)
	tb.Cleanup(d.release)
	return d
}

// intercept makes calls of the C function at *f go through around, until the test ends.
func intercept(tb testing.TB, f *uintptr, around func(args [3]uintptr, call func() uintptr) uintptr) {
	original := *f
	*f = purego.NewCallback(func(a, b, c uintptr) uintptr {
		return around([3]uintptr{a, b, c}, func() uintptr {
			r, _, _ := purego.SyscallN(original, a, b, c)
			return r
		})
	})
	tb.Cleanup(func() { *f = original })
}

// streamPair returns the ends of a stream through the device on a rail.
func streamPair(tb testing.TB, rail lab.Rail) (client, server *stream.Conn) {
	p, l := listenToSelf(tb, rail)
	defer l.Close()
	client, server = connectStream(tb, p, l)
	tb.Cleanup(client.Abort)
	tb.Cleanup(server.Abort)
	return client, server
}

// listenToSelf returns a listener on the device of a rail, and a provider that can dial it.
func listenToSelf(tb testing.TB, rail lab.Rail) (verbs.Provider, verbs.Listener) {
	s := ownAddress(tb, rail)
	l, err := s.Server.Listen(netip.AddrPortFrom(s.ListenAddr, 0), verbs.ListenConfig{})
	require.NoError(tb, err)
	return s.Client, l
}

// connectStream returns the ends of a new stream from p to l.
func connectStream(tb testing.TB, p verbs.Provider, l verbs.Listener) (client, server *stream.Conn) {
	path, err := p.Route(tb.Context(), verbs.Query{Remote: l.Addr()})
	require.NoError(tb, err)
	g, ctx := errgroup.WithContext(tb.Context())
	g.Go(func() (err error) {
		client, err = stream.Dial(ctx, p, path, stream.Config{})
		return err
	})
	g.Go(func() error {
		req, err := l.Next(ctx)
		if err != nil {
			return err
		}
		hello, err := stream.ParseHello(req.Params().PrivateData)
		if err == nil {
			server, err = stream.Accept(ctx, req, hello, stream.Config{})
		}
		return err
	})
	require.NoError(tb, g.Wait())
	return client, server
}
