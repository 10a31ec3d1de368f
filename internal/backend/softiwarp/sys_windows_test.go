package softiwarp

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/windows"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Winsock gives WSAECONNABORTED for a write to a peer that has closed.
func TestInputBeforeAnAbortIsDelivered(t *testing.T) {
	q, s := openModel(t, verbs.Options{}, negotiated{}, nil)
	require.NoError(t, q.PostRecv([]verbs.RecvWR{{ID: 1, Segments: segs(make([]byte, 8))}}))
	s.feed(send(1, small))
	s.writeErr = os.NewSyscallError("wsasend", windows.WSAECONNABORTED)
	require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpSend}}))
	require.ErrorIs(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpSend}}), verbs.ErrDisconnected)
	cs := make([]verbs.Completion, 1)
	_, err := q.Poll(cs)
	require.NoError(t, err)
	require.Equal(t, verbs.Completion{ID: 1, Op: verbs.OpRecv, Len: 8}, cs[0])
}
