//go:build lab

package conn_test

import (
	"fmt"
	"net/netip"
	"os"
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

// A labBackend is a back end under test, whose peer is a device in guest 1. The
// software back ends run on the host, and the device back end in guest 2.
type labBackend struct {
	name    string
	rail    lab.Rail
	backend provider.Backend
	// besideTCP sets PlainTCP and Upgrade at this end.
	besideTCP bool
}

var (
	labSoftwareIWARP = labBackend{name: "SoftwareIWARP", rail: lab.SIW, backend: provider.Software}
	labSoftwareRoCE  = labBackend{name: "SoftwareRoCE", rail: lab.RXE1, backend: provider.Software}
	labRXE           = labBackend{name: "rxe", rail: lab.RXE1, backend: provider.Adapter}
	labSIW           = labBackend{name: "siw", rail: lab.SIW, backend: provider.Adapter}

	labDevices  = []labBackend{labRXE, labSIW}
	labBackends = []labBackend{labSoftwareIWARP, labSoftwareRoCE, labRXE, labSIW}
)

// enter returns the machine that has b, and reports whether this process is on it.
// If it is not, enter has already run the test there.
func (b labBackend) enter(t *testing.T, options ...lab.Option) (lab.Machine, bool) {
	if b.backend == provider.Software {
		return lab.Host, true
	}
	guest := lab.Guest(t, 2)
	return guest, guest.Enter(t, options...)
}

// eachLabBackend runs test for each back end, on the machine that has it.
func eachLabBackend(t *testing.T, test func(t *testing.T, b labBackend, here lab.Machine)) {
	for _, b := range labBackends {
		t.Run(b.name, func(t *testing.T) {
			if here, ok := b.enter(t); ok {
				test(t, b, here)
			}
		})
	}
}

func (b labBackend) setup(addr netip.AddrPort) conntest.Setup {
	s := conntest.Setup{
		Network: b.rail.Network(), Address: addr.String(),
		Listen: conn.ListenConfig{Backend: b.backend}, Dialer: conn.Dialer{Backend: b.backend},
	}
	if b.besideTCP {
		s.Dialer.PlainTCP, s.Dialer.Upgrade = true, true
		s.Listen.PlainTCP = b.name != labSIW.name // siw cannot share its port
		s.Listen.Upgrade = true
		// These keep a slow guest from being taken for a silent plain peer.
		s.Dialer.FailureTimeout, s.Listen.PlainTCPWait = lab.Patience, time.Minute
	}
	return s
}

func (b labBackend) dial(t *testing.T, addr netip.AddrPort) *conn.Conn {
	t.Helper()
	s := b.setup(addr)
	c, err := s.Dialer.Dial(s.Network, s.Address)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return b.checked(t, c.(*conn.Conn))
}

func (b labBackend) accept(t *testing.T, l *conn.Listener) *conn.Conn {
	t.Helper()
	return b.checked(t, conntest.Accept(t, l))
}

// checked checks that c uses b, and gives it a deadline.
func (b labBackend) checked(t *testing.T, c *conn.Conn) *conn.Conn {
	t.Helper()
	require.Equal(t, b.rail.Network(), c.Info().Network)
	require.Equal(t, b.backend, c.Info().Backend)
	require.NoError(t, c.SetDeadline(time.Now().Add(lab.Patience/2)))
	return c
}

// A labFamily gives a machine's IPv4 or its IPv6 address.
type labFamily func(lab.Machine, lab.Rail) netip.Addr

// eachLabDevice runs test once for each kind of device.
func eachLabDevice(t *testing.T, test func(t *testing.T, b labBackend)) {
	for _, b := range labDevices {
		t.Run(b.name, func(t *testing.T) { test(t, b) })
	}
}

func (b labBackend) adapters() provider.Provider {
	if b.rail == lab.SIW {
		return iwarp.Adapters()
	}
	return roce.Adapters()
}

// processStatus returns a number from /proc/self/status.
func processStatus(tb testing.TB, name string) (n int) {
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(tb, err)
	_, rest, _ := strings.Cut(string(status), "\n"+name+":")
	_, err = fmt.Sscan(rest, &n)
	require.NoError(tb, err)
	return n
}
