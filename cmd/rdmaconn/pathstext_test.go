package main

import (
	"strings"
	"testing"
	"testing/synctest"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestTextOfThreeLevels(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		text := onSimulated(t, threeLevels())(acrossThreeLevels).exits(exitOK).stdout.String()
		for line := range strings.Lines(text) {
			assert.LessOrEqual(t, utf8.RuneCountInString(line), lineWidth+len("\n"), line)
		}
		assert.Equal(t, 8, strings.Count(text, "4096 (r)"), "64 paths are in 8 rows:\n%s", text)
		assert.Regexp(t, `\n +17-32 +10.0.0.2 +lid 12-15>20-23 +4096 \(r\) +100Gbps \(r\)\n`, text)
		for _, want := range []string{
			"From 10.0.1.1 over ib/simulated, on sim0:2, NUMA node 0\n",
			`: cable "core2:2 - spine3:3" at 25Gbps` + "\n",
			"  2, 5, 12, 15: leaf1[4] > spine1[3] > core2[2] > spine3[1] > leaf3[1] > lid 21\n",
			`Bandwidth together: 200Gbps (reported), limited by local port "a/sim0/1" and`,
			`After the worst failure, that of switch "leaf1": 100Gbps (reported)`,
		} {
			assert.Contains(t, text, want)
		}
		assert.NotContains(t, text, "be seen")
	})
}

func TestTextSaysWhatIsUnseen(t *testing.T) {
	paths := []provider.Path{ethernetPath(1, 1), ethernetPath(2, 2)}
	for label := range uint32(3) {
		paths = append(paths, paths[0])
		paths[len(paths)-1].FlowLabel = label + 1
	}
	d := decided(t, "survive=port", paths...)
	text := strings.Join(strings.Fields(d.text()), " ")
	assert.Contains(t, text, "3-5 10.0.1.1 3 flows 10Gbps (r)")
	assert.Contains(t, text, `2: local port "eth2" and remote port "eth2" at 10Gbps; the links between the hosts cannot be seen`)
	assert.Contains(t, text, "Sharing could not be seen")

	r := d.report()
	assert.True(t, r.Paths[0].MiddleUnseen)
	assert.Len(t, r.Paths[0].Limits, 4)
	assert.Len(t, r.Paths[0].LimitedBy, 2)
	assert.True(t, r.Capacity.SharingUnseen)
	assert.Equal(t, figureOf[int64](20e9, qos.Reported), r.Capacity.Bandwidth)
	assert.Equal(t, figureOf[int64](10e9, qos.Reported), r.AfterFailure.Bandwidth)
}

func TestRefusalsReferToNumbers(t *testing.T) {
	// Each two share a port or a rack, and nothing is shared by all.
	paths := []provider.Path{ethernetPath(1, 1), ethernetPath(1, 2), ethernetPath(2, 1)}
	for i, name := range []string{"r1", "r2\x1b[2J\n", "r2\x1b[2J\n"} {
		paths[i].Components = append(paths[i].Components, qos.Component{Kind: "rack", Side: qos.Fabric, Name: name})
	}
	paths[1].Remedies = []provider.Remedy{{Side: qos.Remote, Command: "sysctl\x1b"}}
	paths[2].Remedies = paths[1].Remedies
	d := decided(t, "survive=port,rack", paths...)
	require.Error(t, d.err)
	text := d.text()
	assert.Contains(t, text, `2: Survive: it shares local port "eth1" with path 1`)
	assert.Contains(t, text, "To keep paths 2-3 to their own ports, run as root on the peer:\n  sysctl\\x1b\n")
	assert.NotContains(t, text+d.err.Error(), "->")
	assert.NotContains(t, text, "\x1b")
}

func TestSwitchesWithOneDescriptionAreToldApart(t *testing.T) {
	p := ethernetPath(1, 1)
	hops := []provider.Hop{{GUID: 1, Name: "sw", Out: 1}, {GUID: 2, Name: "sw", Out: 2}, {GUID: 3, Name: "a\tb", Out: 3}}
	p.InfiniBand = &provider.InfiniBandPath{Forward: hops, Return: hops[:1]}
	d := decided(t, "", p)
	assert.Contains(t, d.text(), `1: sw (0x0000000000000001)[1] > sw (0x0000000000000002)[2] > a\tb[3] > lid 0`)
	assert.Contains(t, d.graph(), `label="sw (0x0000000000000002)"`)
}
