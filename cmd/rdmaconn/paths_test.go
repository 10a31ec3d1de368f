package main

import (
	"encoding/json"
	"net/netip"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// twoSpines is a subnet with one port on each host, and two routes in each direction.
func twoSpines(secondLeaf string) *simfabric.Fabric {
	f := simfabric.New(simfabric.Config{Kind: simfabric.InfiniBand, LMC: 1})
	for i, name := range []string{"leaf1", secondLeaf} {
		f.Host("ab"[i:i+1]).AddDevice().AddPort(f.Switch(name), netip.AddrFrom4([4]byte{10, 0, 0, byte(1 + i)}))
		f.Connect(f.Switch(name), f.Switch("spine1"))
		f.Connect(f.Switch(name), f.Switch("spine2"))
	}
	return f
}

const railsReport = `   PATHS  TO        MTU       BANDWIDTH    LATENCY     REACHABLE
From 10.1.0.1 over roce/simulated, on sim0:1
   1      10.1.0.2  4096 (r)  100Gbps (r)  2.01ms (m)  yes (m)
   5      10.2.0.2  4096 (r)  -            -           no (r)
   8      10.3.0.2  4096 (r)  -            -           no (r)
From 10.2.0.1 over roce/simulated, on sim1:1
   2      10.1.0.2  4096 (r)  -            -           no (r)
*  4      10.2.0.2  4096 (r)  25Gbps (r)   20µs (m)    yes (m)
   9      10.3.0.2  4096 (r)  -            -           no (r)
From 10.3.0.1 over roce/simulated, on sim2:1
   3      10.1.0.2  4096 (r)  -            -           no (r)
   6      10.2.0.2  4096 (r)  -            -           no (r)
   7      10.3.0.2  4096 (r)  100Gbps (r)  -           no (m)
* is chosen. Figures are (m)easured, (r)eported or (c)onfigured.

Limited by:
  1: local port "a/sim0/1" and remote port "b/sim0/1" at 100Gbps
  4: remote port "b/sim1/1" at 25Gbps

Depend on:
  1, 5, 8: local port "a/sim0/1", local device "a/sim0"
  1: switch "rail1"
  1-3: remote port "b/sim0/1", remote device "b/sim0"
  2, 4, 9: local port "a/sim1/1", local device "a/sim1"
  3, 6-7: local port "a/sim2/1", local device "a/sim2"
  4: switch "rail2"
  4-6: remote port "b/sim1/1", remote device "b/sim1"
  7: switch "rail3"
  7-9: remote port "b/sim2/1", remote device "b/sim2"

Not chosen:
  1: MaxLatency: 2.01ms (measured) is 1.01ms over 1ms
  2-3, 5-6, 8-9: Reachable: peer unreachable: no working links lead there
  7: Reachable: connect: peer unreachable

Chosen: 4 (requirements: max-latency=1ms)
Bandwidth: 25Gbps (reported), limited by remote port "b/sim1/1" at 25Gbps
Single points of failure: local port "a/sim1/1", local device "a/sim1", switch "rail2", remote
    port "b/sim1/1", remote device "b/sim1"
`

func TestPathsTable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rdmaconn := onSimulated(t, unequalRails())
		report := rdmaconn("paths --max-latency 1ms 10.1.0.2:7471").exits(exitOK).stdout.String()
		assert.Equal(t, railsReport, regexp.MustCompile(`(connect: peer unreachable).*`).ReplaceAllString(report, "$1"))

		refused := rdmaconn("paths --max-latency 1ms --min-bandwidth 40Gbps 10.1.0.2:7471").exits(exitFailure)
		assert.Contains(t, refused.stdout.String(), "MinBandwidth: 25Gbps (reported) is 15Gbps under 40Gbps\n")
		assert.NotContains(t, refused.stdout.String(), "Chosen")
		assert.Contains(t, refused.stderr.String(), "rdmaconn: no path meets max-latency=1ms min-bandwidth=40Gbps")
		assert.Equal(t, 1, strings.Count(refused.stderr.String(), "\n"), "the reasons are not given twice")
	})
}

func TestPathsTakesWhatTheOperatorKnows(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rdmaconn := onSimulated(t, unequalRails())
		const unprobed = "paths 10.1.0.2:7471 --probe none --max-latency 9us "
		assert.Contains(t, rdmaconn(unprobed).exits(exitFailure).stdout.String(), "the latency is unknown")
		out := rdmaconn(unprobed + "--assume-latency 8us --assume-bandwidth 1Gbps --also 10.2.0.2,10.3.0.2 " +
			"--survive power --label power=x@sim0p1 --label power=x@sim1p1 --label power=y@sim2p1").exits(exitOK).stdout.String()
		assert.Regexp(t, `From 10\.1\.0\.1 .*\n\* .* 10\.1\.0\.2 .* 1Gbps \(c\) +8µs \(c\)`, out)
		assert.Regexp(t, `\n\* .* 10\.3\.0\.2 `, out)
		assert.Contains(t, out, "something unknown; the figure is configured, and the slowest link has 100Gbps")
	})
}

func TestPathsJSON(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rdmaconn := onSimulated(t, twoSpines("leaf2"))
		report := func(line string, code int) (r pathsReport, text string) {
			text = rdmaconn("paths --json " + line).exits(code).stdout.String()
			require.NoError(t, json.Unmarshal([]byte(text), &r))
			return r, text
		}
		r, _ := report("--class bulk --prefer-survive switch 10.0.0.2:7471", exitOK)
		require.Len(t, r.Paths, 4)
		require.Len(t, r.Chosen, 2)
		first, second := r.Paths[r.Chosen[0]-1].InfiniBand, r.Paths[r.Chosen[1]-1].InfiniBand
		assert.ElementsMatch(t, []string{"spine1", "spine2"}, []string{first.Forward[1].Name, second.Forward[1].Name})
		assert.EqualValues(t, 2, first.ServiceLevel)
		assert.Equal(t, figureOf[int64](100e9, qos.Reported), r.Paths[0].Bandwidth)
		assert.Contains(t, r.SharedByChosen, componentReport{qos.Switch, qos.Fabric, "leaf2", qos.Reported})

		r, text := report("--probe none --survive switch 10.0.0.2:7471", exitFailure)
		assert.Contains(t, r.Error, `every acceptable path depends on switch "leaf1", switch "leaf2"`)
		assert.Equal(t, "Survive", r.Paths[3].Misses[0].Requirement)
		assert.Contains(t, strings.Join(strings.Fields(text), ""), `"latency_ns":{"value":null,"source":"unknown"}`)

		r, text = report("10.9.9.9:7471", exitFailure)
		assert.Contains(t, r.Error, "10.9.9.9")
		assert.Contains(t, text, `"paths": []`)
	})
}
