package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

func addrs(texts ...string) (all []netip.Addr) {
	for _, text := range texts {
		all = append(all, netip.MustParseAddr(text))
	}
	return all
}

func healthy() Host {
	return Host{SocketBuffer: 4 << 20, Diagnosis: rdmacore.Diagnosis{
		Libraries: []rdmacore.Finding{{Name: "librdmacm.so.1"}},
		Nodes:     []rdmacore.Finding{{Name: "/dev/infiniband/rdma_cm"}},
		Ports: []rdmacore.PortStatus{{
			Network: rdmacore.RoCE, GIDs: addrs("::ffff:10.0.0.5"),
			Device: provider.Device{Name: "mlx5_0", Port: 1, Interface: "eth2", Up: true, MTU: 4096, Addrs: addrs("10.0.0.5", "fe80::1%eth2")},
		}},
	}}
}

// Each fault of an otherwise healthy host gives one finding, with its remedy.
func TestExamine(t *testing.T) {
	infiniBand := func(h *Host) *rdmacore.PortStatus {
		h.Ports[0].Network = rdmacore.InfiniBand
		return &h.Ports[0]
	}
	for want, fault := range map[string]func(*Host){
		`^$`:                                     func(*Host) {},
		`^note adapters: none found.* -> if the`: func(h *Host) { h.Ports = nil },
		`^failure build: no cgo -> build it with$`: func(h *Host) { h.Build = fmt.Errorf("%w: no cgo; build it with", verbs.ErrNoDevice) },
		`^failure library: gone -> install rdma`:   func(h *Host) { h.Libraries[0].Err = errors.New("gone") },
		`^failure device node: denied -> let this`: func(h *Host) { h.Nodes[0].Err = errors.New("denied") },

		`^note lockable memory: 8192 KiB.* 204 idle.* -> .*ulimit`: func(h *Host) { h.MemoryLimit = 8 << 20 },
		`^warning lockable memory: 64 KiB`:                         func(h *Host) { h.MemoryLimit = 64 << 10 },
		`^failure lockable memory: 0 KiB`:                          func(h *Host) { h.MemoryLimit = 1 },

		`^warning port: down -> check the cable, then ip link set eth2 up`: func(h *Host) { h.Ports[0].Up = false },
		`^warning port: down -> .*subnet manager`:                          func(h *Host) { infiniBand(h).Up = false },
		`^warning port: .*namespace -> .*macvlan`:                          func(h *Host) { h.Ports[0].Interface = "" },
		`^warning port: has no IPoIB.* -> load ib_ipoib`:                   func(h *Host) { infiniBand(h).Interface = "" },
		`^warning addresses: has no address.* -> ip address add`:           func(h *Host) { h.Ports[0].Addrs = addrs("fe80::1%eth2") },
		`^warning addresses: \[10.0.0.5\] have no GID`:                     func(h *Host) { h.Ports[0].GIDs = nil },
		`^note MTU: 1024 .* -> .*4200`:                                     func(h *Host) { h.Ports[0].MTU = 1024 },
		`^note subnet: only the kernel's one path.*: denied -> allow`: func(h *Host) {
			h.SubnetAccess = map[string]error{portName(*infiniBand(h)): errors.New("denied")}
		},

		`^note software RoCE: at most 208 KiB.* -> .*rmem_max=4194304`: func(h *Host) { h.SocketBuffer = 212992 },
		`^note software RoCE: is taken on every address`:               func(h *Host) { h.RoCEPortUsers = addrs("10.0.0.5", "::") },
		`^note software RoCE: is taken on \[10.0.0.5\]`:                func(h *Host) { h.RoCEPortUsers = addrs("10.0.0.5") },
		`^note software RoCE: not here -> use iWARP`:                   func(h *Host) { h.NoSoftwareRoCE = errors.New("not here") },
	} {
		h, got := healthy(), ""
		fault(&h)
		for _, f := range h.Examine() {
			require.Equal(t, f.Status == OK, f.Remedy == "", "%+v", f)
			if f.Status != OK {
				require.Empty(t, got, "and also %+v", f)
				got = fmt.Sprintf("%s %s: %s -> %s", f.Status, f.Check, f.Detail, f.Remedy)
			}
		}
		require.Regexp(t, want, got)
	}
}
