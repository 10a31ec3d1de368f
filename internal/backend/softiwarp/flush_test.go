package softiwarp

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// siw serves no Read if no depth was negotiated, and no empty Read while it is busy.
func TestFlushAvoidsReadsThatSIWRefuses(t *testing.T) {
	for _, c := range []struct {
		reply  []byte
		agreed bool
	}{
		{handshake("Rep", withCRC, 1), false},
		{enhancedWith("Rep", 0x3fff, 0x3fff), false},
		{enhancedWith("Rep", peerToPeer|1, writeRTR|1), true},
	} {
		p, q, done := dialRawResponder(t, Config{})
		p.expect(defaultRequest)
		p.transmit(c.reply)
		require.NoError(t, (<-done).err)
		e := conformance.Drive(t, q)
		e.Do(verbs.SendWR{Op: verbs.OpFlush})
		q.(verbs.Prover).ProveWith(verbs.Segment{Buf: make([]byte, 1)}, 77, 5)
		e.Post(verbs.SendWR{ID: 7, Op: verbs.OpFlush, Flags: verbs.Signaled}, verbs.SendWR{Op: verbs.OpSend})
		if c.agreed {
			body := slices.Concat(be32(1), be64(0), be32(1), be32(5), be64(77))
			require.Equal(t, untagged(untaggedLast, opRead, 0, 1, 1, 0, body), fpdu(p.segment()))
			p.transmit(tagged(taggedLast, opResponse, 1, 0, small[:1]))
		}
		require.Equal(t, send(1, nil), fpdu(p.segment()))
		require.Equal(t, verbs.Completion{ID: 7, Op: verbs.OpFlush}, e.Sent())
	}
}

func TestFlushWithoutReadsWaitsForTCP(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, s := openModel(t, verbs.Options{}, negotiated{}, nil)
		s.cut(time.Second)
		start := time.Now()
		require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpSend}, {ID: 7, Op: verbs.OpFlush, Flags: verbs.Signaled}}))
		cs := make([]verbs.Completion, 1)
		_, err := q.Wait(cs)
		require.NoError(t, err)
		require.Equal(t, verbs.Completion{ID: 7, Op: verbs.OpFlush}, cs[0])
		const acked = 1428 * ms // TCP's fourth try
		require.WithinRange(t, time.Now(), start.Add(acked), start.Add(acked+acked/16))
		require.Equal(t, len(send(1, nil)), len(s.output))
	})
}

func TestFlushFailsWithTheTerminateThatAcknowledgesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, s := openModel(t, verbs.Options{}, negotiated{}, nil)
		s.cut(time.Hour)
		require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpSend}, {Op: verbs.OpFlush, Flags: verbs.Signaled}}))
		s.mu.Lock()
		s.inFlight = 0
		s.mu.Unlock()
		s.feed(terminate(0x1202))
		_, err := q.Poll(make([]verbs.Completion, 1))
		require.ErrorIs(t, err, verbs.ErrProtocol)
	})
}

// Windows has no count of unacknowledged bytes, and gVisor refuses the call.
func TestLackOfTCPsAcksIsReported(t *testing.T) {
	for _, unackedErr := range []error{nil, errors.ErrUnsupported} {
		s := &modelSocket{unackedErr: unackedErr}
		q := s.open(t, verbs.Options{}, newTimeouts(verbs.Options{}, true), negotiated{maybeSIW: true, ord: 1}, nil)
		require.Equal(t, unackedErr == nil, q.Proves())
		require.Equal(t, unackedErr != nil, strings.Contains(strings.Join(q.Info().Unapplied, ""), "Proof of delivery"))
		q.ProveWith(verbs.Segment{Buf: make([]byte, 1)}, 77, 5)
		require.True(t, q.Proves())
	}
}
