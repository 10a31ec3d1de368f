//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzParseHotplug(f *testing.F) {
	const removal = "remove@/devices/virtual/infiniband_verbs/uverbs0\x00ACTION=remove"
	h, ok := parseHotplug([]byte(removal))
	require.True(f, ok)
	require.Equal(f, hotplug{name: "uverbs0", removed: true}, h)
	f.Add(removal)
	f.Add("add@/devices/virtual/net/eth0\x00")
	f.Fuzz(func(t *testing.T, message string) {
		h, _ := parseHotplug([]byte(message))
		require.Contains(t, message, h.name)
		require.NotContains(t, h.name, "/")
	})
}
