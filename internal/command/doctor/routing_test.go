package doctor

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestRouting(t *testing.T) {
	h := healthy()
	arp := verbs.Fix{Kind: verbs.FixARP, Interface: "eth2"}
	rule := verbs.Fix{Kind: verbs.FixRule, Prefix: netip.MustParsePrefix("10.0.0.5/24"), Table: 7403}
	h.Hazards = []netinfo.Hazard{{Interfaces: []string{"eth2", "eth3"}, Fixes: []verbs.Fix{arp, rule, arp}}}
	assert.Regexp(t, `^warning ARP and routes: one port answers ARP .*, and replies leave .* -> `+
		`sysctl -w \S+eth2.arp_ignore=1 \S+eth2.arp_announce=2; ip rule add from 10.0.0.5 lookup 7403$`, problems(t, h))

	h.Hazards, h.NoRouting = nil, syscall.EMFILE
	assert.Regexp(t, `^note ARP and routes: could not be checked.* -> raise ulimit -n`, problems(t, h))
}
