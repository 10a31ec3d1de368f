package netinfo

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestCommandTakesNoShellSyntaxFromAPeer(t *testing.T) {
	subnet := netip.MustParsePrefix("10.0.0.0/24")
	for name, want := range map[string]string{
		"eth0.7": "eth0/7", "wan+1": "wan+1", "a;id;b": "INTERFACE", "-p": "INTERFACE", "a\nb": "INTERFACE", "a`id`": "INTERFACE",
	} {
		assert.Equal(t, "sysctl -w net.ipv4.conf."+want+".arp_ignore=1 net.ipv4.conf."+want+".arp_announce=2",
			Command(verbs.Fix{Kind: verbs.FixARP, Interface: name}))
	}
	assert.Equal(t, "ip route replace 10.0.0.0/24 dev INTERFACE table 7401",
		Command(verbs.Fix{Kind: verbs.FixRoute, Interface: "a\nb", Prefix: subnet, Table: 7401}))
	for _, f := range []verbs.Fix{
		{Kind: verbs.FixARP},
		{Kind: verbs.FixRoute, Interface: "eth0", Prefix: subnet, Table: 254},
		{Kind: verbs.FixSubnetRule, Prefix: subnet, Table: 254},
		{Kind: verbs.FixLongerRoutes},
		{Kind: verbs.FixNeighbour},
		{Kind: 99, Interface: "eth0", Prefix: subnet, Table: 7401},
	} {
		assert.Empty(t, Command(f), f)
	}
}
