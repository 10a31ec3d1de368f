package main

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func TestMistakesInFlags(t *testing.T) {
	for line, want := range map[string]string{
		"paths --min-bandwdth 1G a:1":                          "did you mean --min-bandwidth?",
		"cat --rate 1G a:1":                                    "did you mean --service-rate?",
		"cat --plain a:1":                                      "did you mean --plain-tcp?",
		"cat --upgrade-to 10.0.0.0/8 a:1":                      "--upgrade-to needs --upgrade",
		"cat --upgrade --upgrade-to 10.0.0.0/33 a:1":           "want addresses and prefixes",
		"cat --upgrade --upgrade-to ::1 -l 127.0.0.1:0":        "[listen upgrade-to]",
		"cat --plain-tcp --plain-tcp-wait 1s a:1":              "--plain-tcp-wait needs --listen and --plain-tcp",
		"cat --plain-tcp --plain-tcp-wait -1s -l 127.0.0.1:0":  "PlainTCPWait -1s is outside",
		"cat --network rdma6 127.0.0.1:1":                      "127.0.0.1",
		"proxy --drain-timeout -1s --from-tcp 127.0.0.1:0 a:1": "--drain-timeout must not be negative",
		"paths --network rcoe a:1":                             `did you mean "roce"?`,
		"ping --dscp EF --require class=bulk a:1":              "--class 46/0 contradicts the requirement class=bulk",
		"paths --require bw>=10G --require rate<=1G a:1":       `"bw>=10G" contradicts "rate<=1G"`,
	} {
		assert.Contains(t, start(t, nil, strings.Fields(line)...).exits(exitUsage).stderr.String(), want, line)
	}

	server := start(t, nil, "bench", "--listen", fmt.Sprint(conntest.Loopback(), ":0"))
	refused := start(t, nil, "cat", "-n", "iwarp", "--probe-timeout", "1m", "--prefer-survive", "swich", server.address())
	assert.Contains(t, refused.exits(exitUsage).stderr.String(), `did you mean "switch"?`)
}

func TestMistakesThatThePathsShow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rdmaconn := onSimulated(t, unequalRails())
		stderr := func(flags string, code int) string {
			return rdmaconn("paths 10.1.0.2:7471 " + flags).exits(code).stderr.String()
		}
		assert.Empty(t, stderr("--lat 1s --bw 1G --mtu 1k --dscp AF41 --survive nic --prefer bw", exitOK))
		assert.Contains(t, stderr("--survive swich", exitFailure), `did you mean "switch"?`)
		assert.Contains(t, stderr("--prefer-survive swich", exitUsage), `did you mean "switch"?`)
		assert.Contains(t, stderr("--prefer-survive rack", exitOK), `warning: no path has a failure domain of the kind "rack"`)
		assert.Contains(t, stderr("--label pdu=a@smi1p1", exitUsage), `did you mean "sim1p1"?`)
		assert.Contains(t, stderr("--label pdu=a@sim7p1", exitOK), `warning: the label "pdu=a@sim7p1" covers nothing`)
	})
}
