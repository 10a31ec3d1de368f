package qos_test

import (
	"testing"

	"github.com/rdmaconn/rdmaconn/qos"
)

func TestMistakesNameTheRightForm(t *testing.T) {
	checkParser(t, qos.ParseRequirements, nil, map[string]string{
		"bw>=10Gbps rate<=1Gbps":      `"bw>=10Gbps" contradicts "rate<=1Gbps"`,
		"rate<=1Gbps bw>=10Gbps":      "write service-rate=1Gbps",
		"class=bulk dscp=26":          `class is given twice, as "class=bulk" and "dscp=26"`,
		"stripe stripe=off":           "stripe is given twice",
		"survive=port survive=switch": `did you mean "survive=port,switch"?`,
		"lat>=5us":                    `did you mean "lat<=5us"?`,
		"bw<=1G":                      "The cap on a connection is service-rate",
		"max-bandwidth=1G":            "the cap on a connection is service-rate",
		"rate>=1G":                    `"bw>=1G" for what the path must have`,
		"survive>port":                `did you mean "survive=port"?`,
		"bandwdth>=1G":                `did you mean "bandwidth"?`,
		"survice=port":                `did you mean "survive"?`,
		"prefer=latnecy":              `did you mean "latency"?`,
		"prefer=numa":                 "prefer-numa=0",
		"25Gbps":                      `did you mean "min-bandwidth=25Gbps"?`,
		"bw>=25 Gb/s 5 us":            `stray "5 us" in the requirements: did you mean "max-latency=5 us"?`,
		"lat<5us bulk":                `did you mean "class=bulk"?`,
		"lat<5us, swich":              `did you mean "survive=switch"?`,
		"lat<5us strpie":              `did you mean "stripe"?`,
		"--survive port":              `did you mean "survive=port"?`,
		"lat<5us or bw>1G":            `stray "or"`,
		"survive=port or bw>1G":       `stray word "or"`,
		"lat<5us and":                 `stray "and"`,
		"and lat<5us":                 `stray "and"`,
		"lat<5us no stripe":           `stray "no"`,
		"survive=port no stripe":      `stray word "no"`,
		"mtu=4,096":                   "bad MTU",
		"lat<5\xb5s":                  "not UTF-8",
	})
}
