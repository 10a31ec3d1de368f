//go:build lab

package compat

import (
	"bytes"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	module     = "github.com/rdmaconn/rdmaconn"
	repository = "../../.."
)

var treeFlag = flag.String("tree", repository, "the `directory` of the code to check against the releases")

// A tree is the source of one version of the module.
type tree struct {
	name string
	dir  string
}

var (
	current  tree
	released []tree
	// workDir holds the releases' source, and the programs that the tests build.
	workDir string
)

func TestMain(m *testing.M) {
	flag.Parse()
	log.SetFlags(0)
	if err := run(m); err != nil {
		log.Fatal(err)
	}
}

func run(m *testing.M) error {
	dir, err := filepath.Abs(*treeFlag)
	if err != nil {
		return err
	}
	current = tree{name: "current", dir: dir}
	workDir, err = os.MkdirTemp("", "compat")
	if err != nil {
		return err
	}
	defer os.RemoveAll(workDir)
	for _, commit := range releases {
		release := tree{name: commit[:7], dir: filepath.Join(workDir, commit)}
		if err := extract(commit, release.dir); err != nil {
			return fmt.Errorf("release %s: %w", commit, err)
		}
		released = append(released, release)
	}
	m.Run()
	return nil
}

// extract writes a commit's files to a new directory. It gives them the current
// tree's dependencies, for the reason in modules_test.go.
func extract(commit, dir string) error {
	archive, err := output(exec.Command("git", "-C", repository, "archive", commit))
	if err != nil {
		return fmt.Errorf("cannot read it from git (a shallow clone needs git fetch --unshallow): %w", err)
	}
	if err := os.Mkdir(dir, 0o777); err != nil {
		return err
	}
	untar := exec.Command("tar", "-x", "-C", dir)
	untar.Stdin = bytes.NewReader(archive)
	if _, err := output(untar); err != nil {
		return err
	}
	_, err = output(exec.Command("cp", filepath.Join(current.dir, "go.mod"), filepath.Join(current.dir, "go.sum"), dir))
	return err
}

func exists(name string) bool {
	_, err := os.Stat(name)
	return err == nil
}

// output returns cmd's standard output. An error includes its standard error.
func output(cmd *exec.Cmd) ([]byte, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return out, fmt.Errorf("%v: %w\n%s", cmd, err, &stderr)
	}
	return out, nil
}

// runGo runs the go command in dir, and returns its output.
func runGo(t *testing.T, dir string, args ...string) []byte {
	t.Helper()
	cmd := exec.Command("go", args...)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "GOPROXY=off")
	out, err := output(cmd)
	require.NoError(t, err)
	return out
}

var building sync.Mutex

// build builds a program against the tree, once in each run, and returns its path.
func (tr tree) build(t *testing.T, name string, args ...string) string {
	t.Helper()
	building.Lock()
	defer building.Unlock()
	program := filepath.Join(workDir, name+"-"+tr.name)
	if !exists(program) {
		runGo(t, tr.dir, append([]string{"build", "-buildvcs=false", "-ldflags=-w", "-o", program}, args...)...)
	}
	return program
}

func glob(t *testing.T, parts ...string) []string {
	t.Helper()
	pattern, err := filepath.Abs(filepath.Join(parts...))
	require.NoError(t, err)
	names, err := filepath.Glob(pattern)
	require.NoError(t, err)
	return names
}

func eachRelease(t *testing.T, test func(t *testing.T, release tree)) {
	for _, release := range released {
		t.Run(release.name, func(t *testing.T) { test(t, release) })
	}
}

func lines(text []byte) []string {
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
}

// missing returns the promised lines that are not present.
func missing(promised, present []string) []string {
	return slices.DeleteFunc(slices.Clone(promised), func(line string) bool { return slices.Contains(present, line) })
}

func assertKept(t *testing.T, promised, present []string) {
	t.Helper()
	require.NotEmpty(t, promised, "nothing was found in the release")
	assert.Empty(t, missing(promised, present), "the release had these, and they have gone or changed")
}
