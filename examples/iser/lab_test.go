//go:build lab

package main

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// A portal listens on TCP too. Making it in another namespace leaves the port to siw.
const (
	setUp = `set -e; modprobe ib_isert; mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
mkdir -p /sys/kernel/config/target/iscsi; cd /sys/kernel/config/target/iscsi; portal=%v
groups=(iqn.2026-01.lab:%d-{a,b}/tpgt_1); mkdir -p "${groups[@]}"
unshare -n mkdir "${groups[@]/%%//np/$portal}"
for g in "${groups[@]}"; do
	echo 1 >$g/np/$portal/iser; echo 0 >$g/attrib/authentication; echo 1 >$g/attrib/generate_node_acls; echo 1 >$g/enable
done`
	tearDown = `cd /sys/kernel/config/target/iscsi; rmdir *:%d-*/tpgt_1/np/* *:%[1]d-*/tpgt_1 *:%[1]d-*`
)

func TestLabISERDiscovery(t *testing.T) {
	lab.EachEnd(t, func(ctx context.Context, t *testing.T, e lab.End) {
		linux := lab.Guest(t, 1)
		addr := netip.AddrPortFrom(linux.Addr(e.Rail), lab.Port(t))
		linux.Run(t, setUp, addr, addr.Port())
		t.Cleanup(func() { linux.Run(t, tearDown, addr.Port()) })

		var out strings.Builder
		require.NoError(t, listTargets(ctx, &conn.Dialer{Backend: e.Backend}, e.Rail.Network(), addr.String(), defaultName, &out))
		for _, target := range "ab" {
			require.Contains(t, out.String(), fmt.Sprintf("\"iqn.2026-01.lab:%d-%c\"\n  at \"%v,1\"\n", addr.Port(), target, addr))
		}
	})
}
