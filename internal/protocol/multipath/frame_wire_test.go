package multipath_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func TestWireFormat(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		m := newManualDialer(t, r)
		first, server := m.open()
		second, _ := m.join(m.token(1, 1))

		m.sendData(second, 4, "of order")
		m.sendData(first, 0, "out of")
		requireRead(t, server, "out of order")
		f, _ := m.expect(first, func(f frame) bool { return f.Received == 12 })
		require.Equal(t, frame{Flags: flagAnswer, Received: 12, Window: 256 << 10, Seen: 32 + 32 + 6}, f)
		f, _ = m.expect(second, func(f frame) bool { return f.Received == 12 })
		require.EqualValues(t, 16+32+8, f.Seen)

		_, err := server.Write([]byte("answer"))
		require.NoError(t, err)
		isData := func(f frame) bool { return f.Length > 0 }
		_, data := m.expect(first, isData)
		require.Equal(t, "answer", data)
		m.send(second, frame{Doubts: 1 << 0, Offset: 12, Received: 2})
		f, data = m.expect(second, isData)
		require.Equal(t, "swer", data)
		require.EqualValues(t, 2, f.Offset)

		m.send(second, frame{Flags: flagEnd | flagClosed, Offset: 12})
		m.expect(second, func(f frame) bool { return f.Flags&flagDone != 0 })
		m.send(second, frame{Flags: flagEnd | flagClosed | flagReset, Offset: 12})
		conntest.RequireStream(t, server, nil)
		require.NoError(t, server.Close())
	})
}
