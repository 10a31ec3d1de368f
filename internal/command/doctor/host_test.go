package doctor

import (
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

func addrs(texts ...string) (all []netip.Addr) {
	for _, text := range texts {
		all = append(all, netip.MustParseAddr(text))
	}
	return all
}

func rocePort(device, iface, addr string) rdmacore.PortStatus {
	return rdmacore.PortStatus{
		Network: rdmacore.RoCE, GIDs: addrs("::ffff:" + addr), NodeGUID: 1,
		Device: provider.Device{Name: device, Port: 1, Interface: iface, Up: true, MTU: 4096, Addrs: addrs(addr, "fe80::1%"+iface)},
	}
}

// tried is the key of the healthy host's trial.
const tried = "mlx5_0:1 eth2"

func healthy() Host {
	return Host{
		Diagnosis: rdmacore.Diagnosis{
			Libraries: []rdmacore.Finding{{Name: "librdmacm.so.1"}},
			Nodes:     []rdmacore.Finding{{Name: "/dev/infiniband/rdma_cm"}},
			Ports:     []rdmacore.PortStatus{rocePort("mlx5_0", "eth2", "10.0.0.5")},
		},
		Openings:     map[string]Opening{"mlx5_0": {QueueMemory: 52 << 10}},
		Trials:       map[string]error{tried: nil},
		Descriptors:  4096,
		SocketBuffer: 4 << 20,
	}
}

// problems returns a line for each finding that is not OK, and requires that it has a remedy.
func problems(t *testing.T, h Host) string {
	var lines []string
	for _, f := range h.Examine() {
		require.Equal(t, f.Status == OK, f.Remedy == "", "%+v", f)
		if f.Status != OK {
			lines = append(lines, fmt.Sprintf("%s %s: %s -> %s", f.Status, f.Check, f.Detail, f.Remedy))
		}
	}
	return strings.Join(lines, "\n")
}

// Each fault of an otherwise healthy host gives the findings that match, and no others.
func TestExamine(t *testing.T) {
	// unusable is the port of an adapter that was not tried.
	unusable := func(h *Host) *rdmacore.PortStatus {
		clear(h.Trials)
		return &h.Ports[0]
	}
	infiniBand := func(h *Host) *rdmacore.PortStatus {
		h.Ports[0].Network = rdmacore.InfiniBand
		return unusable(h)
	}
	denied := errors.New("denied")
	noDevice := func(text string) error { return fmt.Errorf("%w: %s", verbs.ErrNoDevice, text) }
	const deaf = `\nnote software RoCE: mlx5_0 takes UDP port 4791`
	for want, fault := range map[string]func(*Host){
		`$`:                                                func(*Host) {},
		`note adapters: none found.* -> if the`:            func(h *Host) { h.Ports = nil },
		`failure adapters: denied -> let this`:             func(h *Host) { h.Ports, h.Err = nil, denied },
		`failure adapters: .* -> raise ulimit -n`:          func(h *Host) { h.Ports, h.Err = nil, syscall.EMFILE },
		`note adapters: /sys is not mounted.* -> mount it`: func(h *Host) { h.Ports, h.NoSysfs = nil, sysfs.ErrNotMounted },
		`note device: EFA -> use another`: func(h *Host) {
			h.Ports, h.Unsupported = nil, []rdmacore.Finding{{Name: "efa_0", Err: errors.New("EFA; use another")}}
		},
		`failure build: no cgo -> build it` + deaf:    func(h *Host) { h.Build, h.Trials = noDevice("no cgo; build it"), nil },
		`failure library: denied -> install.*` + deaf: func(h *Host) { h.Libraries[0].Err, h.Trials = denied, nil },
		`note library: is too old.* -> .*release 32`:  func(h *Host) { h.NoRoCEDatagrams = true },
		`failure device node: denied -> let this.*` + deaf: func(h *Host) {
			h.Nodes[0].Err, h.Trials[tried] = denied, verbs.AtStage(verbs.StageBind, denied)
		},
		`failure device: no driver -> install it` + deaf: func(h *Host) {
			h.Openings["mlx5_0"], h.Trials = Opening{Err: noDevice("no driver; install it")}, nil
		},
		`failure trial: denied -> see dmesg.*` + deaf:           func(h *Host) { h.Trials[tried] = denied },
		`failure trial: the node GUID is 0.* -> .*MAC.*` + deaf: func(h *Host) { h.Trials[tried], h.Ports[0].NodeGUID = denied, 0 },
		`failure trial: peer unreachable -> .*subnet manager`: func(h *Host) {
			infiniBand(h)
			h.Trials[tried] = verbs.ErrUnreachable
		},

		`note lockable memory: 8192 KiB.* 102 idle.* -> .*ulimit`: func(h *Host) { h.MemoryLimit = 8 << 20 },
		`note lockable memory: .* about 292 idle`:                 func(h *Host) { h.MemoryLimit, h.Openings["mlx5_0"] = 8<<20, Opening{} },
		`note lockable memory: .* at most 292 idle`:               func(h *Host) { h.MemoryLimit, h.Openings = 8<<20, nil },
		`warning lockable memory: 128 KiB`:                        func(h *Host) { h.MemoryLimit = 128 << 10 },
		`failure lockable memory: 64 KiB`:                         func(h *Host) { h.MemoryLimit = 64 << 10 },

		`warning port: down -> check the cable, then ip link set eth2 up`: func(h *Host) { h.Ports[0].Up = false },
		`warning port: down -> .*subnet manager`:                          func(h *Host) { infiniBand(h).Up = false },
		`warning port: .*namespace -> .*a macvlan, `:                      func(h *Host) { unusable(h).Device = provider.Device{Name: "mlx5_0"} },
		`warning port: has no IPoIB.* -> load ib_ipoib`:                   func(h *Host) { infiniBand(h).Interface = "" },
		`note port: RoCE is off -> turn it on`:                            func(h *Host) { unusable(h).Err = errors.New("RoCE is off; turn it on") },
		`warning addresses: has no address.* -> ip address add`:           func(h *Host) { unusable(h).Addrs = addrs("fe80::1%eth2") },
		`note addresses: Linux gives the addresses of eth2 to mlx5_0 -> nothing, if .*standby`: func(h *Host) {
			standby := rocePort("mlx5_1", "eth2", "10.0.0.5")
			standby.Addrs = nil
			h.Ports = append(h.Ports, standby)
		},
		`warning addresses: Linux gives it none.* -> .*GID table`: func(h *Host) {
			unusable(h).Addrs, h.Addressed = nil, map[string]bool{"eth2": true}
		},
		`warning addresses: \[10.0.0.5\] have no GID`: func(h *Host) { h.Ports[0].GIDs = nil },
		`note MTU: 1024 .* -> .*4200`:                 func(h *Host) { h.Ports[0].MTU = 1024 },
		`note subnet: only the kernel's one path.*: denied -> allow`: func(h *Host) {
			h.SubnetAccess = map[string]error{portName(*infiniBand(h)): denied}
		},
		`note port mapper: iwpmd does not run.* -> .*start iwpmd`: func(h *Host) { h.Ports[0].Network = rdmacore.IWARP },
		`note port mapper: iwpmd runs.* -> .*FailureTimeout`: func(h *Host) {
			h.Ports[0].Network, h.MapperPortUsers = rdmacore.IWARP, addrs("0.0.0.0")
		},

		`warning descriptors: at most 256.* -> .*ulimit -n`: func(h *Host) { h.Descriptors = 256 },
		`note netlink: denied.* -> allow AF_NETLINK`:        func(h *Host) { h.NoNetlink = denied },
		`note user: .*drops its privileges.* -> start`:      func(h *Host) { h.Root = true },
		`note environment: would let mlx5 abort.* -> unset`: func(h *Host) { h.SingleThreaded = true },

		`warning software iWARP: denied -> .*TCP`:                     func(h *Host) { h.NoTCP = denied },
		`note software RoCE: at most 208 KiB.* -> .*rmem_max=4194304`: func(h *Host) { h.SocketBuffer = 212992 },
		`note software RoCE: is taken on every address`:               func(h *Host) { h.RoCEPortUsers = addrs("10.0.0.5", "::") },
		`note software RoCE: is taken on \[10.0.0.5\]`:                func(h *Host) { h.RoCEPortUsers = addrs("10.0.0.5") },
		`note software RoCE: cannot tell whether it is free`:          func(h *Host) { h.NoUDPTable = denied },
		`note software RoCE: denied -> use iWARP`:                     func(h *Host) { h.NoSoftwareRoCE = denied },
	} {
		h := healthy()
		fault(&h)
		assert.Regexp(t, "^"+want+".*$", problems(t, h))
	}
}

func TestOneWorkingDeviceOfThreeIsANote(t *testing.T) {
	h := healthy()
	for i, iface := range []string{"", "eth4"} {
		name := fmt.Sprint("mlx5_", i+1)
		port := rocePort(name, "eth4", "10.0.1.5")
		if iface == "" {
			port.Device = provider.Device{Name: name, Port: 1}
		}
		missing := fmt.Errorf("%w: the file of %s is missing; add it", verbs.ErrNoDevice, name)
		h.Ports = append(h.Ports, port)
		h.Nodes = append(h.Nodes, rdmacore.Finding{Name: name, Err: missing})
		h.Openings[name] = Opening{Err: missing}
	}
	got := problems(t, h)
	assert.Contains(t, got, "note device node: the file of mlx5_2 is missing -> add it")
	assert.NotRegexp(t, "failure|warning", got)
}

// Only a check's methods make findings, and each call that can report a problem passes a
// remedy. That covers the checks that TestExamine has no case for.
func TestEveryFindingHasARemedy(t *testing.T) {
	names, err := filepath.Glob("*.go")
	require.NoError(t, err)
	files := token.NewFileSet()
	calls := 0
	for _, name := range names {
		if name == "doctor.go" || strings.HasSuffix(name, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(files, name, nil, 0)
		require.NoError(t, err)
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.CompositeLit:
				assert.NotEqual(t, "Finding", types.ExprString(node.Type), files.Position(node.Pos()))
			case *ast.CallExpr:
				method, ok := node.Fun.(*ast.SelectorExpr)
				if ok && slices.Contains([]string{"found", "failed", "outcome"}, method.Sel.Name) {
					calls++
					assert.NotEqual(t, `""`, types.ExprString(node.Args[1]), files.Position(node.Pos()))
				}
			}
		}
	}
	require.Greater(t, calls, 20)
}
