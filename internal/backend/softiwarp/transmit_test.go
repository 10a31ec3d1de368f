package softiwarp

import (
	"errors"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A write that fails with a reset must not hide the Terminate that came before it.
func TestTerminateIsReadAfterAFailedWrite(t *testing.T) {
	p, q := openRaw(t, listen(t, Config{}, verbs.ListenConfig{}), true)
	p.transmit(terminate(0x1101))
	p.Close()
	require.Eventually(t, func() bool {
		return q.PostSend([]verbs.SendWR{{Op: verbs.OpWrite}}) != nil
	}, testTimeout, time.Millisecond)
	want := verbs.ErrAccess
	if runtime.GOOS != "linux" {
		want = verbs.ErrDisconnected // a reset may discard input there
	}
	err := conformance.Drive(t, q).Failure()
	require.True(t, errors.Is(err, verbs.ErrAccess) || errors.Is(err, want), err)
}

// A peer that exits with unread input resets the connection right behind its last data.
func TestInputBeforeAResetIsDelivered(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("a reset may discard input on this system")
	}
	const count, size = 20, 1500
	p, q := openRaw(t, listen(t, Config{}, verbs.ListenConfig{}), true)
	p.transmit(read(1, 1, 0, 0)) // its answer is the write that meets the reset
	for i := range uint32(count) {
		require.NoError(t, q.PostRecv([]verbs.RecvWR{{ID: uint64(i), Segments: segs(make([]byte, size))}}))
		p.transmit(send(i+1, large[:size]))
	}
	raw, err := p.SyscallConn()
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		n, _ := tcpState{raw}.unacked()
		return n == 0
	}, testTimeout, ms)
	require.NoError(t, errors.Join(p.SetLinger(0), p.Close()))

	e := conformance.Drive(t, q)
	for i := range uint64(count) {
		require.Equal(t, verbs.Completion{ID: i, Op: verbs.OpRecv, Len: size}, e.Received())
	}
	require.ErrorIs(t, e.Failure(), verbs.ErrDisconnected)
}
