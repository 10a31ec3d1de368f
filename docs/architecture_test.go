package docs

import (
	"go/parser"
	"go/token"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/rdmaconn/rdmaconn/"

// An arrow joins two nodes of the diagram, which are named by their labels.
type arrow struct{ from, to string }

// A diagram is the flowchart in architecture.md.
type diagram struct {
	nodes  []string
	arrows []arrow
}

func readDiagram(t *testing.T) diagram {
	page := read(t, ".md")[filepath.Join("..", "docs", "architecture.md")]
	chart := regexp.MustCompile("(?s)flowchart TD\n(.*?)\n```").FindStringSubmatch(page)
	require.NotNil(t, chart)

	var d diagram
	labels := make(map[string]string)
	for line := range strings.Lines(chart[1]) {
		previous := ""
		for node := range strings.SplitSeq(strings.TrimSpace(line), " --> ") {
			id, label, defined := strings.Cut(strings.TrimSuffix(node, "]"), "[")
			if defined {
				labels[id] = label
				d.nodes = append(d.nodes, label)
			}
			require.Contains(t, labels, id, "a node is used before it has a label")
			if previous != "" {
				d.arrows = append(d.arrows, arrow{previous, labels[id]})
			}
			previous = labels[id]
		}
	}
	return d
}

// node returns the node that stands for a package or for its nearest parent, or "".
func (d diagram) node(pkg string) string {
	for ; pkg != "."; pkg = path.Dir(pkg) {
		for _, pattern := range d.nodes {
			if matched, _ := path.Match(pattern, pkg); matched {
				return pattern
			}
		}
	}
	return ""
}

// reachable returns the nodes that one or more arrows lead to from start.
func (d diagram) reachable(start string) map[string]bool {
	reached := make(map[string]bool)
	for queue := []string{start}; len(queue) > 0; queue = queue[1:] {
		for _, a := range d.arrows {
			if a.from == queue[0] && !reached[a.to] {
				reached[a.to] = true
				queue = append(queue, a.to)
			}
		}
	}
	return reached
}

// productImports returns the imports between the packages of the library and the
// command, on every system. It leaves out internal/base, as the diagram does.
func productImports(t *testing.T) []arrow {
	var imports []arrow
	skipped := regexp.MustCompile(`^(examples|internal/test|internal/base)/|_test\.go$`)
	for name, text := range read(t, ".go") {
		name = strings.TrimPrefix(filepath.ToSlash(name), "../")
		if skipped.MatchString(name) {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, text, parser.ImportsOnly)
		require.NoError(t, err)
		for _, spec := range file.Imports {
			imported, err := strconv.Unquote(spec.Path.Value)
			require.NoError(t, err)
			imported, inModule := strings.CutPrefix(imported, module)
			if inModule && !strings.HasPrefix(imported, "internal/base/") {
				imports = append(imports, arrow{path.Dir(name), imported})
			}
		}
	}
	return imports
}

func TestDiagramMatchesImports(t *testing.T) {
	d := readDiagram(t)
	var seen []arrow
	for _, i := range productImports(t) {
		a := arrow{d.node(i.from), d.node(i.to)}
		seen = append(seen, a)
		withinNode := a.from == a.to && a.from != ""
		assert.True(t, withinNode || d.reachable(a.from)[a.to], "no arrows lead from %s to %s, which it imports", i.from, i.to)
	}
	for _, a := range d.arrows {
		assert.True(t, slices.Contains(seen, a), "%s does not import %s", a.from, a.to)
	}
	for _, node := range d.nodes {
		assert.False(t, d.reachable(node)[node], "%s is in a cycle", node)
	}
}
