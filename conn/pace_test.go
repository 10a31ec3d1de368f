package conn_test

import (
	"net"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Comparing two errorLists with == panics.
type errorList []error

func (errorList) Error() string { return "several errors" }

func TestPacedCopyTakesAnyError(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.Dialer.Paths = pathsel.Require(qos.Requirements{ServiceRate: qos.Mbps})
		client, _ := h.Pair(t)
		_, err := client.ReadFrom(iotest.ErrReader(errorList{}))
		require.Equal(t, errorList{}, err)
	})
}

func TestPacedEmptyWriteSeesClose(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.Dialer.Paths = pathsel.Require(qos.Requirements{ServiceRate: qos.Mbps})
		client, _ := h.Pair(t)
		require.NoError(t, client.Close())
		_, err := client.Write(nil)
		require.ErrorIs(t, err, net.ErrClosed)
	})
}
