package multipath_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
)

func TestJoinTakesTheSecret(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		m := newManualDialer(t, r)
		_, server := m.open()
		used := m.token(1, 5)
		second, oldProof := m.join(used)

		refused := [][]byte{used, m.token(1, 4), m.token(2, 9), m.token(200, 9), make([]byte, 16)}
		for i := range used {
			guess := m.token(1, 6)
			guess[i] ^= 1
			refused = append(refused, guess)
		}
		for _, token := range refused {
			_, err := m.dial(1, 2, token)
			require.ErrorIs(t, err, conn.ErrRejected, "token %x", token)
			require.Same(t, stream.ErrJoin, stream.Refused(err))
		}

		// Somebody who has copied a valid token and an old proof fails the challenge.
		thief, err := m.dial(1, 2, m.token(1, 6))
		require.NoError(t, err)
		_, err = thief.Write(oldProof)
		require.NoError(t, err)
		n, err := thief.Read(make([]byte, 1))
		require.Zero(t, n)
		require.ErrorIs(t, err, conn.ErrPeerLost)
		failures := r.listenerLog.failed()
		require.Len(t, failures, len(refused)+1)
		require.ErrorContains(t, failures[len(refused)].Err, "does not know the connection's secret")

		require.Zero(t, server.Info().Paths[1].Rejoins)
		m.sendData(second, 0, "undisturbed")
		requireRead(t, server, "undisturbed")
		m.join(m.token(1, 7))
		require.Equal(t, 1, server.Info().Paths[1].Rejoins)
	})
}

func TestUnfinishedJoinsAreLimited(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		r.Listen.Backlog = 3
		m := newManualDialer(t, r)
		for range r.Listen.Backlog {
			_, err := m.offer()
			require.NoError(t, err)
		}
		_, err := m.offer()
		require.ErrorIs(t, err, stream.ErrBacklog)

		for number := range byte(20) {
			_, err := m.dial(1, 2, m.token(1, 1+number))
			require.NoError(t, err)
		}
		time.Sleep(100 * time.Millisecond)
		require.Equal(t, 1, r.b.Port(1).Device().QueuePairs(), "joins in progress for one path")

		require.NoError(t, m.l.SetDeadline(time.Now().Add(11*time.Second)))
		_, err = m.l.Accept()
		require.Error(t, err, "an unconfirmed connection was accepted")
		require.Zero(t, r.queuePairs())
		m.open()
	})
}
