package main

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func TestRequirementFlagsReachTheDialAndTheListener(t *testing.T) {
	server := start(t, strings.NewReader("pong"), "cat", "--listen", fmt.Sprint(conntest.Loopback(), ":0"), "--label", "rack=r7")
	dial := func(command string, args ...string) *invocation {
		return start(t, strings.NewReader("ping"), append([]string{command, "-n", "iwarp", "--probe-timeout", "1m", server.address()}, args...)...)
	}
	assert.Contains(t, dial("paths").exits(exitOK).stdout.String(), `Single points of failure: rack "r7"`)
	for _, command := range []string{"cat", "ping", "bench"} {
		assert.Contains(t, dial(command, "--require", "latency <= 1 ns").exits(exitFailure).stderr.String(), "(measured) is", command)
	}
	// This is the one connection that cat takes, so no probe was mistaken for it.
	assert.Equal(t, "pong", dial("cat", "--max-latency", "1m", "--service-rate", "1 Mb/s").exits(exitOK).stdout.String())
	assert.Equal(t, "ping", server.exits(exitOK).stdout.String())
}

func TestWrongRequirementFlags(t *testing.T) {
	for line, want := range map[string]string{
		"paths --max-latency 20 a:1":                    "want a number and a unit",
		"paths --min-bandwidth fast a:1":                `"fast"`,
		"paths --require rtt<1ms --max-latency 2ms a:1": "max-latency is given twice",
		"paths --also 10.0.0.1,b a:1":                   `"b"`,
		"paths --label rack a:1":                        "want KIND=NAME",
		"paths --json --dot a:1":                        "[dot json] were all set",
		"cat --listen :1 --survive port":                "[listen survive] were all set",
		"cat --listen :1 --advertise eth0":              "want none, or addresses",
	} {
		assert.Contains(t, start(t, nil, strings.Fields(line)...).exits(exitUsage).stderr.String(), want, line)
	}
}

func TestAdvertiseFlag(t *testing.T) {
	for value, want := range map[string]conn.Advertise{
		"None":                 {Off: true},
		"10.0.1.0/24, fd00::1": {Only: []netip.Prefix{netip.MustParsePrefix("10.0.1.0/24"), netip.MustParsePrefix("fd00::1/128")}},
	} {
		var flags connFlags
		cmd := new(cobra.Command)
		flags.addListen(cmd, new(string))
		require.NoError(t, cmd.Flags().Set("advertise", value))
		assert.Equal(t, want, flags.listenConfig().Advertise)
	}
}
