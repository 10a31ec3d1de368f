package softiwarp

import (
	"bytes"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestImmediateDataIsRefused(t *testing.T) {
	q, _ := conformance.Pair(t, setup(Config{}, Config{}), conformance.Config())
	require.ErrorIs(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpWriteImm}}), errors.ErrUnsupported)
	require.ErrorIs(t, conformance.Drive(t, q).Failure(), errors.ErrUnsupported)
}

func TestInlineDataIsTakenWhenTheSocketIsFull(t *testing.T) {
	eachSocket(t, func(t *testing.T, c Config) {
		const size, count = 1<<20 + 3, 12
		p, q := openRaw(t, listen(t, c, verbs.ListenConfig{}), true)
		e := conformance.Drive(t, q)
		want, buf := conformance.Pattern(1, size+count), make([]byte, size)
		source := e.Register(want, verbs.RemoteRead)
		for i := range count {
			copy(buf, want[i:])
			wr := verbs.SendWR{ID: uint64(i), Op: verbs.OpWrite, Flags: verbs.Inline, Segments: segs(buf[:7], buf[7:]), RemoteKey: 5}
			plain := verbs.SendWR{Op: verbs.OpWrite, Segments: segs(small), RemoteKey: 5}
			if i == count-1 {
				wr.Flags |= verbs.Signaled
			}
			e.Post(wr, plain)
		}
		clear(buf)
		p.transmit(read(1, source.RemoteKey, source.Addr, size))

		for writes, answered := 0, false; writes < 2*count || !answered; {
			op, got := p.message()
			switch {
			case op == opResponse:
				require.True(t, bytes.Equal(want[:size], got))
				answered = true
				continue
			case writes%2 == 0:
				require.True(t, bytes.Equal(want[writes/2:][:size], got), "Write %d", writes/2)
			default:
				require.Equal(t, small, got)
			}
			writes++
		}
		require.EqualValues(t, count-1, e.Sent().ID)
	})
}
