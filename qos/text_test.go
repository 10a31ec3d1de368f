package qos_test

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdmaconn/rdmaconn/qos"
)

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
		"latency <= 20 µs, bandwidth ≥ 25 Gb/s; MTU>4k, survive: rack, port, service-rate<1G,class=low latency " +
			"prefer=MTU PreferSurvive=switch stripe=on": all,
	}, map[string]string{
		"fast latency=1ms": "want terms", "speed=1G": "unknown requirement",
		"latency>=1ms": "cannot take", "survive<port": "cannot take", "latency= mtu=1": "no value",
		"rtt=1ms latency=2ms": "twice", "latency=20": "bad latency", "mtu=-1": "bad MTU", "mtu=2048k": "bad MTU",
		"stripe=maybe": "true or false", "prefer=cheap": "unknown goal",
		strings.Repeat("a", 5000): "over the limit",
	})
}

// checkTexts checks that each text parses to the requirements that print as its value.
func checkTexts(t *testing.T, cases map[string]string) {
	t.Helper()
	for text, want := range cases {
		got, err := qos.ParseRequirements(text)
		if assert.NoError(t, err, text) {
			assert.Equal(t, want, got.String(), text)
		}
	}
}

func TestShortForms(t *testing.T) {
	checkTexts(t, map[string]string{
		"survive=port and bw>=1Gbps":            "min-bandwidth=1Gbps survive=port",
		"survive=port and switch, and lat<5us":  "max-latency=5us survive=port,switch",
		"lat<=5us && bw=>100GbE":                "max-latency=5us min-bandwidth=100Gbps",
		"survive=port stripe":                   "survive=port stripe=true",
		"survive=port, stripe":                  "survive=port stripe=true",
		"survive=port and stripe and mtu==4k":   "min-mtu=4096 survive=port stripe=true",
		"stripe":                                "stripe=true",
		"Stripe and lat<5µs":                    "max-latency=5us stripe=true",
		"lat<5us,stripe,prefer=bw":              "max-latency=5us prefer=bandwidth stripe=true",
		"survive=cable numa=0":                  "survive=cable prefer-numa=0",
		"near: Node 1":                          "prefer-numa=1",
		"prefer=lat":                            "prefer=latency",
		"class=AF41":                            "class=34/0",
		"dscp=26":                               "class=26/0",
		"DSCP: ef":                              "class=46/0",
		"bw>=10 gigabit rate<=10G":              "min-bandwidth=10Gbps service-rate=10Gbps",
		"--min-bandwidth=1G --stripe":           "min-bandwidth=1Gbps stripe=true",
		"\ufeffbw\u00a0≥\u00a025\u202fGb/s\r\n": "min-bandwidth=25Gbps",
		"“max\u2011latency ⩽ 5 µs”":             "max-latency=5us",
		"survive=\"port,rack\"\u200b":           "survive=port,rack",
		"# was mtu=1\r\nsurvive=port # or more\r\nstripe\r\n": "survive=port stripe=true",
		"# nothing": "none",
	})
}

// The release e826a8f gave these results, and programs may have stored the texts.
func TestReleasedMeanings(t *testing.T) {
	checkTexts(t, map[string]string{
		"survive=port rack power":                 "survive=port,power,rack",
		"survive=pod,pdu,sport,swatch":            "survive=pdu,pod,sport,swatch",
		"survive=nic":                             "survive=nic",
		"survive=stripe":                          "survive=stripe",
		"survive=port,stripe":                     "survive=port,stripe",
		"survive=port + stripe":                   "survive=port,stripe",
		"survive=none,port":                       "survive=port",
		"survive=example.com/zone;mtu:4 KiB":      "min-mtu=4096 survive=example.com/zone",
		"min-bandwidth=10Gbps service-rate=1Gbps": "min-bandwidth=10Gbps service-rate=1Gbps",
		"bw>1G rate<10G":                          "min-bandwidth=1Gbps service-rate=10Gbps",
		"bw>1G rate=0":                            "min-bandwidth=1Gbps",
		"MAX_LATENCY=5m":                          "max-latency=5m0s",
		"bw=1GiB/s":                               "min-bandwidth=8.589934592Gbps",
		"class=026":                               "class=26/0",
		"class=18":                                "class=18/0",
		"stripe =0":                               "none",
	})
}

func TestStringParsesBack(t *testing.T) {
	words := []string{"port", "cable", "nic", "and", "or", "stripe", "bw", "--stripe", "survive", "1", "a.b/c"}
	kinds := rapid.Custom(func(t *rapid.T) qos.Domains {
		return qos.Domains(strings.Join(rapid.SliceOf(rapid.SampledFrom(words)).Draw(t, "kinds"), ",")).And()
	})
	rapid.Check(t, func(t *rapid.T) {
		number := func() int64 { return rapid.Int64Min(0).Draw(t, "number") }
		class, err := qos.NewClass(int(number()%64), int(number()%4096))
		require.NoError(t, err)
		want := qos.Requirements{
			MaxLatency: time.Duration(number()), MinBandwidth: qos.Rate(number()), MinMTU: rapid.IntMin(0).Draw(t, "mtu"),
			Survive: kinds.Draw(t, "survive"), ServiceRate: qos.Rate(number()), Class: class,
			Prefer: qos.Preferences{Best: qos.Goal(number() % 4), Survive: kinds.Draw(t, "prefer"), Stripe: number()%2 == 0},
		}
		want.Prefer.Near = qos.NewNUMANode(int(number()%4) - 1)
		got, err := qos.ParseRequirements(want.String())
		require.NoError(t, err)
		require.Equal(t, want, got)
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
