package umad

import (
	"fmt"
	"io/fs"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
)

// A watchedFS counts the partition keys that are read, and fails those reads with err.
type watchedFS struct {
	files fstest.MapFS
	keys  int
	err   error
}

func (w *watchedFS) Open(name string) (fs.File, error) {
	if strings.Contains(name, "pkeys") {
		w.keys++
		if w.err != nil {
			return nil, w.err
		}
	}
	return w.files.Open(name)
}

// portWithKeys returns a port whose table of 128 partition keys begins with keys.
func portWithKeys(keys ...int) *watchedFS {
	w := &watchedFS{files: fstest.MapFS{}}
	add := func(name, text string) { w.files["mlx5_0/ports/1/"+name] = &fstest.MapFile{Data: []byte(text + "\n")} }
	add("sm_lid", "0x1c")
	add("sm_sl", "3")
	add("gids/0", "fec0:0000:0000:0001:0002:c903:0000:0001")
	for i, key := range append(keys, make([]int, 128-len(keys))...) {
		add(fmt.Sprint("pkeys/", i), fmt.Sprintf("0x%04x", key))
	}
	return w
}

func TestPartitionKeysAreReadOnlyUpToTheDefault(t *testing.T) {
	for index, w := range []*watchedFS{portWithKeys(0x7fff), portWithKeys(0x8001, 0xffff)} {
		m, err := readManagerAddress(w, "mlx5_0", 1)
		require.NoError(t, err)
		gid := netip.MustParseAddr("fec0:0:0:1:200::2").As16()
		require.Equal(t, managerAddress{lid: 28, serviceLevel: 3, gid: gid, partition: index}, m)
		require.Equal(t, index+1, w.keys)
	}
}

func TestAnUnreadableKeyIsNotTheEndOfTheTable(t *testing.T) {
	w := portWithKeys(0x8001)
	_, err := readManagerAddress(w, "mlx5_0", 1)
	require.NoError(t, err)
	w.err = syscall.EMFILE
	_, err = readManagerAddress(w, "mlx5_0", 1)
	require.ErrorIs(t, err, syscall.EMFILE)
}
