package qos_test

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/qos"
)

func TestLabel(t *testing.T) {
	subnet := netip.MustParsePrefix("10.0.1.0/24")
	checkParser(t, qos.ParseLabel, map[string]qos.Label{
		"Rack = Row 1":                {Kind: "rack", Name: "Row 1"},
		"\ufeffrack\u00a0= “r–1”\r\n": {Kind: "rack", Name: "“r–1”"},
		"power=a@eth0.10":             {Kind: "power", Name: "a", Interface: "eth0.10"},
		"switch=s1@10.0.1.9/24":       {Kind: qos.Switch, Name: "s1", Prefix: subnet},
		"port=p@fd00::1":              {Kind: qos.Port, Name: "p", Prefix: netip.MustParsePrefix("fd00::1/128")},
	}, map[string]string{
		"rack": "KIND=NAME", "rack=a@": "KIND=NAME", "rack=": "needs a name", "=a": "one kind", "a,b=c": "one kind",
		"rack=a@10.0.1/24": "bad address", "rack=a@10.0.1.256": "bad address", "rack=a\nb": "printable",
	})

	in, out := netip.MustParseAddr("10.0.1.5"), netip.MustParseAddr("10.0.2.5")
	covers := func(l qos.Label, side qos.Side, addr netip.Addr, iface string) bool {
		_, ok := l.Component(side, addr, iface)
		return ok
	}
	assert.True(t, covers(qos.Label{}, qos.Local, out, "eth0"))
	assert.False(t, covers(qos.Label{}, qos.Remote, out, ""))
	assert.True(t, covers(qos.Label{Prefix: subnet}, qos.Remote, in, ""))
	assert.False(t, covers(qos.Label{Prefix: subnet}, qos.Local, out, "eth0"))
	assert.True(t, covers(qos.Label{Interface: "eth0"}, qos.Local, out, "eth0"))
	assert.False(t, covers(qos.Label{Interface: "eth0"}, qos.Local, out, "eth1"))
	assert.False(t, covers(qos.Label{Interface: "eth0"}, qos.Remote, out, "eth0"))
}

func FuzzParseLabel(f *testing.F) { fuzzParser(f, qos.ParseLabel, "a=b@eth0", "a=b@::1/64", "a=b@::1") }
