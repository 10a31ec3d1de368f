//go:build lab

package multipath_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// onRails returns a disjoint pair of paths to address, each on one of the rails in
// its own protocol.
func onRails(t *testing.T, address string, backend provider.Backend, rails [2]lab.Rail) []provider.Path {
	all, err := (&pathsel.Config{Timeout: 20 * time.Second}).Enumerate(t.Context(), "rdma", address)
	require.NoError(t, err)
	all = slices.DeleteFunc(all, func(p provider.Path) bool {
		return p.Provider.Backend() != backend || !slices.ContainsFunc(rails[:], func(r lab.Rail) bool {
			return p.Interface == r.Interface() && p.Provider.Network() == r.Network()
		})
	})
	pair, err := pathsel.Select(all, qos.Requirements{Survive: qos.Port})
	require.NoError(t, err)
	return pair
}

func railPrefixes(m lab.Machine, rails ...lab.Rail) (prefixes []netip.Prefix) {
	for _, r := range rails {
		prefixes = append(prefixes, netip.PrefixFrom(m.Addr(r), 32))
	}
	return prefixes
}

func railOf(p provider.Path) lab.Rail {
	for _, r := range []lab.Rail{lab.RXE1, lab.RXE2} {
		if p.Interface == r.Interface() {
			return r
		}
	}
	return lab.SIW
}

func TestLabEachRailIsCutInTurn(t *testing.T) {
	for name, tc := range map[string]struct {
		rails   [2]lab.Rail
		backend provider.Backend // the dialer's
	}{
		"rxe_to_rxe":          {[2]lab.Rail{lab.RXE1, lab.RXE2}, provider.Adapter},
		"rxe_to_siw":          {[2]lab.Rail{lab.RXE1, lab.SIW}, provider.Adapter},
		"software_to_devices": {[2]lab.Rail{lab.RXE1, lab.SIW}, provider.Software},
	} {
		t.Run(name, func(t *testing.T) {
			listener := lab.Guest(t, 1)
			switch lab.Role() {
			case "listener":
				echoAndSum(t, railPrefixes(listener, tc.rails[:]...))
			case "dialer":
				address := os.Getenv("ADDR")
				d := conn.Dialer{Paths: pathsel.Use(onRails(t, address, tc.backend, tc.rails)...), FailureTimeout: labTimeout}
				c, err := d.Dial("rdma", address)
				require.NoError(t, err)
				transferThroughCuts(t, c.(*conn.Conn), listener)
			default:
				address := lab.Env("ADDR", netip.AddrPortFrom(listener.Addr(tc.rails[0]), lab.Port(t)))
				server := listener.Spawn(t, "listener", address)
				server.WaitFor("listening")
				dialer := lab.Host
				if tc.backend == provider.Adapter {
					dialer = lab.Guest(t, 2)
				}
				client := dialer.Spawn(t, "dialer", address)
				sum := client.WaitFor(`sha256 (\w+)`)[1]
				require.Equal(t, sum, server.WaitFor(`sha256 (\w+)`)[1])
				server.Wait()
				t.Log(strings.TrimSpace(client.Wait()))
			}
		})
	}
}

// labTimeout allows for emulation on a loaded machine.
const labTimeout = 30 * time.Second

func echoAndSum(t *testing.T, advertised []netip.Prefix) {
	s := conntest.Setup{
		Network: "rdma", Address: fmt.Sprint("0.0.0.0:", netip.MustParseAddrPort(os.Getenv("ADDR")).Port()),
		Listen: conn.ListenConfig{Backend: provider.Adapter, Advertise: conn.Advertise{Only: advertised}, FailureTimeout: labTimeout},
	}
	l := s.Listener(t)
	fmt.Println("listening")
	c, sum := conntest.Accept(t, l), sha256.New()
	_, err := io.Copy(io.MultiWriter(c, sum), c)
	require.NoError(t, err)
	require.NoError(t, c.Close())
	fmt.Printf("sha256 %x\n", sum.Sum(nil))
}

// transferThroughCuts has c's peer echo random data while the rail in use is cut,
// and then the one that took over.
func transferThroughCuts(t *testing.T, c *conn.Conn, peer lab.Machine) {
	sent, echoed := sha256.New(), sha256.New()
	var stopWriting atomic.Bool
	g, ctx := errgroup.WithContext(context.Background())
	g.Go(func() error {
		for source := io.TeeReader(rand.NewChaCha8([32]byte{}), sent); !stopWriting.Load(); {
			if _, err := io.CopyN(c, source, 100_000); err != nil {
				return err
			}
		}
		return c.CloseWrite()
	})
	g.Go(func() error {
		_, err := io.Copy(echoed, c)
		return err
	})
	await := func(what string, done func() bool) {
		t.Helper()
		for start := time.Now(); !done(); time.Sleep(20 * time.Millisecond) {
			require.NoError(t, context.Cause(ctx))
			require.Less(t, time.Since(start), lab.Patience/2, "%s: %+v", what, c.Info().Paths)
		}
	}
	// awaitEcho waits until bytes that have not been written yet have come back.
	awaitEcho := func() {
		t.Helper()
		goal := c.Stats().BytesSent + 256<<10
		await("no progress", func() bool { return c.Stats().BytesReceived > goal })
	}

	awaitEcho()
	paths := c.Info().Paths
	order := []lab.Rail{railOf(paths[0].Path), railOf(paths[1].Path)}
	for i, rail := range order {
		await("no redundancy", func() bool { return c.Info().Redundant })
		mend := peer.Cut(t, rail)
		awaitEcho()
		await("the cut went unnoticed", func() bool { return states(c)[1-i] == conn.PathActive && !c.Info().Redundant })
		fmt.Printf("%s is cut, and %v carries on\n", rail.Interface(), c.Info().Paths[1-i].Path)
		if i == len(order)-1 {
			break // the end of the stream goes through the cut too
		}
		mend()
	}
	stopWriting.Store(true)
	require.NoError(t, g.Wait())
	require.Equal(t, sent.Sum(nil), echoed.Sum(nil))
	paths = c.Info().Paths
	fmt.Printf("%d bytes each way, %d sent again\n", c.Stats().BytesSent, paths[0].BytesResent+paths[1].BytesResent)
	require.NoError(t, c.Close())
	fmt.Printf("sha256 %x\n", sent.Sum(nil))
}
