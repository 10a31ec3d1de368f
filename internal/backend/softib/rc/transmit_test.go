package rc_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func TestSegmentation(t *testing.T) {
	for _, test := range []struct {
		op   verbs.Op
		size int
		want []ib.Opcode
	}{
		{verbs.OpSend, 0, []ib.Opcode{ib.SendOnly}},
		{verbs.OpSendImm, mtu, []ib.Opcode{ib.SendOnlyImm}},
		{verbs.OpSend, mtu + 1, []ib.Opcode{ib.SendFirst, ib.SendLast}},
		{verbs.OpSendImm, 3 * mtu, []ib.Opcode{ib.SendFirst, ib.SendMiddle, ib.SendLastImm}},
		{verbs.OpWrite, 1, []ib.Opcode{ib.WriteOnly}},
		{verbs.OpWriteImm, 0, []ib.Opcode{ib.WriteOnlyImm}},
		{verbs.OpWrite, 2 * mtu, []ib.Opcode{ib.WriteFirst, ib.WriteLast}},
		{verbs.OpWriteImm, 2*mtu + 3, []ib.Opcode{ib.WriteFirst, ib.WriteMiddle, ib.WriteLastImm}},
		{verbs.OpRead, 0, []ib.Opcode{ib.ReadResponseOnly}},
		{verbs.OpRead, 2*mtu + 1, []ib.Opcode{ib.ReadResponseFirst, ib.ReadResponseMiddle, ib.ReadResponseLast}},
	} {
		l, data := newLink(t, defaults()), randomBytes(test.size)
		local, remote, dataSender := data, make([]byte, test.size+1), l.a
		if test.op == verbs.OpRead {
			local, dataSender = make([]byte, test.size), l.b
			copy(remote, data)
		}
		require.NoError(t, l.b.PostRecv([]verbs.RecvWR{{Segments: segments(remote)}}))
		l.a.post(rdma(test.op, local, l.b.expose(remote)))
		l.finish()
		requireSame(t, data, local)
		requireSame(t, append(data, 0), remote)
		require.Equal(t, test.want, dataSender.opcodes())
		require.Equal(t, []verbs.Completion{{Op: test.op}}, l.a.done)
	}
}

func TestReadDepth(t *testing.T) {
	l, data := newLink(t, defaults()), randomBytes(100)
	remote := l.b.expose(data)
	for range 7 {
		l.a.post(rdma(verbs.OpRead, make([]byte, len(data)), remote))
	}
	for _, want := range []int{2, 2, 2, 1} {
		require.Len(t, l.a.opcodes(), want)
		l.run(2 * oneWay)
	}
	require.Len(t, l.a.done, 7)
}
