//go:build lab

package shm_test

import (
	"fmt"
	"io"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/shm"
)

// playRole runs this process as a server or a client, if it is one, and reports whether it was.
func playRole(t *testing.T) bool {
	if lab.Role() == "" {
		return false
	}
	switch os.Getenv("DENY") {
	case "memfd_create":
		lab.DenyCall(t, unix.SYS_MEMFD_CREATE)
	case "madvise":
		lab.DenyCall(t, unix.SYS_MADVISE)
	case "unix":
		lab.DenySockets(t, unix.AF_UNIX)
	}
	s := on("rdma")
	s.Address = os.Getenv("ADDRESS")
	if dir := os.Getenv("DIR"); dir != "" {
		providers := []provider.Provider{iwarp.Software(iwarp.Config{}), shm.New(shm.Config{Dir: dir})}
		s.Listen.Providers, s.Dialer.Providers = providers, providers
	}
	if lab.Role() == "server" {
		serveName(t, s)
	} else {
		askName(t, s)
	}
	return true
}

// serveName tells each client the server's name, and then echoes.
func serveName(t *testing.T, s conntest.Setup) {
	l := s.Listener(t)
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			_, _ = io.WriteString(c, os.Getenv("NAME")) // the client checks what arrives
			_, _ = io.Copy(c, c)
			c.Close()
		}
	}()
	fmt.Println("listening")
	input.Scan()
}

// askName dials twice, since a dialer remembers, and prints each outcome.
func askName(t *testing.T, s conntest.Setup) {
	for range 2 {
		c, err := s.Dialer.DialStream(bounded(t), s.Network, s.Address)
		if err != nil {
			fmt.Println("outcome: error", err)
			continue
		}
		require.NoError(t, c.SetDeadline(time.Now().Add(lab.Patience)))
		name := make([]byte, 1)
		_, err = io.ReadFull(c, name)
		require.NoError(t, err)
		require.NoError(t, conntest.Echo(c, conntest.Bytes(1, 100_000)))
		require.Equal(t, s.Address, c.RemoteAddr().String())
		info := c.Info()
		fmt.Printf("outcome: %s on %s;", name, info.Network)
		for _, other := range info.Others {
			if other.Provider.Network() == "shm" {
				fmt.Print(" ", other.Err)
			}
		}
		fmt.Println()
		require.NoError(t, c.Close())
	}
}

// startServer starts a server whose name is one letter.
func startServer(t *testing.T, m lab.Machine, name string, addr netip.AddrPort, options ...lab.Option) *lab.Process {
	p := m.Spawn(t, "server", append(options, lab.Env("NAME", name), lab.Env("ADDRESS", addr))...)
	p.WaitFor("^listening")
	return p
}

func requireOutcome(t *testing.T, want string, from lab.Machine, to netip.AddrPort, options ...lab.Option) {
	t.Helper()
	client := from.Spawn(t, "client", append(options, lab.Env("ADDRESS", to))...)
	for range 2 {
		require.Regexp(t, "^"+want, client.WaitFor("^outcome: (.*)")[1])
	}
	client.Wait()
}

func asUser(id int) lab.Option {
	return lab.Wrap(fmt.Sprintf("setpriv --reuid=%d --regid=%[1]d --clear-groups", id))
}

func loopback(t *testing.T) netip.AddrPort {
	return netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), lab.Port(t))
}

func everywhere(port uint16) netip.AddrPort { return netip.AddrPortFrom(netip.IPv4Unspecified(), port) }

func TestLabTwoNamespacesNeedADirectory(t *testing.T) {
	if playRole(t) {
		return
	}
	t.Parallel()
	here, there, port := lab.Namespace(t), lab.Namespace(t), lab.Port(t)
	dir, otherDir, mountPoint := lab.Dir(t), lab.Dir(t), lab.Dir(t)
	for _, d := range []string{dir, otherDir} {
		require.NoError(t, os.Chmod(d, 0o777|os.ModeSticky))
	}
	server := startServer(t, there, "a", everywhere(port), lab.Env("DIR", dir), asUser(60001))
	direct := netip.AddrPortFrom(there.Addr(lab.SIW), port)
	requireOutcome(t, "a on iwarp;$", here, direct)
	requireOutcome(t, "a on iwarp; .*did not offer", here, direct, lab.Env("DIR", otherDir))
	requireOutcome(t, "a on shm;$", here, direct, lab.Env("DIR", dir))

	// This client is another user, has the directory elsewhere, and dials through NAT.
	mount := fmt.Sprintf(`mount --bind %s %s && exec "$@"`, dir, mountPoint)
	requireOutcome(t, "a on shm;$", here, there.Translate(t, port),
		lab.Env("DIR", mountPoint), asUser(60002), lab.Wrap("unshare --mount bash -c "+lab.Quote(mount)+" -"))

	server.Kill()
	files, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Empty(t, files)
}

func TestLabLoopbackStaysInItsNamespace(t *testing.T) {
	if playRole(t) {
		return
	}
	t.Parallel()
	here, there, addr := lab.Namespace(t), lab.Namespace(t), loopback(t)
	dir := lab.Dir(t)
	require.NoError(t, os.Chmod(dir, 0o777|os.ModeSticky))
	withDir := lab.Env("DIR", dir)
	startServer(t, there, "b", addr, withDir)
	requireOutcome(t, "error .*nothing is listening", here, addr, withDir)
	startServer(t, here, "a", addr, withDir, asUser(60001))
	for _, client := range []lab.Option{withDir, asUser(60002)} {
		requireOutcome(t, "a on shm", here, addr, client)
		requireOutcome(t, "b on shm", there, addr, client)
	}
}

func TestLabTheFirewallIsObeyed(t *testing.T) {
	if playRole(t) {
		return
	}
	t.Parallel()
	m, a, b := lab.Namespace(t), loopback(t), loopback(t)
	startServer(t, m, "a", a)
	startServer(t, m, "b", b)
	rule := func(kind, text string) {
		const table = "flush ruleset; table ip test { chain out { type %s hook output priority -100; tcp dport %d %s; }; }"
		m.Run(t, "nft %s", lab.Quote(fmt.Sprintf(table, kind, a.Port(), text)))
	}
	rule("filter", "meta skuid 60002 reject with tcp reset")
	requireOutcome(t, "a on shm", m, a, asUser(60001))
	requireOutcome(t, "error .*nothing is listening", m, a, asUser(60002))
	rule("nat", fmt.Sprint("dnat to ", b))
	requireOutcome(t, "b on iwarp; .*not direct", m, a)
}

func TestLabASandboxGetsIWARP(t *testing.T) {
	if playRole(t) {
		return
	}
	t.Parallel()
	for _, c := range []struct{ server, client, want string }{
		{"", "memfd_create", "iwarp; .*memfd_create: " + syscall.EPERM.Error()},
		{"", "unix", "iwarp; .*socket: " + syscall.EAFNOSUPPORT.Error()},
		{"unix", "", "iwarp; .*its sandbox"},
		{"madvise", "", "iwarp; .+"}, // the listener cannot map the memory
		{"memfd_create", "", "shm"},  // only the dialer makes memory
	} {
		addr := loopback(t)
		startServer(t, lab.Host, "a", addr, lab.Env("DENY", c.server))
		requireOutcome(t, "a on "+c.want, lab.Host, addr, lab.Env("DENY", c.client))
	}
}
