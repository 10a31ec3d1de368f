//go:build lab

package conn_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
)

// The listener's host has siw and rxe. Its RDMA clients are written in C, and use the same devices.
func TestLabPlainTCPBesideDevices(t *testing.T) {
	here, there := lab.Guest(t, 2), lab.Guest(t, 1)
	if !here.Enter(t) {
		return
	}
	s := conntest.Setup{Network: "rdma", Listen: conn.ListenConfig{PlainTCP: true, PlainTCPWait: time.Minute}}
	for name, listen := range map[string]func(*testing.T) *conn.Listener{
		"Listen": func(t *testing.T) *conn.Listener { return s.Listener(t) },
		"Adopt":  func(t *testing.T) *conn.Listener { return adopt(t, s, listenTCP(t, s.Address)) },
	} {
		t.Run(name, func(t *testing.T) {
			port := lab.Port(t)
			s.Address = fmt.Sprint(":", port)
			l := listen(t)
			bindings := l.Bindings()
			siw := bindings[slices.IndexFunc(bindings, func(b conn.Attempt) bool { return b.Provider == iwarp.Adapters() })]
			require.ErrorContains(t, siw.Err, "software iWARP serves this adapter's peers")

			// A health check would stop a listener of siw's.
			onSIW := netip.AddrPortFrom(here.Addr(lab.SIW), port)
			require.NoError(t, plainClient(t, net.TCPAddrFromAddrPort(onSIW), "").Close())
			conntest.RequireStream(t, conntest.Accept(t, l), nil)
			there.Start(t, "bash -c 'printf hello >/dev/tcp/%v/%d'", onSIW.Addr(), port).Wait()
			conntest.RequireStream(t, conntest.Accept(t, l), []byte("hello"))

			run := rstream.Test{Size: 10_000, Count: 2, Iterations: 1, Verify: true}
			for rail, backend := range map[lab.Rail]provider.Backend{lab.SIW: provider.Software, lab.RXE1: provider.Adapter} {
				peer := there.Start(t, "%s", run.ClientCommand(netip.AddrPortFrom(here.Addr(rail), port)))
				runSIW(t, labBackend{rail: rail, backend: backend}.accept(t, l), peer, false, run)
			}
		})
	}
}

// The silent clients use up the descriptors long before they fill the listener's places.
func TestLabSilentClientsAtTheDescriptorLimit(t *testing.T) {
	if !lab.Isolate(t) {
		return
	}
	s := softwareIWARP()
	s.Listen.FailureTimeout = time.Hour
	ln := listenTCP(t, "127.0.0.1:0")
	for range 1000 {
		plainClient(t, ln.Addr(), "")
	}
	plainClient(t, ln.Addr(), "GET /last\r\n")
	reachedLast := make(chan struct{})
	s.Listen.Trace = &conn.Trace{AttemptFailed: func(a conn.Attempt) {
		if errors.Is(a.Err, conn.ErrProtocol) {
			close(reachedLast)
		}
	}}
	defer lab.LeaveDescriptors(t, 20)()
	adopt(t, s, ln)
	select {
	case <-reachedLast:
	case <-time.After(20 * time.Second):
		t.Fatal("each 20 silent clients were given a wait of their own")
	}
}
