//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package adapters

import (
	"embed"
	"fmt"
	"hash/fnv"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

//go:embed layer
var sources embed.FS

// Layer returns the option that loads the strict layer into a test that runs again
// on another machine. The layer changes nothing until a profile is chosen.
func Layer(tb testing.TB) lab.Option {
	tb.Helper()
	return lab.Env(ffi.LayerVariable, library(tb))
}

// library returns the path of the compiled layer. The first test of a lab that needs
// it compiles it.
func library(tb testing.TB) string {
	tb.Helper()
	if path := os.Getenv(ffi.LayerVariable); path != "" {
		return path
	}
	path := filepath.Join(os.Getenv("LAB_DIR"), "tmp", fmt.Sprintf("strict-%x.so", digest(tb)))
	if _, err := os.Stat(path); err == nil {
		return path
	}
	dir := lab.Dir(tb)
	require.NoError(tb, os.CopyFS(dir, sources))
	const compile = "cd %[1]s/layer && flock %[2]s.lock sh -c 'test -f %[2]s || { gcc -O1 -Wall -Werror " +
		"-D_GNU_SOURCE -fPIC -fvisibility=hidden -shared -o new *.c -libverbs -lrdmacm && mv new %[2]s; }'"
	lab.Host.Run(tb, compile, dir, path)
	return path
}

// digest identifies the sources, which may be edited while a lab is up.
func digest(tb testing.TB) uint64 {
	tb.Helper()
	names, err := fs.Glob(sources, "layer/*")
	require.NoError(tb, err)
	hash := fnv.New64a()
	for _, name := range names {
		text, err := sources.ReadFile(name)
		require.NoError(tb, err)
		_, _ = hash.Write(text)
	}
	return hash.Sum64()
}

// Function returns a function that the layer exports. F is its type in Go.
func Function[F any](tb testing.TB, name string) (f F) {
	tb.Helper()
	for _, result := range ffi.Load() {
		require.NoError(tb, result.Err)
	}
	address := ffi.LayerSymbol(name)
	require.NotZero(tb, address, "no %s: the test needs the option adapters.Layer", name)
	purego.RegisterFunc(&f, address)
	return f
}
