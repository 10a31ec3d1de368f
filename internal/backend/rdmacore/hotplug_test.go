//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestHotplugsAreFoundByPolling(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newMadeUpHost()
		h.write("infiniband_verbs/uverbs0/ibdev", "a")
		seen := make(chan hotplug, 10)
		defer pollHotplug(h.sysfs, func(h hotplug) { seen <- h })()
		pollAfter := func(change func()) {
			h.mu.Lock()
			change()
			h.mu.Unlock()
			time.Sleep(hotplugPollInterval)
			synctest.Wait()
		}

		pollAfter(func() { h.unreadable["infiniband_verbs"] = syscall.EMFILE })
		require.Empty(t, seen, "a failed listing is no removal")

		pollAfter(func() {
			clear(h.unreadable)
			clear(h.files)
			h.write("infiniband_verbs/uverbs1/ibdev", "a")
		})
		require.Equal(t, hotplug{name: "uverbs0", removed: true}, <-seen)
		require.Equal(t, hotplug{name: "uverbs1"}, <-seen)
	})
}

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
