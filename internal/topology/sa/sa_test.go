package sa

import (
	"errors"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestCloseEndsCallsAndDoesNotWaitForASilentSA(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		s.set(func() { s.toSA = dropAll })
		failed := make(chan error, 1)
		go func() { _, err := c.Paths(t.Context(), base, to(far)); failed <- err }()
		synctest.Wait()
		start := time.Now()
		require.NoError(t, c.Close())
		assert.Equal(t, closeWait, time.Since(start))
		require.ErrorIs(t, <-failed, net.ErrClosed)
		_, err := c.Route(t.Context(), base, to(far))
		require.ErrorIs(t, err, net.ErrClosed)
	})
}

type brokenTransport struct{ *Queue }

var errBroken = errors.New("device gone")

func (b brokenTransport) Receive() ([]byte, error) {
	mad, err := b.Queue.Receive()
	if err != nil {
		err = errBroken
	}
	return mad, err
}

func TestTransportFailureEndsTheClientAndIsAChange(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSubnet(1, 1, 0)
		c := New(brokenTransport{s.queue})
		defer c.Close()
		changes := watch(t, c)
		mustList(t, c, to(0))
		require.NoError(t, s.queue.Close())
		assert.Equal(t, []verbs.Change{pathChanged}, changes())
		_, err := c.Route(t.Context(), base, to(0))
		require.ErrorIs(t, err, errBroken)
	})
}
