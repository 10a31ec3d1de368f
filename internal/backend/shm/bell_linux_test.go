package shm

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
)

// A socket holds only a few hundred bells, and one that did not fit would wake nobody.
func TestBellsDoNotPileUp(t *testing.T) {
	client, server := conformance.Pair(t, setup(t), conformance.Config())
	from, to := client.(*activeQP).qp, server.(*qp)
	for range 1000 {
		require.False(t, to.prepareWait(0))
		from.sock.ring()
		from.sock.ring()
		unread, err := unix.IoctlGetInt(to.sock.fd, unix.SIOCINQ)
		require.NoError(t, err)
		require.Positive(t, unread)
		require.LessOrEqual(t, unread, 2*parksPerDiscard)
	}
}
