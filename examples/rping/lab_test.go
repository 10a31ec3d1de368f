//go:build lab

package main

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
)

// The texts take several packets, and the two ends compose them differently.
const labCount, labSize = 5, 10_000

// requireSameTexts compares what this program printed with what Linux's did.
func requireSameTexts(t *testing.T, ours, theirs string) {
	texts := func(output, format string) (texts []string) {
		for line := range strings.Lines(output) {
			if _, text, ok := strings.Cut(strings.TrimSuffix(line, "\n"), "ping data: "); ok {
				texts = append(texts, fmt.Sprintf(format, text))
			}
		}
		return texts
	}
	require.Len(t, texts(ours, "%s"), labCount)
	require.Equal(t, texts(theirs, "%q"), texts(ours, "%s"))
}

func TestLabRping(t *testing.T) {
	lab.EachEnd(t, func(ctx context.Context, t *testing.T, e lab.End) {
		linux := lab.Guest(t, 1)
		ours := func(addr netip.AddrPort, out *strings.Builder) options {
			return options{
				network: e.Rail.Network(), backend: e.Backend, address: addr.String(),
				count: labCount, size: labSize, verbose: true, out: out,
			}
		}
		theirs := func(role string, addr netip.AddrPort) *lab.Process {
			return linux.Start(t, "stdbuf -oL rping %s -a %v -p %d -C %d -S %d -v -V 2>/dev/null", role, addr.Addr(), addr.Port(), labCount, labSize)
		}
		t.Run("client", func(t *testing.T) {
			var out strings.Builder
			addr := netip.AddrPortFrom(linux.Addr(e.Rail), lab.Port(t))
			server, client := theirs("-s", addr), ours(addr, &out)
			linux.WaitListening(t, addr.Port())
			require.NoError(t, client.client(ctx))
			requireSameTexts(t, out.String(), server.Wait())
		})
		t.Run("server", func(t *testing.T) {
			release := func() {}
			if e.Rail == lab.SIW && e.Backend == provider.Adapter {
				release = linux.HoldIWARPData(t)
			}
			accepted := conn.ReadProcessStats().Accepted
			var out strings.Builder
			addr, outcome := serve(t, ours(netip.AddrPortFrom(e.Here.Addr(e.Rail), 0), &out))
			client := theirs("-c", addr)
			require.Eventually(t, func() bool { return conn.ReadProcessStats().Accepted > accepted }, lab.Patience, 10*time.Millisecond)
			release()
			said := client.Wait()
			require.NoError(t, outcome())
			requireSameTexts(t, out.String(), said)
		})
	})
}
