//go:build lab

package compat

import (
	"errors"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/api"
)

// find returns the paths of the tree's files whose base names match a pattern.
func (tr tree) find(t *testing.T, pattern string) []string {
	var names []string
	err := filepath.WalkDir(tr.dir, func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		matches, err := path.Match(pattern, entry.Name())
		if matches {
			names = append(names, name)
		}
		return err
	})
	require.NoError(t, err)
	require.NotEmpty(t, names, "no file of %s matches %s", tr.name, pattern)
	return names
}

// The release's own api.txt is used, so that editing today's cannot hide a change.
func TestLabAPIIsKept(t *testing.T) {
	present, err := api.List(current.dir)
	require.NoError(t, err)
	eachRelease(t, func(t *testing.T, release tree) {
		text, err := os.ReadFile(release.find(t, "api.txt")[0])
		require.NoError(t, err)
		assertKept(t, lines(text), present)
	})
}

// compile compiles files from outside the current tree against it, without linking.
func compile(t *testing.T, files []string) {
	t.Helper()
	runGo(t, current.dir, append([]string{"list", "-export", "-test"}, files...)...)
}

func TestLabExamplesBuild(t *testing.T) {
	eachRelease(t, func(t *testing.T, release tree) {
		programs := glob(t, release.dir, "examples", "*", "main.go")
		require.NotEmpty(t, programs)
		for _, program := range programs {
			dir := filepath.Dir(program)
			t.Run(filepath.Base(dir), func(t *testing.T) {
				isTest := func(name string) bool { return strings.HasSuffix(name, "_test.go") }
				files := slices.DeleteFunc(glob(t, dir, "*.go"), isTest)
				if exists(filepath.Join(dir, "go.mod")) {
					typeCheck(t, files)
				} else {
					compile(t, files)
				}
			})
		}
	})
}

var errThirdParty = errors.New("third-party packages are left out")

// typeCheck checks an example that is a module of its own against the current tree.
// The lab cannot fetch the example's other modules, such as gRPC. The checker takes
// uses of them to be right, but misses the methods of an embedded type. So errors
// count only in the files that import the library.
func typeCheck(t *testing.T, names []string) {
	fileSet := token.NewFileSet()
	var files []*ast.File
	usesLibrary := make(map[string]bool)
	for _, name := range names {
		file, err := parser.ParseFile(fileSet, name, nil, parser.SkipObjectResolution)
		require.NoError(t, err)
		files = append(files, file)
		for _, spec := range file.Imports {
			if strings.Contains(spec.Path.Value, module) {
				usesLibrary[name] = true
			}
		}
	}
	require.NotEmpty(t, usesLibrary)
	openExport := func(path string) (io.ReadCloser, error) {
		// Only the standard library's paths have no dot.
		if strings.Contains(path, ".") && !strings.HasPrefix(path, module+"/") {
			return nil, errThirdParty
		}
		return os.Open(lines(runGo(t, current.dir, "list", "-export", "-f", "{{.Export}}", path))[0])
	}
	config := types.Config{
		Importer: importer.ForCompiler(fileSet, "gc", openExport),
		Error: func(err error) {
			problem, _ := errors.AsType[types.Error](err)
			name := fileSet.Position(problem.Pos).Filename
			if usesLibrary[name] && !strings.Contains(problem.Msg, errThirdParty.Error()) {
				t.Error(err)
			}
		},
	}
	_, _ = config.Check("main", fileSet, files, nil) // config.Error has seen every error
}

func TestLabExampleTestsBuild(t *testing.T) {
	eachRelease(t, func(t *testing.T, release tree) {
		byPackage := make(map[string][]string)
		for _, name := range release.find(t, "*example*_test.go") {
			dir, err := filepath.Rel(release.dir, filepath.Dir(name))
			require.NoError(t, err)
			if !strings.HasPrefix(dir, "internal") {
				byPackage[dir] = append(byPackage[dir], name)
			}
		}
		for dir, files := range byPackage {
			t.Run(dir, func(t *testing.T) { compile(t, files) })
		}
	})
}
