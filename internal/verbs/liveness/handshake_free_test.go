package liveness

import (
	"context"
	"net/netip"
	"runtime"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/require"
)

func TestAFinishedHandshakeKeepsNothingOfItsContext(t *testing.T) {
	type key struct{}
	value := func() weak.Pointer[[1 << 10]byte] {
		// The runtime is in no hurry to drop a stopped timer that is among running ones.
		runOthers := func(d time.Duration) {
			for range 100 {
				timer := time.AfterFunc(d, func() {})
				t.Cleanup(func() { timer.Stop() })
			}
		}
		value := new([1 << 10]byte)
		parent := context.WithValue(context.Background(), key{}, value)
		runOthers(time.Minute)
		_, cancel := WithHandshakeDeadline(parent, netip.IPv6Loopback(), time.Now(), time.Hour)
		runOthers(2 * time.Hour)
		cancel()
		return weak.Make(value)
	}()
	runtime.GC()
	require.Nil(t, value.Value())
}
