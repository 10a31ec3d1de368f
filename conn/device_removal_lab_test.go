//go:build lab

package conn_test

import (
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// TestLabDeviceFailureOnRemoval deletes devices, and adds them again.
func TestLabDeviceFailureOnRemoval(t *testing.T) {
	withEchoPeer(t, func(here lab.Machine, peer echoPeer) {
		const long = 2 * lab.Patience
		port := peer.listen(t, echoRequest{FailureTimeout: long})
		t.Run("UnderLoad", func(t *testing.T) {
			eachLabDevice(t, func(t *testing.T, b labBackend) { checkRemoval(t, b, here, peer, port) })
		})

		// Removing a device while its link is cut looks to its peers like a reboot.
		reboot := func(t *testing.T, m lab.Machine, rail lab.Rail) {
			defer m.Cut(t, rail)()
			m.RemoveDevice(t, rail)()
		}
		t.Run("PeerReboots", func(t *testing.T) {
			eachLabDevice(t, func(t *testing.T, b labBackend) {
				const timeout = 4 * time.Second
				ended := awaitEnd(peer.dial(t, b, port, conn.Dialer{FailureTimeout: timeout}), false)
				reboot(t, peer.Machine, b.rail)
				back := time.Now()
				end := <-ended
				require.ErrorIs(t, end.err, conn.ErrPeerLost)
				require.Less(t, end.at.Sub(back), timeout*3/2)
			})
		})
		// A new device numbers its queue pairs as the old one did.
		t.Run("StaleConnection", func(t *testing.T) {
			port := peer.listen(t, echoRequest{FailureTimeout: long})
			here.RemoveDevice(t, lab.RXE1)()
			old := peer.dial(t, labRXE, port, conn.Dialer{})
			requireEchoes(t, old, 10)
			reboot(t, here, lab.RXE1)

			var stale atomic.Bool
			c := peer.dial(t, labRXE, port, conn.Dialer{Trace: &conn.Trace{Retry: func(a conn.Attempt, _ time.Duration) {
				if reject, ok := errors.AsType[*conn.RejectError](a.Err); ok && reject.Reason == 10 {
					stale.Store(true)
				}
			}}})
			require.True(t, stale.Load(), "the first attempt was not rejected as stale")
			requireEchoes(t, c, 1000)
			require.True(t, peer.report(t, old).PeerLost)
		})
	})
}

func checkRemoval(t *testing.T, b labBackend, here lab.Machine, peer echoPeer, port uint16) {
	for _, removedFrom := range []lab.Machine{here, peer.Machine} {
		var d conn.Dialer
		conns := []*conn.Conn{peer.dial(t, b, port, d), peer.dial(t, b, port, d), peer.dial(t, b, port, d)}
		for _, c := range conns {
			requireEchoes(t, c, 10)
		}
		// The third has no call in progress, and must still release the device.
		ends := []<-chan streamEnd{awaitEnd(conns[0], false), awaitEnd(conns[1], true)}
		restore := removedFrom.RemoveDevice(t, b.rail)
		for i, ended := range append(ends, awaitEnd(conns[2], false)) {
			if err := (<-ended).err; removedFrom == here {
				require.ErrorIs(t, err, conn.ErrDeviceRemoved, "connection %d", i)
			} else {
				require.ErrorIs(t, err, conn.ErrPeerLost, "connection %d", i)
				theirs := peer.report(t, conns[i])
				require.True(t, theirs.DeviceRemoved, "connection %d: %s", i, theirs.Err)
			}
		}
		require.Eventually(t, func() bool { return processStatus(t, "VmPin") == 0 }, lab.Patience/4, 50*time.Millisecond)
		restore()

		// The peer listens on a wildcard. Software serves the address until the device is bound.
		s := b.setup(conns[0].RemoteAddr().(*net.TCPAddr).AddrPort())
		require.EventuallyWithT(t, func(t *assert.CollectT) {
			c, err := s.Dialer.Dial(s.Network, s.Address)
			require.NoError(t, err)
			defer c.Close()
			require.NoError(t, conntest.Echo(c, []byte("again")))
		}, lab.Patience/4, 100*time.Millisecond)
		peer.Run(t, "until rdma resource show cm_id link %s/1 state LISTEN | grep -q '%v '; do sleep 0.1; done", b.rail.Device(), s.Address)
	}
}
