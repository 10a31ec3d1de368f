package multipath_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
)

func TestImpossibleFramesEndTheConnection(t *testing.T) {
	for wantErr, frames := range map[string][]frame{
		"past the limit of 262144":       {{Offset: 256 << 10, Length: 1}},
		"at offset 18446744073709551615": {{Offset: 1<<64 - 1, Length: 2}},
		"past the limit of 0":            {{Flags: flagEnd}, {Length: 1}},
		"acknowledged 1 bytes of 0":      {{Received: 1}},
		"more than was sent on a path":   {{Seen: 1 << 20}},
		"closed without ending":          {{Flags: flagClosed}},
		"contradicts what it sent":       {{Flags: flagEnd, Offset: 9}, {Flags: flagEnd, Offset: 8}},
	} {
		simulate(t, standby, func(t *testing.T, r *rig) {
			m := newManualDialer(t, r)
			s, server := m.open()
			for _, f := range frames {
				m.send(s, f)
			}
			time.Sleep(10 * time.Millisecond)
			_, err := server.Write([]byte{0})
			require.ErrorIs(t, err, conn.ErrProtocol)
			require.ErrorContains(t, err, wantErr)
		})
	}
}

func TestGapsAreLimited(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		m := newManualDialer(t, r)
		first, server := m.open()
		second, _ := m.join(m.token(1, 1))
		for i := range uint64(258) {
			m.sendData(second, 2*i+1, "x")
		}
		time.Sleep(10 * time.Millisecond)
		require.ErrorContains(t, server.Info().Paths[1].Err, "too many gaps")
		m.sendData(first, 0, "y")
		requireRead(t, server, "yx")
	})
}
