//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestASocketIsSeenWhileNoDescriptorIsFree(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	c, err := net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	d := new(device)
	d.diag, err = openSocketDiag()
	require.NoError(t, err)
	defer d.diag.close()

	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}))
	defer func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
	socket := d.socketFinder(c.LocalAddr().(*net.TCPAddr).AddrPort(), l.Addr().(*net.TCPAddr).AddrPort())()
	require.NotNil(t, socket)
	_, err = openSocketDiag()
	require.ErrorIs(t, err, syscall.EMFILE)

	d.diag.close()
	_, ok := socket.state()
	require.False(t, ok)
}

// In each case 1,000 bytes have been written, and only the last state shows them acknowledged.
func TestAckGoal(t *testing.T) {
	for name, states := range map[string][]socketState{
		"acknowledged at once":   {{written: 1000, acked: 1000}},
		"later writes":           {{written: 1000, acked: 400}, {written: 5000, acked: 999}, {written: 9000, acked: 1000}},
		"an ack counted twice":   {{written: 1300, acked: 700}, {written: 1000, acked: 1000}},
		"two acks counted twice": {{written: 1300, acked: 700}, {written: 1200, acked: 900}, {written: 1000, acked: 1000}},
	} {
		goal := newAckGoal()
		for i, state := range states {
			assert.Equal(t, i == len(states)-1, goal.reached(state), "%s, state %d", name, i)
		}
	}
}
