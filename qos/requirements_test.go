package qos_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/qos"
)

func TestValidate(t *testing.T) {
	require.NoError(t, qos.Requirements{}.Validate())
	for want, r := range map[string]qos.Requirements{
		"MaxLatency": {MaxLatency: -1}, "MinBandwidth": {MinBandwidth: -1}, "MinMTU": {MinMTU: -1},
		"ServiceRate": {ServiceRate: -1}, "Class": {Class: 1 << 20}, "bad kind": {Survive: "a=b"},
		"Prefer.Best": {Prefer: qos.Preferences{Best: 9}},
	} {
		assert.ErrorContains(t, r.Validate(), want)
	}
}
