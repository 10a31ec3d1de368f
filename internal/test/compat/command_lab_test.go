//go:build lab

package compat

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// executeCall matches a call of cobra's Execute, in any of its forms.
var executeCall = regexp.MustCompile(`(\w+(?:\(\))?)(\.Execute(?:Context)?C?\()`)

// command builds the tree's rdmaconn command with testdata/describe.go added to it.
// That shows the hidden flags and the true types and defaults, which --help does not.
func (tr tree) command(t *testing.T) string {
	dir := filepath.Join(tr.dir, "cmd", "rdmaconn")
	scratch := t.TempDir()
	replace := map[string]string{filepath.Join(dir, "compat_describe.go"): glob(t, "testdata", "describe.go")[0]}
	for _, name := range glob(t, dir, "*.go") {
		source, err := os.ReadFile(name)
		require.NoError(t, err)
		if executeCall.Match(source) {
			replace[name] = filepath.Join(scratch, filepath.Base(name))
			source = executeCall.ReplaceAll(source, []byte("compatDescribe($1)$2"))
			require.NoError(t, os.WriteFile(replace[name], source, 0o666))
		}
	}
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": replace})
	require.NoError(t, err)
	overlayFile := filepath.Join(scratch, "overlay.json")
	require.NoError(t, os.WriteFile(overlayFile, overlay, 0o666))
	return tr.build(t, "rdmaconn", "-overlay", overlayFile, "./cmd/rdmaconn")
}

func (tr tree) flags(t *testing.T) []string {
	cmd := exec.Command(tr.command(t))
	cmd.Env = append(os.Environ(), "COMPAT_DESCRIBE=1")
	out, err := output(cmd)
	require.NoError(t, err)
	require.Contains(t, lines(out), "rdmaconn cat", "the command did not describe itself")
	return lines(out)
}

func TestLabFlagsAreKept(t *testing.T) {
	present := current.flags(t)
	eachRelease(t, func(t *testing.T, release tree) { assertKept(t, release.flags(t), present) })
}

// The types of the reports say what the command can print, and this shows that each
// command still prints its own. Each version's command talks to the other's listener.
func TestLabCommandOutput(t *testing.T) {
	eachRelease(t, func(t *testing.T, release tree) {
		older, newer := release.command(t), current.command(t)
		olderListener, newerListener := startBenchListener(t, older), startBenchListener(t, newer)
		const dial = " --network iwarp --failure-timeout 1m "
		// The exit codes are given, since two commands that fail alike would also print alike.
		for _, run := range []struct {
			line     string
			exitCode int
		}{
			{"devices", 0},
			{"doctor --timeout 1m ADDRESS", 0},
			{"paths --network iwarp --probe-timeout 60s ADDRESS", 0},
			{"paths --network iwarp --probe-timeout 60s --min-mtu 1000000 ADDRESS", 1},
			{"ping" + dial + "--count 1 ADDRESS", 0},
			{"ping" + dial + "127.0.0.1:1", 1},
			{"bench" + dial + "--rounds 1 --time 1ms ADDRESS", 0},
			{"bench" + dial + "--rounds 1 --time 1ms --mode read ADDRESS", 0},
			{"bench" + dial + "--timeline 1ms --time 1m ADDRESS", 0},
		} {
			t.Run(run.line, func(t *testing.T) {
				promised := printedJSON(t, older, strings.ReplaceAll(run.line, "ADDRESS", newerListener), run.exitCode)
				present := printedJSON(t, newer, strings.ReplaceAll(run.line, "ADDRESS", olderListener), run.exitCode)
				assertKept(t, promised, present)
			})
		}
	})
}

func startBenchListener(t *testing.T, command string) (address string) {
	address = fmt.Sprint("127.0.0.1:", lab.Port(t))
	listener := lab.Host.Start(t, "%s bench --failure-timeout 1m --listen %s", lab.Quote(command), address)
	listener.WaitFor("listening on")
	return address
}

// printedJSON runs a command line with --json, checks its exit code, and describes its output.
func printedJSON(t *testing.T, command, line string, exitCode int) []string {
	cmd := exec.CommandContext(t.Context(), command, append(strings.Fields(line), "--json")...)
	out, failure := output(cmd)
	require.Equal(t, exitCode, cmd.ProcessState.ExitCode(), "the exit code: %v\n%s", failure, out)
	var report any
	require.NoError(t, json.Unmarshal(out, &report), "%v", failure)
	facts := make(map[string]bool)
	describeValue(facts, "", report)
	return slices.Sorted(maps.Keys(facts))
}

// wordKey matches the keys whose values are names that programs may compare.
var wordKey = regexp.MustCompile(`\.(provider|stage|check|requirement|source|side|kind)$`)

func describeValue(facts map[string]bool, path string, value any) {
	facts[fmt.Sprintf("%s is %T", path, value)] = true
	switch value := value.(type) {
	case map[string]any:
		for key, member := range value {
			describeValue(facts, path+"."+key, member)
		}
	case []any:
		for _, element := range value {
			describeValue(facts, path+"[]", element)
		}
	case string:
		if wordKey.MatchString(path) {
			facts[fmt.Sprintf("%s can be %q", path, value)] = true
		}
	}
}
