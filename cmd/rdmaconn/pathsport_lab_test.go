//go:build lab && linux

package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab/ibfabric"
	"github.com/rdmaconn/rdmaconn/provider/ib"
)

// The subnet is simulated by ibsim, and its administrator is OpenSM. Nothing runs on the far host.
func TestLabPathsToPort(t *testing.T) {
	t.Setenv(asCommand, "") // the process on the subnet runs this test, and not the command
	ibfabric.Run(t, "h1", func(t *testing.T) {
		t.Cleanup(ib.CloseIdle)
		// ibsim's copy of sysfs lacks these files.
		for name, text := range map[string]string{"ports/1/link_layer": "InfiniBand", "device/numa_node": "1"} {
			name = filepath.Join(os.Getenv("IBFABRIC_DIR"), "class/infiniband", ibfabric.Device, name)
			require.NoError(t, os.MkdirAll(filepath.Dir(name), 0o755))
			require.NoError(t, os.WriteFile(name, []byte(text+"\n"), 0o644))
		}
		paths := func(code int, args ...string) *invocation {
			return start(t, nil, append([]string{"paths"}, args...)...).exits(code)
		}
		report := func(args ...string) (r pathsReport) {
			require.NoError(t, json.Unmarshal([]byte(paths(exitOK, append(args, "--json")...).stdout.String()), &r))
			return r
		}
		gid := ibfabric.GID(t, "h2", 1)
		byGID := report(gid.String(), "--class", "bulk")
		require.Len(t, byGID.Paths, 16)
		assert.Equal(t, new(1), byGID.Paths[0].NUMANode)
		first := byGID.Paths[0].InfiniBand
		assert.EqualValues(t, 2, first.ServiceLevel)

		byLID := report(fmt.Sprint(first.DestinationLID + 1))
		require.Len(t, byLID.Paths, 16)
		assert.Equal(t, gid, byLID.Paths[0].InfiniBand.DestinationGID)

		// ibsim numbers the ports of one adapter in a row.
		text := paths(exitOK, gid.String()+","+gid.Next().String(), "--prefer-survive", "switch").stdout.String()
		assert.Contains(t, text, `cable "leaf3:2 - spine2:3" at 25Gbps`)
		traced := ibfabric.Tool(t, "ibtracert", fmt.Sprint(first.SourceLID), fmt.Sprint(first.DestinationLID))
		var route string // each line has the port by which the last switch was left, and the next node
		for i, hop := range regexp.MustCompile(`(?m)^\[(\d+)\] -> .*"(\w+)"`).FindAllStringSubmatch(traced, -1) {
			if i > 0 {
				route += "[" + hop[1] + "] > "
			}
			route += hop[2]
		}
		assert.Contains(t, text, strings.Replace(route, "h2", "lid", 1))

		assert.Contains(t, paths(exitFailure, "4000").stderr.String(), "has no path to LID 4000")
		assert.Contains(t, paths(exitFailure, "fe80::dead").stderr.String(), "has no path to GID fe80::dead")
	})
}
