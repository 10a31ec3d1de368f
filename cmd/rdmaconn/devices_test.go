package main

import (
	"encoding/json"
	"regexp"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestDevices(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := unequalRails()
		f.Host("a").Port(2).Link().Down()
		f.Host("a").Port(1).Device().SetNUMANode(qos.NewNUMANode(0))
		rdmaconn := onSimulated(t, f)
		assert.Equal(t, `PROVIDER        DEVICE  PORT  INTERFACE  STATE  MTU   RATE     NUMA  ADDRESSES
roce/simulated  sim0    1     sim0p1     up     4096  100Gbps  -     10.1.0.1
roce/simulated  sim1    1     sim1p1     up     4096  100Gbps  0     10.2.0.1
roce/simulated  sim2    1     sim2p1     down   4096  100Gbps  -     10.3.0.1
`, rdmaconn("devices").exits(exitOK).stdout.String())
		text := rdmaconn("devices --json").exits(exitOK).stdout.String()
		assert.Equal(t, []string{`"numa_node": 0`}, regexp.MustCompile(`"numa_node": \w+`).FindAllString(text, -1))
		assert.Equal(t, "There are no devices.\n", rdmaconn("devices --network ib").exits(exitOK).stdout.String())
	})

	var report devicesReport
	require.NoError(t, json.Unmarshal([]byte(start(t, nil, "devices", "--json").exits(exitOK).stdout.String()), &report))
	require.Len(t, report.Providers, len(conn.SystemProviders()))
	text := start(t, nil, "devices").exits(exitOK).stdout.String()
	for _, r := range report.Providers {
		assert.NotEqual(t, r.Error == "", len(r.Devices) == 0, "%s has either ports or a reason", r.Provider)
		assert.Contains(t, text, r.Error)
	}
	assert.Regexp(t, `iwarp/software .* up .* 127\.0\.0\.1`, text)
}
