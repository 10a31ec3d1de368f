//go:build lab

package main

import (
	"context"
	"fmt"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
)

// There are enough subsystems for the log to take two commands.
const (
	subsystems = 5
	setUp      = `set -e; modprobe nvmet-rdma; mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
cd /sys/kernel/config/nvmet; port=%d; mkdir ports/$port
echo ipv4 >ports/$port/addr_adrfam; echo rdma >ports/$port/addr_trtype
echo %v >ports/$port/addr_traddr; echo $port >ports/$port/addr_trsvcid
names=($(seq -f "$PWD/subsystems/nqn.2026-01.lab:$port-%%g" %d)); mkdir "${names[@]}"
for s in "${names[@]}"; do echo 1 >$s/attr_allow_any_host; done
ln -s "${names[@]}" ports/$port/subsystems/`
	tearDown = `cd /sys/kernel/config/nvmet; rm ports/%d/subsystems/*; rmdir ports/%[1]d subsystems/*:%[1]d-*`
)

func TestLabNVMeDiscovery(t *testing.T) {
	lab.EachEnd(t, func(ctx context.Context, t *testing.T, e lab.End) {
		linux := lab.Guest(t, 1)
		addr := netip.AddrPortFrom(linux.Addr(e.Rail), lab.Port(t))
		linux.Run(t, setUp, addr.Port(), addr.Addr(), subsystems)
		t.Cleanup(func() { linux.Run(t, tearDown, addr.Port()) })

		d := conn.Dialer{Backend: e.Backend}
		q, err := openAdminQueue(ctx, &d, e.Rail.Network(), addr.String())
		require.NoError(t, err)
		defer q.ep.Abort()
		require.EqualValues(t, queueSize, le.Uint16(q.ep.PrivateData()[2:]), "the controller's queue size")
		entries, err := q.discover(ctx, "")
		require.NoError(t, err)

		want, got := []string{discoveryNQN}, []string(nil)
		for i := range subsystems {
			want = append(want, fmt.Sprintf("nqn.2026-01.lab:%d-%d", addr.Port(), i+1))
		}
		for _, entry := range entries {
			got = append(got, text(entry.NQN[:]))
			require.Equal(t, addr.String(), text(entry.Address[:])+":"+text(entry.Service[:]))
		}
		require.ElementsMatch(t, want, got)
		if e.Backend == provider.Software {
			require.Equal(t, 5, q.invalidated, "Sends with invalidate, one for each command with data")
		}
		require.NoError(t, q.ep.Close())

		// Linux says in a rejection's private data why it refuses.
		_, err = d.DialEndpoint(ctx, e.Rail.Network(), addr.String(), conn.EndpointConfig{PrivateData: encode(hello{Format: 9})})
		var refusal *conn.RejectError
		require.ErrorIs(t, err, conn.ErrRejected)
		require.ErrorAs(t, err, &refusal)
		require.Equal(t, []byte{0, 0, 2, 0}, refusal.Data[:4], "invalid record format")
	})
}
