//go:build !race

package conn_test

import (
	"errors"
	"io"
	"net/netip"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

// This does not run under the race detector, which makes sync.Pool drop items.
func TestStreamsAllocateNothing(t *testing.T) {
	providers := []provider.Provider{iwarp.Software(iwarp.Config{})}
	if runtime.GOOS == "linux" {
		providers = append(providers, roce.Software(roce.Config{}))
	}
	for _, p := range providers {
		t.Run(p.Network(), func(t *testing.T) {
			s := over(p, netip.AddrPortFrom(conntest.Loopback(), 0).String())
			s.Dialer.MaxWindow, s.Listen.MaxWindow = 256<<10, 256<<10
			client, server := s.Pair(t)
			go func() {
				// The wrappers make io.Copy use Read and Write. The client checks the echo.
				_, _ = io.Copy(struct{ io.Writer }{server}, struct{ io.Reader }{server})
			}()
			for _, size := range []int{64, 5000, 128 << 10} {
				sent, got := conntest.Bytes(1, size), make([]byte, size)
				var failure error
				roundTrip := func() {
					_, writeErr := client.Write(sent)
					_, readErr := io.ReadFull(client, got)
					if writeErr != nil || readErr != nil {
						failure = errors.Join(writeErr, readErr)
					}
				}
				for range 50 { // until windows and queues have grown
					roundTrip()
				}
				require.Zero(t, testing.AllocsPerRun(200, roundTrip), "%d bytes", size)
				require.NoError(t, failure)
				require.Equal(t, sent, got)
			}
		})
	}
}
