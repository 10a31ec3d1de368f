package main

import (
	"regexp"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// edgesBetween returns the attributes of the edges between the nodes with two labels.
func edgesBetween(t *testing.T, graph, from, to string) (edges []string) {
	id := func(label string) string {
		match := regexp.MustCompile(`(n\d+) \[label="` + regexp.QuoteMeta(label) + `" shape`).FindStringSubmatch(graph)
		require.NotNil(t, match, "no node %s in:\n%s", label, graph)
		return match[1]
	}
	for _, match := range regexp.MustCompile(id(from)+` -> `+id(to)+` \[(.*)\]`).FindAllStringSubmatch(graph, -1) {
		edges = append(edges, match[1])
	}
	return edges
}

func TestPictureOfThreeLevels(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		graph := onSimulated(t, threeLevels())(acrossThreeLevels + " --dot").exits(exitOK).stdout.String()
		assert.Equal(t, 22, strings.Count(graph, "penwidth"), "each cable is drawn once")
		parallel := edgesBetween(t, graph, "leaf1", "spine1")
		require.Len(t, parallel, 2)
		assert.Contains(t, parallel[0], `label="100G [2:1] #1" color=blue`)
		assert.Contains(t, parallel[1], `label="100G [4:5]" color=grey40`)
		assert.Contains(t, edgesBetween(t, graph, "core2", "spine3")[0], `label="25G" color=purple`)
		assert.Contains(t, edgesBetween(t, graph, `10.0.1.1\nlid 12-15`, "leaf2")[0], "color=forestgreen")
		assert.Regexp(t, `label="device a/sim0\\nNUMA node 0" .* fillcolor=tomato`, graph)
	})
}

func TestPictureShowsWhatIsShared(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rdmaconn := onSimulated(t, twoSpines(`"leaf\2" &lt;`))
		graph := rdmaconn("paths --dot 10.0.0.2:7471").exits(exitOK).stdout.String()
		assert.Regexp(t, `label="leaf1" .* fillcolor=tomato`, graph)
		assert.Regexp(t, `label="spine1" .* fillcolor=orange`, graph)
		assert.NotRegexp(t, `label="spine2" .* fillcolor`, graph)
		assert.Len(t, edgesBetween(t, graph, "spine1", `\"leaf\\2\" &amp;lt;`), 1)

		graph = onSimulated(t, unequalRails())("paths --dot --survive port 10.1.0.2:7471").exits(exitOK).stdout.String()
		assert.Contains(t, graph, `label="7" color=grey`)
		assert.Contains(t, graph, `label="port b/sim1/1\n25G"`)
		assert.NotContains(t, graph, "fillcolor", "nothing is shared")
	})
}
