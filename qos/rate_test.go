package qos_test

import (
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/qos"
)

func TestParseRate(t *testing.T) {
	checkParser(t, qos.ParseRate, map[string]qos.Rate{
		"25Gbps": 25e9, "25 Gb/s": 25e9, " 25 gbit/s ": 25e9, "25G": 25e9, "25GbE": 25e9, "25 GBit/sec": 25e9,
		"2.5Gbps": 25e8, ".5 Tbps": 5e11, "100mbit": 1e8, "100 Mbits/s": 1e8, "56kbps": 56e3, "9600 bps": 9600,
		"1 GB/s": 8e9, "1GBps": 8e9, "2 Mbytes/s": 16e6, "512 MiB/s": 8 << 29, "0": 0, "1.1 B/s": 8,
		"9223372.036854775807Tbps": math.MaxInt64, "100GE": 1e11, "10GigE": 1e10, "1 Megabyte/s": 8e6, "25\u00a0Gb/s": 25e9,
	}, map[string]string{
		"": "a unit", "25": "a unit", "fast": "a unit", "-1Gbps": "a unit", "1e9bps": "a unit", "2,5Gbps": "a unit",
		"25 Gb/h": "25Gb/s", "25GB": "bits or", "25GBPS": "bits or", "0.5bps": "under one bit",
		"9223373Tbps": "too large", strings.Repeat("9", 1<<20): "too long", "25Gpbs": `did you mean "25Gbps"?`, "1e": "a unit",
	})
}

func TestRateString(t *testing.T) {
	for rate, want := range map[qos.Rate]string{
		0: "0bps", 999: "999bps", 1000: "1kbps", 100e6: "100Mbps", 25e8: "2.5Gbps", 1e9 + 1: "1.000000001Gbps",
		4e15: "4000Tbps", -1500: "-1.5kbps", math.MinInt64: "-9223372.036854775808Tbps",
	} {
		assert.Equal(t, want, rate.String())
	}
	assert.InDelta(t, 125e6, qos.Gbps.BytesPerSecond(), 0)
}

func FuzzParseRate(f *testing.F) { fuzzParser(f, qos.ParseRate, "25 Gb/s", "1.5MiB/s", "0", "5.G") }
