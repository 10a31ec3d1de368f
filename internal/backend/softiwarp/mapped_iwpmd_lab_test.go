//go:build lab

package softiwarp

import (
	"bytes"
	"fmt"
	"net/netip"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/iwpmd"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/iwpm"
)

// The listeners here are software ones. They stand in for an adapter's, on its mapped port.
func TestLabBesideIWPMD(t *testing.T) {
	if !lab.InGuest(t, 1) {
		return
	}
	guest := lab.Guest(t, 1)
	holdsPort := func() bool {
		sockets, err := os.ReadFile("/proc/net/udp")
		return err == nil && bytes.Contains(sockets, fmt.Appendf(nil, ":%04X ", iwpm.Port))
	}
	addDevice := guest.RemoveDevice(t, lab.SIW)
	l := listenOn(t, netip.IPv6Unspecified())
	require.True(t, holdsPort())
	addDevice()
	require.Eventually(t, func() bool { return !holdsPort() }, testTimeout, 10*ms, "iwpmd could not start")
	daemon := iwpmd.Start(t, guest)

	config := Config{mapper: &portMapper{}}
	config.mapper.client.MinWait = testTimeout // the guest is emulated
	for _, host := range []netip.Addr{guest.Addr(lab.SIW), guest.Addr6(lab.SIW)} {
		plain := netip.AddrPortFrom(host, lab.Port(t))
		daemon.Map(t, plain, l.Addr().Port())
		// iwpmd has read the mapping by the time that it has answered this dial.
		require.ErrorIs(t, dialErr(t, config, netip.AddrPortFrom(host, lab.Port(t))), verbs.ErrNoListener)
		client, _ := connectTo(t, config, plain, l)
		require.Equal(t, plain, client.Info().Remote)
	}
}
