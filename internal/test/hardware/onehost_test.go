//go:build linux && (hardware || lab)

package hardware

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// settingsVariable holds the settings of the tests below, which an agent starts.
const settingsVariable = "RDMACONN_HARDWARE"

func testEnd(t *testing.T) *end {
	var e end
	require.NoError(t, json.Unmarshal([]byte(os.Getenv(settingsVariable)), &e.settings), "this test needs internal/test/hardware/run")
	return &e
}

func conformanceSetup(t *testing.T) conformance.Setup {
	e := testEnd(t)
	p := e.adapters().(verbs.Provider)
	return conformance.Setup{Client: p, Server: p, ListenAddr: e.Addr}
}

func TestConformance(t *testing.T) { conformance.Run(t, conformanceSetup) }

func TestDatagramConformance(t *testing.T) { conformance.RunDatagram(t, conformanceSetup) }

func TestStreams(t *testing.T) {
	conntest.Run(t, func(t *testing.T) conntest.Setup {
		e := testEnd(t)
		return conntest.Setup{Network: e.Network, Address: e.anyPort(), Listen: *e.listenConfig(), Dialer: *e.dialer()}
	})
}

// maxTestOutput bounds the lines that one suite adds to the report.
const maxTestOutput = 200

// runTest runs a test in a process of its own, where a crash harms nothing else.
func runTest(name string) task {
	return func(ctx context.Context, e *end) error {
		given, err := json.Marshal(e.settings)
		if err != nil {
			return err
		}
		// Its own timeout comes first, and shows where it is stuck.
		deadline, _ := ctx.Deadline()
		cmd := exec.CommandContext(ctx, self, "-test.v", "-test.run=^"+name+"$", fmt.Sprint("-test.timeout=", time.Until(deadline)-grace))
		var out bytes.Buffer
		cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), settingsVariable+"="+string(given)), &out, &out
		exited, err := startChild(cmd)
		if err != nil {
			return err
		}
		err = <-exited
		passed := strings.Count(out.String(), "--- PASS: "+name+"/")
		if err == nil && passed > 0 {
			e.printf("%d tests", passed)
			return nil
		}
		lines := strings.Split(regexp.MustCompile(`(?m)^(=== .*| *--- PASS: .*)\n`).ReplaceAllString(out.String(), ""), "\n")
		e.printf("%s", strings.Join(lines[:min(len(lines), maxTestOutput)], "\n"))
		return fmt.Errorf("%d tests failed and %d passed: %v", strings.Count(out.String(), "--- FAIL: "+name+"/"), passed, cmd.ProcessState)
	}
}
