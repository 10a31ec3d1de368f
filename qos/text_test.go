package qos_test

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/qos"
)

func TestParseLatency(t *testing.T) {
	const us = time.Microsecond
	checkParser(t, qos.ParseLatency, map[string]time.Duration{
		"20us": 20 * us, "20µs": 20 * us, "20 μs": 20 * us, "20 usec": 20 * us, "1.5 MS": 1500 * us,
		"2 milliseconds": 2000 * us, "1 second": time.Second, "1m30s": 90 * time.Second, "0": 0,
	}, map[string]string{"20": "a unit", "-1ms": "a unit", "1 0ms": "a unit", "": "a unit"})
}

func TestParseRequirements(t *testing.T) {
	all := qos.Requirements{
		MaxLatency: 20 * time.Microsecond, MinBandwidth: 25 * qos.Gbps, MinMTU: 4096, Survive: "port,rack",
		ServiceRate: qos.Gbps, Class: qos.LowLatency,
		Prefer: qos.Preferences{Best: qos.MTU, Survive: qos.Switch, Stripe: true},
	}
	const printed = "max-latency=20us min-bandwidth=25Gbps min-mtu=4096 survive=port,rack service-rate=1Gbps " +
		"class=low-latency prefer=mtu prefer-survive=switch stripe=true"
	assert.Equal(t, printed, all.String())
	checkParser(t, qos.ParseRequirements, map[string]qos.Requirements{
		"": {}, "none": {}, printed: all,
		"latency <= 20 µs, bandwidth ≥ 25 Gb/s; MTU>4k, survive: rack, port, rate<1G,class=low latency " +
			"prefer=MTU PreferSurvive=switch stripe=on": all,
	}, map[string]string{
		"25Gbps": "want terms", "fast latency=1ms": "want terms", "speed=1G": "unknown requirement",
		"latency>=1ms": "cannot take", "survive<port": "cannot take", "latency= mtu=1": "no value",
		"rtt=1ms latency=2ms": "twice", "latency=20": "bad latency", "mtu=-1": "bad MTU", "mtu=2048k": "bad MTU",
		"latency=1ms stripe": "bad latency", "stripe=maybe": "true or false", "prefer=cheap": "unknown goal",
		strings.Repeat("a", 5000): "over the limit",
	})
}

func TestJSON(t *testing.T) {
	type settings struct {
		Need   qos.Requirements
		Label  qos.Label
		Figure qos.Figure[qos.Rate]
		Part   qos.Component
	}
	const text = `{"Need":"survive=port class=bulk","Label":"rack=r1@eth0","Figure":{"Value":"25Gbps","Source":"measured"},` +
		`"Part":{"Kind":"port","Side":"remote","Name":"eth0","Source":"reported"}}`
	var s settings
	require.NoError(t, json.Unmarshal([]byte(text), &s))
	assert.Equal(t, "25Gbps (measured)", s.Figure.String())
	again, err := json.Marshal(s)
	require.NoError(t, err)
	assert.JSONEq(t, text, string(again))

	require.Error(t, s.Need.UnmarshalText([]byte("mtu=1 latency=x")))
	assert.Equal(t, qos.Requirements{Survive: qos.Port, Class: qos.Bulk}, s.Need, "bad text changes nothing")
}

func FuzzParseRequirements(f *testing.F) {
	fuzzParser(f, qos.ParseRequirements, "latency<=20us,bw>25 Gb/s mtu=4k survive=port,rack class=3/4 prefer=mtu stripe=on")
}
