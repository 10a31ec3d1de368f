//go:build lab

package multipath_test

import (
	"fmt"
	"io"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

// endlessTimeout is a failure timeout that no test lasts for.
const endlessTimeout = time.Hour

// A killTest has two processes dial each other on iWARP and on RoCE, and then kills one.
type killTest struct {
	providers  func() (iWARP, roCE provider.Provider)
	iWARPRails [2]lab.Rail
	conns      int // in each direction, on each network
}

func TestLabKilledPeer(t *testing.T) {
	t.Run("software", func(t *testing.T) {
		t.Parallel()
		// Linux sends only a few ICMP messages a second, which all the connections have to share.
		killTest{
			providers: func() (_, _ provider.Provider) {
				return iwarp.Software(iwarp.Config{}), roce.Software(roce.Config{})
			},
			iWARPRails: [2]lab.Rail{lab.RXE1, lab.RXE2},
			conns:      30,
		}.run(t, func() (_, _ lab.Machine) { return lab.Namespace(t), lab.Namespace(t) })
	})
	t.Run("devices", func(t *testing.T) {
		t.Parallel()
		killTest{
			providers:  func() (_, _ provider.Provider) { return iwarp.Adapters(), roce.Adapters() },
			iWARPRails: [2]lab.Rail{lab.SIW, lab.SIW},
			conns:      2,
		}.run(t, func() (_, _ lab.Machine) { return lab.Guest(t, 1), lab.Guest(t, 2) })
	})
}

func (k killTest) run(t *testing.T, machines func() (_, _ lab.Machine)) {
	if lab.Role() != "" {
		k.play(t)
		return
	}
	here, there := machines()
	port := lab.Env("PORT", lab.Port(t))
	survivor := here.Spawn(t, "survivor", port, lab.Env("PEER", there.Number()))
	victim := there.Spawn(t, "victim", port, lab.Env("PEER", here.Number()))
	for _, step := range []string{"listening", "connected"} {
		survivor.WaitFor(step)
		victim.WaitFor(step)
		survivor.Send("go")
		victim.Send("go")
	}
	victim.Kill()
	t.Log(strings.TrimSpace(survivor.Wait()))
}

// meet returns once the other process has reached the step too.
func meet(t *testing.T, step string) {
	fmt.Println(step)
	_, err := fmt.Scanln(new(string))
	require.NoError(t, err)
}

func (k killTest) play(t *testing.T) {
	number, err := strconv.Atoi(os.Getenv("PEER"))
	require.NoError(t, err)
	peer := lab.Numbered(number)
	iWARP, roCE := k.providers()
	s := conntest.Setup{Network: "rdma", Address: "0.0.0.0:" + os.Getenv("PORT")}
	s.Listen = conn.ListenConfig{Providers: []provider.Provider{iWARP, roCE}, FailureTimeout: endlessTimeout}
	s.Dialer.FailureTimeout = endlessTimeout
	l := s.Listener(t)
	meet(t, "listening")

	overIWARP := []route{{iWARP, peer.Addr(k.iWARPRails[0])}, {iWARP, peer.Addr(k.iWARPRails[1])}}
	overRoCE := []route{{roCE, peer.Addr(lab.RXE1)}, {roCE, peer.Addr(lab.RXE2)}}
	groups := make(map[string][]*conn.Conn)
	add := func(role string, c *conn.Conn) {
		name := c.Info().Path.Provider.Network() + " " + role
		groups[name] = append(groups[name], c)
	}
	for _, routes := range [][]route{overIWARP, overRoCE} {
		s.Dialer.Paths = planOver(standby, routes...)
		for range k.conns {
			add("dialer", s.Dial(t, l))
			add("listener", conntest.Accept(t, l))
		}
	}
	// One connection of each group is busy in both directions, and the others are idle.
	for _, conns := range groups {
		go func() {
			for data := make([]byte, 4096); ; time.Sleep(time.Millisecond) {
				if _, err := conns[0].Write(data); err != nil {
					return
				}
			}
		}()
	}
	meet(t, "connected")
	if lab.Role() == "victim" {
		time.Sleep(endlessTimeout)
	}

	start := time.Now()
	require.Len(t, groups, 4)
	results := make(chan error)
	for name, conns := range groups {
		go func() {
			var err error
			for _, c := range conns {
				_ = c.SetReadDeadline(start.Add(lab.Patience / 2))
				_, err = io.Copy(io.Discard, c)
				results <- err
			}
			fmt.Printf("%s: %v after the order to kill: %v\n", name, time.Since(start).Round(time.Millisecond), err)
			results <- err
		}()
	}
	for range len(groups) * (k.conns + 1) {
		require.ErrorIs(t, <-results, conn.ErrPeerLost)
	}
}

// A firewall answers as a killed peer's host does, while the peer lives.
func TestLabFirewallIsNoKilledPeer(t *testing.T) {
	t.Parallel()
	first, second := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	// reject has a firewall rule in force until the dialer has seen the first path stop working.
	reject := func(t *testing.T, c *conn.Conn, rule string) {
		lab.Host.Run(t, "nft 'table ip test { chain input { type filter hook input priority 0; %s; }; }'", rule)
		write(t, c, []byte("sent into the firewall"))
		require.Eventually(t, func() bool {
			state := states(c)[0]
			return state == conn.PathSuspect || state == conn.PathDown
		}, lab.Patience/4, time.Millisecond)
		time.Sleep(100 * time.Millisecond) // for the answer to a dial
		lab.Host.Run(t, "nft delete table ip test")
		requireRead(t, c, "sent into the firewall")
	}
	for name, tc := range map[string]struct {
		provider provider.Provider
		disturb  func(*testing.T, *conn.Conn)
	}{
		"TCP_reset_on_one_path": {iwarp.Software(iwarp.Config{}), func(t *testing.T, c *conn.Conn) {
			reject(t, c, "ip daddr 192.0.2.1 meta l4proto tcp reject with tcp reset")
		}},
		"TCP_reset_on_all_paths": {iwarp.Software(iwarp.Config{}), func(t *testing.T, c *conn.Conn) {
			lab.Host.Run(t, "ss --kill --tcp state established")
			require.Eventually(t, func() bool { return total(c).Rejoins >= 2 }, lab.Patience/4, time.Millisecond)
		}},
		"ICMP_on_one_path": {roce.Software(roce.Config{}), func(t *testing.T, c *conn.Conn) {
			reject(t, c, "ip daddr 192.0.2.1 udp dport 4791 reject")
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if !lab.Isolate(t) {
				return
			}
			lab.Host.Run(t, "ip addr add %v dev lo && ip addr add %v dev lo", first, second)
			s := conntest.Setup{Network: "rdma", Address: "0.0.0.0:0"}
			s.Listen = conn.ListenConfig{Providers: []provider.Provider{tc.provider}, FailureTimeout: endlessTimeout}
			s.Dialer.Paths = planOver(standby, route{tc.provider, first}, route{tc.provider, second})
			s.Dialer.FailureTimeout = endlessTimeout
			client, server := s.Pair(t)
			go func() { _, _ = io.Copy(server, server) }() // the client notices a failure
			tc.disturb(t, client)
			exchangeFor(t, client, 1500*time.Millisecond) // which is longer than the listener waits for a join
		})
	}
}
