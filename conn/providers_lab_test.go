//go:build lab

package conn_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// pairingRail is the rail whose devices the pairings replace.
const pairingRail = lab.RXE2

// patientDialer gives an emulated device the time that a real one gets by default.
var patientDialer = conn.Dialer{FallbackDelay: 3 * time.Second, FailureTimeout: time.Minute}

func providerName(c net.Conn) string { return verbs.Name(c.(*conn.Conn).Info().Path.Provider) }

// eachLine calls do with each line of standard input.
func eachLine(do func(string)) {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		do(lines.Text())
	}
}

// pairingListener listens on wildcards, whose ports it prints. For each line of
// input, it waits until the provider named there serves the rail, takes one
// connection on its next port, and answers with the name of that connection's provider.
func pairingListener(t *testing.T, pairings int) {
	here := lab.Guest(t, 1).Addr(pairingRail)
	var listeners []*conn.Listener
	for range pairings {
		listeners = append(listeners, conntest.Setup{Network: "rdma", Address: ":0"}.Listener(t))
	}
	eachLine(func(want string) {
		l := listeners[0]
		listeners = listeners[1:]
		require.Eventually(t, func() bool {
			var serving []string
			for _, b := range l.Bindings() {
				if b.Err == nil && (b.Addr.Addr() == here || b.Addr.Addr().IsUnspecified()) {
					serving = append(serving, verbs.Name(b.Provider))
				}
			}
			return strings.Join(serving, ",") == want
		}, lab.Patience, 50*time.Millisecond)
		fmt.Println("ready at", netip.AddrPortFrom(here, l.Addr().(*net.TCPAddr).AddrPort().Port()))
		c := conntest.Accept(t, l)
		conntest.RequireStream(t, c, []byte("which?"))
		_, err := io.WriteString(c, providerName(c))
		require.NoError(t, err)
		require.NoError(t, c.Close())
		require.NoError(t, l.Close())
	})
}

// pairingDialer dials each address on its input, and prints the connection's provider
// at each end.
func pairingDialer(t *testing.T) {
	eachLine(func(address string) {
		c, err := patientDialer.Dial("rdma", address)
		require.NoError(t, err)
		_, err = io.WriteString(c, "which?")
		require.NoError(t, err)
		require.NoError(t, c.(*conn.Conn).CloseWrite())
		theirs, err := io.ReadAll(c)
		require.NoError(t, err)
		require.NoError(t, c.Close())
		fmt.Printf("got %s to %s, not %v\n", providerName(c), theirs, c.(*conn.Conn).Info().Others)
	})
}

// One process at each end lasts through all the pairings, so both must follow
// their devices as they come and go.
func TestLabPairings(t *testing.T) {
	const none, rxe, siw = "none", "rxe", "siw"
	pairings := []struct{ dialer, listener, want string }{
		{rxe, rxe, "roce/adapter to roce/adapter"},
		{none, rxe, "iwarp/software to iwarp/software"},
		{siw, rxe, "iwarp/adapter to iwarp/software"},
		{siw, none, "iwarp/adapter to iwarp/software"},
		{none, none, "iwarp/software to iwarp/software"},
		{rxe, none, "iwarp/software to iwarp/software"},
		{rxe, siw, "iwarp/software to iwarp/adapter"},
		{none, siw, "iwarp/software to iwarp/adapter"},
		{siw, siw, "iwarp/adapter to iwarp/adapter"},
	}
	serving := map[string]string{none: "iwarp/software", rxe: "roce/adapter,iwarp/software", siw: "iwarp/adapter"}
	switch lab.Role() {
	case "listener":
		pairingListener(t, len(pairings))
		return
	case "dialer":
		pairingDialer(t)
		return
	}

	equip := func(m lab.Machine) func(kind string) {
		has := rxe
		change := func(kind string) {
			if has != kind && has != none {
				m.Run(t, "rdma link delete %s", pairingRail.Device())
			}
			if has != kind && kind != none {
				m.Run(t, "rdma link add %s type %s netdev %s", pairingRail.Device(), kind, pairingRail.Interface())
			}
			has = kind
		}
		t.Cleanup(func() { change(rxe) })
		return change
	}
	equipListener, equipDialer := equip(lab.Guest(t, 1)), equip(lab.Guest(t, 2))
	listener, dialer := lab.Guest(t, 1).Spawn(t, "listener"), lab.Guest(t, 2).Spawn(t, "dialer")
	for _, p := range pairings {
		equipDialer(p.dialer)
		equipListener(p.listener)
		listener.Send(serving[p.listener])
		dialer.Send(listener.WaitFor(`ready at (\S+)`)[1])
		got := dialer.WaitFor(`got (.*), not .*`)
		require.Equal(t, p.want, got[1], "%s to %s: %s", p.dialer, p.listener, got[0])
	}
	for _, p := range []*lab.Process{listener, dialer} {
		p.CloseInput()
		p.Wait()
	}
}

func TestLabNoDeviceReachesRXE(t *testing.T) {
	guest := lab.Guest(t, 1)
	addr := netip.AddrPortFrom(guest.Addr(lab.RXE1), lab.Port(t))
	peer := guest.Start(t, "%s", rstreamPingPong.ServerCommand(addr))
	peer.WaitFor("^name")
	c, err := conn.Dial("rdma", addr.String())
	require.NoError(t, err)
	defer c.Close()
	require.Equal(t, "roce/software", providerName(c))
	_, err = rstreamPingPong.Client(c)
	require.NoError(t, err)
	peer.Wait()
}

// A host with devices also has addresses that no device serves, such as those of a
// pod's overlay network.
func TestLabAddressesOfAHostWithDevices(t *testing.T) {
	guest := lab.Guest(t, 1)
	if !guest.Enter(t) {
		return
	}
	guest.RemoveDevice(t, pairingRail)
	l := conntest.Setup{Network: "rdma", Address: ":0"}.Listener(t)
	at := func(addr netip.Addr) string {
		return netip.AddrPortFrom(addr, l.Addr().(*net.TCPAddr).AddrPort().Port()).String()
	}
	asFromElsewhere := patientDialer
	asFromElsewhere.Providers = conntest.WithoutSharedMemory()
	for addr, want := range map[netip.Addr]string{
		netip.MustParseAddr("127.0.0.1"): "iwarp/software",
		netip.IPv6Loopback():             "iwarp/software",
		guest.Addr(pairingRail):          "iwarp/software",
		guest.Addr(lab.RXE1):             "roce/adapter",
		guest.Addr6(lab.RXE1):            "roce/adapter",
		guest.Addr(lab.SIW):              "iwarp/adapter",
	} {
		for want, d := range map[string]conn.Dialer{want: asFromElsewhere, "shm/software": patientDialer} {
			c, err := d.Dial("rdma", at(addr))
			require.NoError(t, err)
			require.Equal(t, want, providerName(c), "to %v, not %v", addr, c.(*conn.Conn).Info().Others)
			require.NoError(t, c.Close())
			conntest.RequireStream(t, conntest.Accept(t, l), nil)
		}
	}

	strict := conn.Dialer{Backend: provider.Adapter}
	_, err := strict.Dial("rdma", at(lab.Host.Addr(pairingRail)))
	requireFatal(t, err, "dial", conn.ErrNoDevice)
	require.ErrorContains(t, err, pairingRail.Interface())
	named := regexp.MustCompile(`[\d.]+`).FindAllString(err.Error(), -1)
	require.True(t, slices.Contains(named, guest.Addr(lab.RXE1).String()), "it names no address that would work: %v", err)
}
