package roce_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// These tests receive from a simulated adapter.

func TestStreamsFromAnAdapterFitTheSocket(t *testing.T) {
	const size = 1 << 20
	for _, count := range []int{1, 3} {
		t.Run(fmt.Sprint(count), func(t *testing.T) {
			a := newAdapter(t, 0)
			l := streams(a.provider, a.remote).Listener(t)
			var senders []*adapterStream
			var readers errgroup.Group
			for range count {
				s := a.dialStream(l.Addr().(*net.TCPAddr).AddrPort().Port())
				c := conntest.Accept(t, l)
				t.Cleanup(c.Abort)
				readers.Go(func() error {
					_, err := io.CopyN(io.Discard, c, size)
					return err
				})
				s.send(adapterMTU) // This makes it count as a sender.
				a.runUntil(s.done)
				senders = append(senders, s)
			}
			for _, s := range senders {
				s.send(size - adapterMTU)
			}
			for _, s := range senders {
				a.runUntil(func() bool { return s.done() || a.dropped() > 0 })
			}
			require.Zero(t, a.dropped())
			require.NoError(t, readers.Wait())
		})
	}
}

// connectEndpoint returns the two ends of a connection that carries no stream.
func (a *adapter) connectEndpoint() (*adapterQP, *conformance.End) {
	l, err := a.provider.Listen(netip.AddrPortFrom(a.remote, 0), verbs.ListenConfig{})
	require.NoError(a.t, err)
	defer l.Close()
	var qp verbs.QP
	var acceptor errgroup.Group
	acceptor.Go(func() error {
		request, err := l.Next(a.t.Context())
		if err == nil {
			qp, err = request.NewQP(conformance.Config())
		}
		if err == nil {
			err = request.Accept(context.Background(), verbs.Params{})
		}
		return err
	})
	q := a.dial(l.Addr().Port(), nil)
	require.NoError(a.t, acceptor.Wait())
	return q, conformance.Drive(a.t, qp)
}

// write sends n bytes on a new connection, with no window to limit them.
func (a *adapter) write(n int) {
	q, end := a.connectEndpoint()
	target := end.Register(make([]byte, n), verbs.RemoteWrite)
	q.write(target.Addr, target.RemoteKey, n)
	a.runUntil(func() bool { return len(q.requests) == 0 })
}

func TestOverflowsSlowAnAdapter(t *testing.T) {
	const size = 3 << 20
	incapable, capable := newAdapter(t, 0), newAdapter(t, ect0)
	incapable.write(size)
	capable.write(size)
	t.Logf("%d packets were dropped without notifications, and %d with them", incapable.dropped(), capable.dropped())
	require.Empty(t, incapable.notifications)
	require.Less(t, capable.dropped(), incapable.dropped()/3)
	require.True(t, incapable.host.enlarges.Load())
}

func TestCongestionMarksDrawNotifications(t *testing.T) {
	a := newAdapter(t, ect0)
	a.write(8 * adapterMTU)
	require.Empty(t, a.notifications)

	a.setOption(unix.IPPROTO_IP, unix.IP_TOS, int(softib.CongestionExperienced))
	a.write(adapterMTU)
	a.runUntil(func() bool { return len(a.notifications) > 0 })
	// RoCEv2 has a header with the opcode 0x81, BECN and a PSN of 0, and then 16 reserved bytes.
	header := []byte{0x81, 0, 0xff, 0xff, 0x40, 0, 0x01, 0x19, 0, 0, 0, 0}
	cnp := a.notifications[0]
	require.Equal(t, slices.Concat(header, make([]byte, 16)), cnp[:len(cnp)-4])
	require.EqualValues(t, 1, a.provider.Counters().CongestionNotifications)
}
