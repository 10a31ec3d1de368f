package netinfo

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnBus(t *testing.T) {
	devices := t.TempDir()
	for _, dir := range []string{"0000:3b:00.0/net/eth0", "0000:3b:00.1", "0000:3b:02.4", "0000:3b:03.0"} {
		require.NoError(t, os.MkdirAll(filepath.Join(devices, dir), 0o755))
	}
	require.NoError(t, os.Symlink("../0000:3b:00.0", filepath.Join(devices, "0000:3b:02.4/physfn")))
	require.NoError(t, os.Symlink("../0000:3b:00.1", filepath.Join(devices, "0000:3b:03.0/physfn")))
	for address, want := range map[string]hardware{
		"0000:3b:00.0": {adapter: "pci 0000:3b:00"},
		"0000:3b:00.1": {adapter: "pci 0000:3b:00"},
		"0000:3b:02.4": {adapter: "pci 0000:3b:00", port: "eth0"},
		"0000:3b:03.0": {adapter: "pci 0000:3b:00", port: "pci 0000:3b:00.1"},
		"2-1:1.0":      {adapter: "2-1:1.0"},
		"N/A":          {},
		"":             {},
	} {
		assert.Equal(t, want, hardwareAt(devices, address), address)
	}

	// Without sysfs, two virtual functions of one port would pass for two ports.
	unseen := func(*link) hardware { return hardwareAt(t.TempDir(), "0000:3b:02.4") }
	lower := links{}.beneath(&link{name: "eth2", kind: "device"}, unseen)
	assert.Empty(t, lower.components())
	require.Len(t, lower.notes, 1)
	assert.Contains(t, lower.notes[0], "the port beneath eth2 is unknown")
}
