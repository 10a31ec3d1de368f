package softiwarp

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The peer keeps sending, and starts to read only after Close has returned.
func TestCloseLosesNothingThatWasWritten(t *testing.T) {
	eachSocket(t, func(t *testing.T, c Config) {
		p, q := openRaw(t, listen(t, c, verbs.ListenConfig{}), true)
		e := conformance.Drive(t, q)
		e.Do(verbs.SendWR{Op: verbs.OpWrite, Segments: segs(large), RemoteKey: 5})
		e.Post(verbs.SendWR{Op: verbs.OpWrite, Segments: segs(make([]byte, overSocketBuffers)), RemoteKey: 5})
		written := func() int {
			tx := &q.(*qp).tx
			tx.mu.Lock()
			defer tx.mu.Unlock()
			return int(tx.written)
		}()
		require.NoError(t, q.Close())
		for range 100 {
			p.transmit(write(7, 0, large))
		}
		all, err := io.ReadAll(p)
		require.NoError(t, err)
		require.GreaterOrEqual(t, len(all), written)
		var payload []byte
		for len(payload) < len(large) {
			frame := all[:frameLen(all)]
			payload = append(payload, frame[16:len(frame)-4]...)
			all = all[len(frame):]
		}
		require.Equal(t, large, payload)
	})
}

func TestTerminateWaitsBehindAFullSocket(t *testing.T) {
	eachSocket(t, func(t *testing.T, c Config) {
		p, q := openRaw(t, listen(t, c, verbs.ListenConfig{}), true)
		e := conformance.Drive(t, q)
		e.Post(verbs.SendWR{Op: verbs.OpWrite, Segments: segs(make([]byte, overSocketBuffers)), RemoteKey: 5})
		p.transmit(write(7, 0, small))
		require.ErrorIs(t, e.Failure(), verbs.ErrAccess)
		require.NoError(t, q.Close())
		p.transmit(write(7, 0, large))
		p.expectTerminate(0x1100)
	})
}
