//go:build lab && linux

package roce_test

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/provider"
)

const rail = lab.RXE1

var shortRun = rstream.Test{Size: 70_001, Count: 2, Iterations: 2, Verify: true}

// onHost returns settings for the host's software RoCE, with a provider that has
// cached nothing from earlier tests.
func onHost(t *testing.T, cfg softib.Config) (conntest.Setup, *softib.Provider) {
	// Package netinfo caches a link's MTU for 100 ms, and an earlier test may have changed it.
	link, err := net.InterfaceByName(rail.Interface())
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		mtu, err := netinfo.LinkMTU(link.Name)
		return err == nil && mtu == link.MTU
	}, lab.Patience, 10*time.Millisecond)
	cfg.Exclusive = true
	p := softib.New(udplink.Network{Buffer: udplink.StockBuffer}, cfg)
	t.Cleanup(func() { _ = p.Close() })
	return streams(p, lab.Host.Addr(rail)), p
}

func dialAddr(t *testing.T, s conntest.Setup, addr netip.AddrPort) *conn.Conn {
	t.Helper()
	c, err := s.Dialer.Dial(s.Network, addr.String())
	require.NoError(t, err)
	t.Cleanup(c.(*conn.Conn).Abort)
	require.NoError(t, c.SetDeadline(time.Now().Add(lab.Patience)))
	return c.(*conn.Conn)
}

// rstreamServer starts rstream on an address of guest 1's.
func rstreamServer(t *testing.T, ip netip.Addr, run rstream.Test) (netip.AddrPort, *lab.Process) {
	addr := netip.AddrPortFrom(ip, lab.Port(t))
	server := lab.Guest(t, 1).Start(t, "%s", run.ServerCommand(addr))
	lab.Guest(t, 1).WaitListening(t, addr.Port())
	return addr, server
}

func rstreamClient(t *testing.T, l net.Listener, run rstream.Test) *lab.Process {
	return lab.Guest(t, 1).Start(t, "%s", run.ClientCommand(l.Addr().(*net.TCPAddr).AddrPort()))
}

// runAgainstRstream runs one end of rstream's test on c, and checks that the rstream
// process at the other end succeeds.
func runAgainstRstream(
	t *testing.T, c *conn.Conn, run rstream.Test, end func(io.ReadWriter) (time.Duration, error), other *lab.Process,
) {
	t.Helper()
	require.NoError(t, c.SetDeadline(time.Now().Add(lab.Patience)))
	_, err := end(c)
	require.NoError(t, err)
	require.NoError(t, c.Close())
	_, err = run.Elapsed(other.Wait())
	require.NoError(t, err)
}

// An echoer is another rdmaconn process, which echoes streams. It uses the kernel's rxe
// driver in a guest, and software RoCE elsewhere.
type echoer struct {
	*lab.Process
	addr netip.AddrPort
}

func startEchoer(t *testing.T, m lab.Machine, failureTimeout time.Duration) echoer {
	return startEchoerAt(t, m, netip.AddrPortFrom(m.Addr(rail), lab.Port(t)), failureTimeout)
}

func startEchoerAt(t *testing.T, m lab.Machine, addr netip.AddrPort, failureTimeout time.Duration) echoer {
	backend := provider.Software
	if strings.HasPrefix(m.String(), "guest") {
		backend = provider.Adapter
	}
	p := m.Spawn(t, "echoer", lab.Env("ADDR", addr), lab.Env("BACKEND", backend), lab.Env("TIMEOUT", failureTimeout))
	p.WaitFor("^listening")
	return echoer{p, addr}
}

// runIfEchoer serves as an echoer until standard input ends, if this process was
// started as one. It reports whether it was.
func runIfEchoer(t *testing.T) bool {
	if lab.Role() != "echoer" {
		return false
	}
	timeout, err := time.ParseDuration(os.Getenv("TIMEOUT"))
	require.NoError(t, err)
	lc := conn.ListenConfig{Backend: provider.Backend(os.Getenv("BACKEND")), FailureTimeout: timeout}
	l := conntest.Setup{Network: "roce", Address: os.Getenv("ADDR"), Listen: lc}.Listener(t)
	fmt.Println("listening")
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				err := echo(c)
				fmt.Println("ended", time.Now().UnixNano(), err)
			}()
		}
	}()
	_, _ = io.Copy(io.Discard, os.Stdin)
	return true
}

// ended waits for a stream to end, and returns when and why it did.
func (e echoer) ended(t *testing.T) (time.Time, string) {
	m := e.WaitFor(`^ended (\d+) (.*)`)
	at, err := strconv.ParseInt(m[1], 10, 64)
	require.NoError(t, err)
	return time.Unix(0, at), m[2]
}
