package portmap

import (
	"net/netip"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/wire/iwpm"
)

func TestRefusalByICMPEndsALookUp(t *testing.T) {
	// Connecting a socket keeps its port from other tests, and refuses other senders.
	closed := newPeer(t, 0)
	raw, err := closed.SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) {
		require.NoError(t, unix.Connect(int(fd), &unix.SockaddrInet4{Addr: loopback.As4(), Port: int(closed.addr().Port())}))
	}))
	c := &Client{Port: closed.addr().Port(), MinWait: time.Hour}
	require.ErrorIs(t, (<-startLookUp(t.Context(), c)).err, ErrNotMapped)
}

// Two Responders stand for two processes.
func TestProcessesShareThePort(t *testing.T) {
	dialer := newPeer(t, 0)
	first, addr, holder := newResponder(t)
	holder.Close()
	second := &Responder{Port: first.Port, host: &fakeHost{}}
	defer first.Announce(netip.AddrPortFrom(loopback, 1))()
	withdraw := second.Announce(netip.AddrPortFrom(loopback, 2))
	require.ElementsMatch(t, []iwpm.Type{iwpm.Accept, iwpm.Reject}, []iwpm.Type{dialer.ask(addr, 1), dialer.ask(addr, 2)})
	withdraw()
	require.Equal(t, iwpm.Accept, dialer.ask(addr, 1))
}

func TestListenersOnOtherAddressesAreNotRevealed(t *testing.T) {
	dialer := newPeer(t, 0)
	r, addr, holder := newResponder(t)
	holder.Close()
	private := netip.MustParseAddrPort("127.0.0.2:2")
	defer r.Announce(netip.AddrPortFrom(loopback, 1))()
	defer r.Announce(private)()
	dialer.send(iwpm.Message{Handle: 1, Listener: private, Dialer: dialer.addr()}.Append(nil), addr)
	answer, _ := dialer.receive()
	require.Equal(t, iwpm.Reject, answer.Type)
}

func TestFindingIWARPDevices(t *testing.T) {
	root := fstest.MapFS{"proc/sys/net/core/somaxconn": {}}
	require.True(t, inOtherNamespace(root))
	require.False(t, inOtherNamespace(fstest.MapFS{}), "without /proc it is not known")
	root["proc/sys/net/core/netdev_max_backlog"] = &fstest.MapFile{}
	require.False(t, inOtherNamespace(root))

	for _, c := range []struct {
		file, data string
		want       bool
	}{
		{"sys/other", "", false},
		{"sys/class/infiniband/mlx5_0/node_type", "1: CA\n", false},
		{"sys/class/infiniband/siw0/node_type", "4: RNIC\n", true},
	} {
		root[c.file] = &fstest.MapFile{Data: []byte(c.data)}
		got, err := hasIWARPDevice(root)
		require.NoError(t, err)
		require.Equal(t, c.want, got, c.file)
	}
	_, err := hasIWARPDevice(fstest.MapFS{"sys/class/infiniband/unreadable/other": {}})
	require.Error(t, err)
}
