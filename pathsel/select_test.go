package pathsel_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestSelect(t *testing.T) {
	paths := []provider.Path{
		rail("a", "x", 30*us, 100*qos.Gbps), rail("a", "y", 10*us, 25*qos.Gbps),
		rail("b", "y", 20*us, 40*qos.Gbps), rail("c", "z", 90*us, 10*qos.Gbps),
	}
	paths[3].MTU.Value = 4096
	for text, want := range map[string]string{
		"":                               "a-x",
		"class=low-latency":              "a-y",
		"latency<=25us":                  "a-y",
		"latency<=25us bw>=40G":          "b-y",
		"latency<=25us prefer=bandwidth": "b-y",
		"mtu>=4096":                      "c-z",
		"prefer=mtu":                     "c-z",
		"survive=port":                   "a-x b-y",
		"survive=port prefer=latency":    "a-y c-z",
		"bw>=120G":                       "a-x b-y",
		"bw>=150G":                       "a-x b-y c-z",
		"bw>=50G survive=port":           "a-x b-y c-z",
		"stripe=on":                      "a-x b-y c-z",
		"prefer-survive=port rtt<=20us":  "a-y b-y",
		"prefer-survive=port bw>=100G":   "a-x",
	} {
		need := parse(t, text)
		chosen, err := pathsel.Select(paths, need)
		if assert.NoError(t, err, text) {
			assert.Equal(t, want, names(chosen), text)
			assert.Equal(t, need, chosen[0].Need)
		}
	}
	assert.Equal(t, "a-y b-y a-x", names(pathsel.Rank(paths, parse(t, "latency<=30us"))))
	assert.Zero(t, paths[0].Need, "the caller's paths are left alone")
}

func TestSelectLimits(t *testing.T) {
	_, err := pathsel.Select(make([]provider.Path, 1<<16+1), qos.Requirements{})
	require.ErrorContains(t, err, "over the limit of 65536")
	_, err = pathsel.Select(fatTree(1, 4), qos.Requirements{MaxLatency: -1})
	require.ErrorContains(t, err, "negative")
	_, err = pathsel.Select(fatTree(1, 64), parse(t, "survive=switch"))
	require.ErrorContains(t, err, "and 4080 more")
	assert.Less(t, len(err.Error()), 4096)

	// Seven ports at one end cannot give eight paths.
	var mesh []provider.Path
	for i := range 7 * 40 {
		mesh = append(mesh, rail(fmt.Sprint(i%7), fmt.Sprint(i/7), us, qos.Gbps))
	}
	_, err = pathsel.Select(mesh, parse(t, "bw>=8G"))
	require.ErrorContains(t, err, "add up to at most 7Gbps")
}
