//go:build lab

package mad_test

import (
	"bytes"
	"encoding/xml"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var update = flag.Bool("update", false, "rewrite "+goldenFile)

var byteString = regexp.MustCompile(`^\w\w(:\w\w)+$`)

// A node is an element of tshark's PDML.
type node struct {
	Name     string `xml:"name,attr"`
	Show     string `xml:"show,attr"`
	Children []node `xml:",any"`
}

// leaves returns the management fields below n, apart from the reserved ones.
func (n node) leaves() (words []string) {
	for _, child := range n.Children {
		words = append(words, child.leaves()...)
	}
	name := strings.TrimPrefix(n.Name, "infiniband.")
	management := strings.HasPrefix(name, "cm.") || strings.HasPrefix(name, "mad.")
	if len(n.Children) > 0 || strings.Contains(name, "reserved") || !management {
		return words
	}
	value := n.Show
	if byteString.MatchString(value) {
		value = strings.ReplaceAll(value, ":", "")
	}
	return []string{name + "=" + value}
}

func TestLabTsharkAgreesWithTheGoldenFile(t *testing.T) {
	var got strings.Builder
	all := captures(t)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		cmd := exec.CommandContext(t.Context(), "tshark", "-r", "-", "-T", "pdml",
			"--disable-protocol", "rpcordma", "--disable-protocol", "smb_direct")
		cmd.Stdin = bytes.NewReader(all[name])
		out, err := cmd.Output()
		require.NoError(t, err)
		require.NotContains(t, string(out), "_ws.malformed", name)
		var file node
		require.NoError(t, xml.Unmarshal(out, &file))
		for i, packet := range file.Children {
			if words := packet.leaves(); len(words) > 0 {
				fmt.Fprintf(&got, "%s:%d %s\n", name, i+1, strings.Join(words, " "))
			}
		}
	}
	if *update {
		require.NoError(t, os.WriteFile(goldenFile, []byte(got.String()), 0o644))
	}
	want, err := os.ReadFile(goldenFile)
	require.NoError(t, err)
	require.Equal(t, string(want), got.String())
}
