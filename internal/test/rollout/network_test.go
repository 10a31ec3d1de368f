//go:build lab

package rollout

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// service is the address that clients dial. No interface has it.
var service = netip.MustParseAddrPort("198.19.200.1:8000")

// A pod is a network namespace for a server. Pods are numbered from 1.
type pod struct {
	number int
	// enter is a command that runs its arguments in the namespace.
	enter string
}

func (p pod) addr() string { return fmt.Sprintf("198.19.%d.2", 100+p.number) }

// The isolated test's namespace is both the clients' host, at the link's near end, and the
// router at its far end. Only the router tracks connections. Whatever DNAT does not take is
// dropped, so UDP to the service gets no answer.
const routerScript = `set -e
echo 1 >/proc/sys/net/ipv4/ip_forward
near=$(ip -brief addr show to %[1]v | cut -d' ' -f1)
ip route add %[2]v dev $near src %[1]v table 10
ip route add blackhole %[2]v
nft -f - <<END
table ip service {
	chain sent { type filter hook output priority raw; notrack; }
	chain received { type filter hook prerouting priority raw; iif $near notrack; }
	chain spread { type nat hook prerouting priority dstnat; }
}
END`

// Table 10 sends the pod's packets back over the link.
const podScript = `set -e
mount -t sysfs sys /sys
ip link set lo up
ip link add eth0 type veth peer name pod$N netns 1
ip addr add 198.19.10$N.2/24 dev eth0
ip link set eth0 up
ip route add default via 198.19.10$N.1
nsenter -t 1 -n bash -ec "ip addr add 198.19.10$N.1/24 dev pod$N; ip link set pod$N up; ip rule add pref 1$N iif pod$N lookup 10"
until ip link show eth0 | grep -q 'state UP'; do sleep 0.01; done
echo "ready $$"
exec sleep infinity`

// newNetwork makes two pods, beyond a link of the given shape.
func newNetwork(t *testing.T, shape lab.Shape) []pod {
	link := lab.NewLink(t, shape)
	lab.Host.Run(t, routerScript, link.Near, service.Addr())
	var pods []pod
	for number := 1; number <= 2; number++ {
		holder := lab.Host.Start(t, "N=%d unshare --net --mount bash -c %s", number, lab.Quote(podScript))
		pid := holder.WaitFor(`^ready (\d+)`)[1]
		pods = append(pods, pod{number: number, enter: "nsenter --net --mount --target " + pid})
	}
	return pods
}

// spreadOver sends new connections to the pods in turn. Open connections stay where they are.
func spreadOver(t *testing.T, pods ...pod) {
	var targets []string
	for i, p := range pods {
		targets = append(targets, fmt.Sprintf("%d : %s", i, p.addr()))
	}
	rule := fmt.Sprintf("ip daddr %v tcp dport %d dnat to numgen inc mod %d map { %s }",
		service.Addr(), service.Port(), len(pods), strings.Join(targets, ", "))
	lab.Host.Run(t, "nft 'flush chain ip service spread; add rule ip service spread %s'", rule)
}
