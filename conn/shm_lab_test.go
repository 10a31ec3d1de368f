//go:build lab

package conn_test

import (
	"fmt"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

func TestLabAThousandDialsShareMemory(t *testing.T) {
	for _, network := range []string{"rdma", "shm"} {
		requireCrowdShares(t, network, 1000)
	}
}

// Both ends are in this process, so TCP would need two descriptors.
func TestLabSharedMemoryWithFewDescriptors(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	s := onThisHost("rdma")
	requireOn(t, "shm", s, s.Listener(t)) // this opens what the process keeps open
	for spare := 2; spare <= 6; spare++ {
		l := s.Listener(t)
		restore := lab.LeaveDescriptors(t, spare)
		c, err := s.Dialer.DialStream(t.Context(), "rdma", l.Addr().String())
		restore()
		require.NoError(t, err, "with %d descriptors", spare)
		t.Cleanup(c.Abort)
		requireTalk(t, c, conntest.Accept(t, l))
		t.Log(spare, "descriptors:", c.Info().Network, c.Info().Others)
		requireOn(t, "shm", s, l) // a shortage is not remembered
	}
}

func TestLabSharedMemoryBesideDevices(t *testing.T) {
	guest := lab.Guest(t, 1)
	if !guest.Enter(t) {
		return
	}
	dialing := conntest.Setup{Network: "rdma", Dialer: patientDialer}
	eachLabDevice(t, func(t *testing.T, b labBackend) {
		listen := func(network string) *conn.Listener {
			return conntest.Setup{Network: network, Address: fmt.Sprint(guest.Addr(b.rail), ":0")}.Listener(t)
		}
		require.False(t, requireOn(t, "shm", dialing, listen("rdma")).FellBack)

		info := requireOn(t, b.rail.Network(), dialing, listen(b.rail.Network()))
		require.Equal(t, b.backend, info.Backend)
		require.ErrorIs(t, whyNotShared(t, info), syscall.ECONNREFUSED)

		addr := netip.AddrPortFrom(guest.Addr(b.rail), lab.Port(t))
		peer := guest.Start(t, "%s", rstreamPingPong.ServerCommand(addr))
		peer.WaitFor("^name")
		var c *conn.Conn
		require.Eventually(t, func() bool { // rstream prints before it listens
			c, _ = patientDialer.DialStream(t.Context(), "rdma", addr.String())
			return c != nil
		}, lab.Patience, 50*time.Millisecond)
		require.Equal(t, b.rail.Network()+"/adapter", providerName(c), c.Info().Others)
		runSIW(t, c, peer, true, rstreamPingPong)
	})
}
