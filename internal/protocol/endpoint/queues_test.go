package endpoint

import (
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestSendsWaitForRoomAndFinishInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP()
		e := start(t, qp)
		require.NoError(t, e.Post(repeat(Work{Op: OpWrite, Buf: []byte("abc")}, 20)))
		require.Len(t, qp.postedSends(), qp.caps.SendDepth)

		qp.complete(3)
		for i, c := range collect(t, e, 3) {
			require.Equal(t, Completion{ID: uint64(i), Op: OpWrite, Len: 3}, c)
		}
		require.Len(t, qp.postedSends(), qp.caps.SendDepth+3)
		require.Equal(t, Stats{Writes: 3, BytesSent: 9}, e.Stats())
	})
}

func TestOnlySomeRequestsAreSignaled(t *testing.T) {
	for name, test := range map[string]struct {
		works    []Work
		signaled []uint64
	}{
		"each quarter of the queue and the last": {repeat(Work{Op: OpWrite}, 10), []uint64{4, 8, 10}},
		"after enough bytes":                     {repeat(Work{Op: OpWrite, Buf: make([]byte, signalBytes/2)}, 5), []uint64{2, 4, 5}},
		"every Read":                             {[]Work{{Op: OpWrite}, {Op: OpRead}, {Op: OpWrite}, {Op: OpWrite}}, []uint64{2, 4}},
	} {
		t.Run(name, func(t *testing.T) {
			qp := newFakeQP()
			require.NoError(t, start(t, qp).Post(test.works))
			var signaled []uint64
			for _, r := range qp.postedSends() {
				if r.Flags&verbs.Signaled != 0 {
					signaled = append(signaled, r.ID)
				}
			}
			require.Equal(t, test.signaled, signaled)
		})
	}
}

func TestReadsBeyondTheDepthHoldBackLaterWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP()
		e := start(t, qp)
		require.NoError(t, e.Post(append(repeat(Work{Op: OpRead}, 3), Work{Op: OpSend})))
		require.Equal(t, []verbs.Op{verbs.OpRead, verbs.OpRead}, qp.postedOps())
		qp.complete(1)
		collect(t, e, 1)
		require.Equal(t, []verbs.Op{verbs.OpRead, verbs.OpRead, verbs.OpRead, verbs.OpSend}, qp.postedOps())
	})
}

func TestDirectReceivesWaitForRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP()
		e := newEndpoint(t, qp, Config{DirectReceives: true})
		buf := make([]byte, 4)
		require.NoError(t, e.Post(repeat(Work{Op: OpReceive, Buf: buf}, 3)))
		require.Equal(t, qp.caps.RecvDepth, qp.postedReceives())

		e.Start(Connection{})
		qp.deliver("data")
		require.Equal(t, Completion{Op: OpReceive, Len: 4}, collect(t, e, 1)[0])
		require.Equal(t, "data", string(buf))
		require.Equal(t, qp.caps.RecvDepth, qp.postedReceives())
	})
}

func TestRefusedPostFailsWithThePolledCause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP()
		qp.onSend = func(verbs.SendWR) error { return errors.New("the queue pair has failed") }
		e := start(t, qp)
		require.NoError(t, e.Post([]Work{{Op: OpSend}}))
		require.NoError(t, e.Post([]Work{{Op: OpSend}}))
		require.Len(t, qp.postedSends(), 1, "nothing is posted after a refusal")

		qp.fail(verbs.ErrPeerLost)
		for _, c := range collect(t, e, 2) {
			require.ErrorIs(t, c.Err, verbs.ErrPeerLost)
		}
		require.Zero(t, e.Stats())
	})
}
