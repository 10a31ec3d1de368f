//go:build lab && linux

package pathsel_test

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The tests in this file dial from an isolated namespace, with the ports d1 and d2, to the
// namespace "far", with l1 and l2. The cables end in the namespace "net", on the bridge br1.
const twoHostsScript = `mount -t tmpfs run /run
	ip netns add far; ip netns add net; far ip link set lo up
	for b in br1 br2; do net ip link add $b up type bridge mcast_snooping 0; done
	for i in 1 2; do
		ip link add d$i up type veth peer name to-d$i netns net
		far ip link add l$i up type veth peer name to-l$i netns net
		for p in d$i l$i; do net ip link set to-$p master br1 up; done
	done`

// shellHelpers run a command in one namespace, or in those of both hosts. There $p begins
// the names of the host's ports, and $h is 1 or 2.
const shellHelpers = `set -e
	far() { ip netns exec far "$@"; }; net() { ip netns exec net "$@"; }
	both() { p=d h=1 bash -ec "$1"; p=l h=2 far bash -ec "$1"; }
	`

const (
	oneSubnet  = `both 'for i in 1 2; do ip addr add 10.0.0.$h$i/24 dev $p$i; done';`
	oneSubnet6 = `both 'for i in 1 2; do ip addr add fd00::$h$i/64 dev $p$i nodad; done';`
	twoSubnets = `both 'for i in 1 2; do ip addr add 10.0.$((i-1)).$h$i/24 dev $p$i; done';`
	twoBridges = `for p in d2 l2; do net ip link set to-$p master br2; done;`
	rules      = `both 'for i in 1 2; do ip route add 10.0.0.0/24 dev $p$i table $i; ip rule add from 10.0.0.$h$i lookup $i; done';`
	strictARP  = `both 'sysctl -qw net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2';`
	// staleEntries lead to l1 for the address of l2. A request from l2 would correct them, so it needs none.
	staleEntries = `for i in 1 2; do
		ip neigh add 10.0.0.22 dev d$i nud reachable lladdr $(far cat /sys/class/net/l1/address)
		far ip neigh add 10.0.0.1$i dev l2 lladdr $(cat /sys/class/net/d$i/address)
	done`
	// routed gives each port a subnet of its own, and makes "net" their router.
	routed = `net sysctl -qw net.ipv4.ip_forward=1
		for i in 1 2; do for e in d:1 l:2; do
			net ip link set to-${e%:*}$i nomaster; net ip addr add 10.${e#*:}.$i.254/24 dev to-${e%:*}$i
		done; done
		both 'for i in 1 2; do ip addr add 10.$h.$i.1/24 dev $p$i; done';`
	twoDefaults = `both 'for i in 1 2; do ip route add default via 10.$h.$i.254 metric $i; done';`

	// A remedy must leave each of the listener's addresses its route to a third network.
	thirdNetwork = `far ip link add side up type veth peer name side-far
		far ip link set side-far up; far ip route add 10.3.0.0/24 dev side`
	thirdNetworkIsReached = `for a in $(far ip -o -4 addr show scope global | awk -F'[ /]+' '{print $4}'); do
		far ip route get 10.3.0.2 from $a | grep 'dev side'
	done`
)

func shell(t *testing.T, script string) {
	t.Helper()
	lab.Host.Run(t, "%s", shellHelpers+script)
}

func softwareOf(network string) []provider.Provider {
	if network == "roce" {
		return []provider.Provider{roce.Software(roce.Config{})}
	}
	return []provider.Provider{iwarp.Software(iwarp.Config{})}
}

// betweenTwoHosts sets up the namespaces, runs serve in "far", and reports whether the
// caller is now the dialer.
func betweenTwoHosts(t *testing.T, setup string, serve func()) bool {
	if lab.Role() == "listener" {
		serve()
		fmt.Println("listening")
		_, _ = io.Copy(io.Discard, os.Stdin)
		return false
	}
	t.Parallel()
	if !lab.Isolate(t) {
		return false
	}
	shell(t, twoHostsScript+"\n"+setup)
	// Linux starts to forward through a new link a little after it has a carrier.
	shell(t, `while { ip -br link; far ip -br link; net ip -br link; } | grep -E '^(to-)?[dl][12]@' | grep -qv ' UP '; do sleep 0.02; done`)
	lab.Host.Spawn(t, "listener", lab.Wrap("ip netns exec far")).WaitFor("listening")
	return true
}

// commandsIn returns the commands in an error's text, for this host and for the peer.
func commandsIn(err error) (here, there string) {
	near, far, _ := strings.Cut(err.Error(), "\n\ton the peer")
	only := func(text string) string {
		lines := slices.DeleteFunc(strings.Split(text, "\n"), func(l string) bool { return !strings.HasPrefix(l, "\t\t") })
		return strings.ReplaceAll(strings.Join(lines, "; "), "\t", "")
	}
	return only(near), only(far)
}

func requireEcho(t *testing.T, c net.Conn, when string) {
	t.Helper()
	require.NoError(t, c.SetDeadline(time.Now().Add(slowEnough)))
	_, err := c.Write([]byte("ping"))
	require.NoError(t, err, when)
	_, err = io.ReadFull(c, make([]byte, 4))
	require.NoError(t, err, when)
}

var survivePort = qos.Requirements{Survive: qos.Port}

// selectPair lists the paths and chooses two. Where some are silent, c has a short Timeout.
// A slow machine could make that listing miss a working path, and a patient one then decides.
func selectPair(t *testing.T, c pathsel.Config, address string, wantPair bool) (chosen []provider.Path, err error) {
	const patient = slowEnough / 3
	for _, timeout := range []time.Duration{cmp.Or(c.Timeout, patient), patient} {
		c.Timeout = timeout
		paths, listErr := c.Enumerate(t.Context(), "rdma", address)
		require.NoError(t, listErr)
		chosen, err = pathsel.Select(paths, survivePort)
		if err == nil || (!wantPair && len(reached(paths)) > 0) {
			break
		}
	}
	return chosen, err
}

func TestLabSurviveCoversBothEnds(t *testing.T) {
	const arp, rule, flush = "arp_ignore=1", "rule add from", "neigh flush"
	for name, tc := range map[string]struct {
		network, address, setup string
		// here and there are in the commands for each host. With neither, the pair is granted at once.
		here, there string
	}{
		"one subnet":            {"iwarp", "10.0.0.21", oneSubnet, arp, rule + " 10.0.0.22"},
		"one subnet, RoCE":      {"roce", "10.0.0.21", oneSubnet, arp, rule + " 10.0.0.22"},
		"IPv6":                  {"roce", "fd00::21", oneSubnet6, "", "ip -6 " + rule + " fd00::22"},
		"rules and arp_filter":  {"iwarp", "10.0.0.21", oneSubnet + rules + `both 'sysctl -qw net.ipv4.conf.all.arp_filter=1'`, "", ""},
		"strict rp_filter":      {"iwarp", "10.0.0.21", oneSubnet + strictARP + `both 'sysctl -qw net.ipv4.conf.all.rp_filter=1'`, rule, rule},
		"a stale entry":         {"roce", "10.0.0.21", oneSubnet + rules + strictARP + staleEntries, flush, ""},
		"two subnets, a switch": {"roce", "10.0.0.21", twoSubnets, arp, arp},
		"two default routes":    {"iwarp", "10.2.1.1", routed + twoDefaults + `far sysctl -qw net.ipv4.conf.l2.rp_filter=1`, "", "0.0.0.0/0 via 10.2.2.254 dev l2"},
		"a route to the peer's network": {
			"iwarp", "10.2.1.1", routed + `both 'for i in 1 2; do ip route add 10.0.0.0/14 via 10.$h.$i.254 metric $i; done'`,
			"", "10.0.0.0/14 via 10.2.2.254 dev l2",
		},
		"a multipath route": {
			"roce", "10.2.1.1", routed + `both 'ip route add default nexthop via 10.$h.1.254 nexthop via 10.$h.2.254'`, rule, rule,
		},
		"a rule for TCP": {
			"iwarp", "10.0.0.21", oneSubnet + rules + strictARP + `far ip rule add ipproto tcp sport 7471 lookup 1`, "", rule,
		},
	} {
		t.Run(name, func(t *testing.T) {
			providers := softwareOf(tc.network)
			serve := func() {
				serveEcho(t, conn.ListenConfig{Providers: providers, FailureTimeout: slowEnough}, tc.network, ":7471")
			}
			if !betweenTwoHosts(t, tc.setup, serve) {
				return
			}
			config, address := pathsel.Config{Providers: providers}, net.JoinHostPort(tc.address, "7471")
			if tc.network == "iwarp" {
				config.Timeout = time.Second // a socket that is bound to one port hears nothing on the other
			}
			if tc.here+tc.there != "" {
				_, err := selectPair(t, config, address, false)
				require.Error(t, err)
				t.Log(err)
				here, there := commandsIn(err)
				assert.Contains(t, here, tc.here)
				assert.Contains(t, there, tc.there)
				assert.Equal(t, []bool{tc.here == "", tc.there == ""}, []bool{here == "", there == ""})
				shell(t, thirdNetwork)
				shell(t, here+"\nfar bash -ec "+lab.Quote(there))
				shell(t, thirdNetworkIsReached)
			}
			chosen, err := selectPair(t, config, address, true)
			require.NoError(t, err)
			assert.True(t, chosen[0].MiddleUnseen)
			assert.Len(t, chosen[0].Limits, 4, "a port at each end, in each direction")

			d := conn.Dialer{Paths: pathsel.Use(chosen...), FailureTimeout: slowEnough}
			ports := []string{"d1", "d2", "l1", "l2"}
			var conns []net.Conn
			for range ports {
				c, err := d.Dial("rdma", address)
				require.NoError(t, err)
				defer c.Close()
				conns = append(conns, c)
			}
			for i, port := range ports {
				shell(t, "net tc qdisc add dev to-"+port+" root pfifo limit 0")
				requireEcho(t, conns[i], "while "+port+" receives nothing")
				shell(t, "net tc qdisc del dev to-"+port+" root")
			}
		})
	}
}

// serveUndescribed answers probes as the first release did: it lists the port beneath each
// address, and says nothing of a path.
func serveUndescribed(t *testing.T) {
	p := softwareOf("iwarp")[0].(verbs.Provider)
	devices, err := p.Devices()
	require.NoError(t, err)
	var listed []probe.Address
	for _, d := range devices {
		for _, addr := range d.Addrs {
			components, err := netinfo.Components(addr)
			require.NoError(t, err)
			listed = append(listed, probe.Address{Addr: addr, Networks: []string{"iwarp"}, Components: components})
		}
	}
	server := probe.NewServer(func() []probe.Address { return listed })
	l, err := p.Listen(netip.MustParseAddrPort("0.0.0.0:7471"), verbs.ListenConfig{})
	require.NoError(t, err)
	go func() {
		for {
			req, err := l.Next(t.Context())
			if err != nil {
				return
			}
			hello, _ := probe.Recognize(req.Params().PrivateData)
			if serve := server.Admit(req, hello, stream.Config{}, nil); serve != nil {
				go serve(t.Context())
			}
		}
	}()
}

func TestLabListenerThatDescribesNoPath(t *testing.T) {
	const sameLinkAddr = `ip neigh add 10.0.1.22 dev d2 lladdr $(far cat /sys/class/net/l1/address)
		ip neigh add 10.0.0.21 dev d1 lladdr $(far cat /sys/class/net/l1/address);`
	labels := []qos.Label{
		{Kind: qos.Port, Name: "a", Prefix: netip.MustParsePrefix("10.0.0.21/32")},
		{Kind: qos.Port, Name: "b", Prefix: netip.MustParsePrefix("10.0.0.22/32")},
	}
	for name, tc := range map[string]struct {
		address, setup string
		labels         []qos.Label
		refusal        string
	}{
		"two subnets":      {"10.0.0.21", twoSubnets + twoBridges, nil, ""},
		"one link address": {"10.0.0.21", twoSubnets + strictARP + sameLinkAddr, nil, "every acceptable path depends on remote port"},
		"one subnet":       {"10.0.0.21", oneSubnet + rules + strictARP, nil, "update it, or label"},
		"labelled":         {"10.0.0.21", oneSubnet + rules + strictARP, labels, ""},
		"routed":           {"10.2.1.1", routed + twoDefaults, nil, "update it, or label"},
	} {
		t.Run(name, func(t *testing.T) {
			if !betweenTwoHosts(t, tc.setup, func() { serveUndescribed(t) }) {
				return
			}
			config := pathsel.Config{Providers: softwareOf("iwarp"), Labels: tc.labels}
			_, err := selectPair(t, config, tc.address+":7471", tc.refusal == "")
			if tc.refusal == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, tc.refusal)
			}
		})
	}
}
