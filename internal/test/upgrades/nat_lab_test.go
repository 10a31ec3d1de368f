//go:build lab

package upgrades

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/protocol/upgrade"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/qos"
)

// serveEchoes listens on every address until its input ends.
func serveEchoes(t *testing.T) {
	setup := conntest.Setup{Network: "rdma", Address: ":" + os.Getenv("PORT"), Listen: conn.ListenConfig{Upgrade: true}}
	l := setup.Listener(t)
	go func() {
		for n := 1; ; n++ {
			c, err := l.Accept()
			if err != nil {
				return
			}
			info := c.(*conn.Conn).Info()
			fmt.Printf("accepted %d from %v upgraded %v\n", n, c.RemoteAddr(), info.Upgraded)
			go func() {
				defer c.Close()
				_, _ = io.Copy(c, c) // the client checks what comes back
			}()
		}
	}()
	fmt.Println("listening")
	_, _ = io.Copy(io.Discard, os.Stdin)
}

// TestLabUpgradeThroughNAT dials from one guest to another, through a translated address.
func TestLabUpgradeThroughNAT(t *testing.T) {
	if lab.Role() == "server" {
		serveEchoes(t)
		return
	}
	here, there := lab.Guest(t, 2), lab.Guest(t, 1)
	if !here.Enter(t) {
		return
	}
	port := lab.Port(t)
	server := there.Spawn(t, "server", lab.Env("PORT", port))
	front := there.Translate(t, port)
	capture := here.Capture(t, lab.RXE1)
	server.WaitFor("^listening")

	accepted := 0
	// dial checks that the server's next connection is this one, with NAT's address.
	dial := func(d conn.Dialer, upgraded bool) *conn.Conn {
		d.Upgrade = true
		d.FailureTimeout = cmp.Or(d.FailureTimeout, lab.Patience/2) // a guest is slow to open a device
		c, err := d.DialStream(t.Context(), "rdma", front.String())
		require.NoError(t, err)
		t.Cleanup(func() { c.Close() })
		require.Equal(t, upgraded, c.Info().Upgraded, c.Info().Unapplied)
		require.Equal(t, front.String(), c.RemoteAddr().String())
		require.NoError(t, conntest.Echo(c, conntest.Bytes(1, 100_000)))
		accepted++
		server.WaitFor(fmt.Sprintf(`^accepted %d from %v:\d+ upgraded %v`, accepted, front.Addr(), upgraded))
		return c
	}
	// Each dial is limited, because one that races siw and drops the attempt can stop siw's listener.
	only := func(r lab.Rail) []netip.Prefix { return []netip.Prefix{netip.PrefixFrom(there.Addr(r), 32)} }

	onRXE := dial(conn.Dialer{UpgradeTo: only(lab.RXE1)}, true)
	require.Equal(t, lab.RXE1.Device(), onRXE.Info().Path.Device)
	const marker = "these bytes went through rxe"
	require.NoError(t, conntest.Echo(onRXE, []byte(marker)))
	for _, sender := range []lab.Machine{here, there} {
		filter := fmt.Sprintf("infiniband && %s && frame contains %q", lab.From(sender.Addr(lab.RXE1)), marker)
		require.Positive(t, capture.Count(filter))
	}

	checkTokens(t, front)
	accepted++ // the claim that was not refused
	require.NoError(t, conntest.Echo(onRXE, []byte(marker)))

	require.Equal(t, lab.SIW.Device(), dial(conn.Dialer{UpgradeTo: only(lab.SIW)}, true).Info().Path.Device)
	bothRXE := append(only(lab.RXE1), only(lab.RXE2)...)
	config := pathsel.Config{Timeout: lab.Patience / 4} // a probe opens devices too
	survive := config.Require(qos.Requirements{Survive: qos.Port})
	require.True(t, dial(conn.Dialer{UpgradeTo: bothRXE, Paths: survive}, true).Info().Redundant)

	there.Cut(t, lab.RXE2)
	stayed := dial(conn.Dialer{UpgradeTo: only(lab.RXE2), FailureTimeout: lab.GuestTimeout}, false)
	require.Contains(t, whyNot(t, stayed), there.Addr(lab.RXE2).String())
}

// checkTokens claims one offer with a guessed token, with the right one, and with that again.
func checkTokens(t *testing.T, front netip.AddrPort) {
	_, offer := ask(t, iwarp.Software(iwarp.Config{}), front)
	adapter := netip.AddrPortFrom(lab.Numbered(1).Addr(lab.RXE1), offer.Port)
	require.Contains(t, offer.Addresses, upgrade.Address{Network: "roce", Addr: adapter.Addr()})

	guess := offer.Token
	guess[0]++
	_, err := open(t, roce.Adapters(), adapter, guess.Claim())
	require.Equal(t, stream.ErrToken, stream.Refused(err))

	s, err := open(t, roce.Adapters(), adapter, offer.Token.Claim())
	require.NoError(t, err)
	require.NoError(t, s.Commit())
	require.NoError(t, conntest.Echo(s, []byte("taken")))

	_, err = open(t, roce.Adapters(), adapter, offer.Token.Claim())
	require.Equal(t, stream.ErrToken, stream.Refused(err))
	require.NoError(t, conntest.Echo(s, []byte("undisturbed")))
}
