package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParsePorts(t *testing.T) {
	for arg, want := range map[string]string{
		"12": "[LID 12]", "0x0C": "[LID 12]", "012": "[LID 12]", "LID=12, gid=fd00::1": "[LID 12 GID fd00::1]",
		"fe80:0000:0000:0000:0002:c903:0001:0002,fec0::1": "[GID fe80::2:c903:1:2 GID fec0::1]",
		"lid:12": "[]", "[fe80::1%eth0]:7471": "[]", "fd00::1": "[]", "10.0.0.1": "[]", "storage": "[]",
	} {
		ports, err := parsePorts(arg)
		require.NoError(t, err, arg)
		assert.Equal(t, want, fmt.Sprint(ports), arg)
	}
	for line, want := range map[string]string{
		"0": "want 1 to 49151", "0xc000": "want 1 to 49151", "lid=x": "bad LID", "gid=10.0.0.1": "bad GID",
		"12,storage": "neither a LID nor a GID", "12 --probe latency": "--probe needs HOST:PORT",
		strings.Repeat("1,", 64) + "1": "the limit is 64",
	} {
		assert.Contains(t, start(t, nil, strings.Fields("paths "+line)...).exits(exitUsage).stderr.String(), want)
	}
	assert.Contains(t, start(t, nil, "paths", "-n", "iwarp", "12").exits(exitFailure).stderr.String(), "needs an InfiniBand adapter")
}
