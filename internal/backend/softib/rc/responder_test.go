package rc_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func TestInvalidRequests(t *testing.T) {
	full := make([]byte, mtu)
	for name, packets := range map[string][]ib.Packet{
		"atomic":               {{Opcode: ib.FetchAdd, Payload: full[:28]}},
		"no first packet":      {{Opcode: ib.SendLast, Payload: full}},
		"two first packets":    {{Opcode: ib.SendFirst, Payload: full}, {Opcode: ib.SendOnly}},
		"mixed message":        {{Opcode: ib.SendFirst, Payload: full}, {Opcode: ib.WriteLast, Payload: full}},
		"short first packet":   {{Opcode: ib.SendFirst, Payload: full[1:]}},
		"over the MTU":         {{Opcode: ib.SendOnly, Payload: make([]byte, mtu+1)}},
		"over the receive":     {{Opcode: ib.SendFirst, Payload: full}, {Opcode: ib.SendLast, Payload: full}},
		"longer than declared": {{Opcode: ib.WriteOnly, Length: 1, Payload: full}},
		"less than declared":   {{Opcode: ib.WriteOnly, Length: mtu + 1, Payload: full}},
		"enormous Read":        {{Opcode: ib.ReadRequest, Length: 1 << 31}},
	} {
		l := newLink(t, defaults())
		l.b.receive(mtu + 1)
		for i, p := range packets {
			p.PSN = 1000 + uint32(i)
			l.b.Input(0, &p)
		}
		require.ErrorIs(t, l.b.Err(), verbs.ErrProtocol, name)
		require.Equal(t, 1, l.b.count(ib.NAKInvalidRequest), name)
	}
}

func TestOverrunningWriteChangesNothing(t *testing.T) {
	l, remote := newLink(t, defaults()), make([]byte, 3*mtu)
	l.a.post(rdma(verbs.OpWrite, randomBytes(len(remote)+1), l.b.expose(remote)))
	l.run(time.Second)
	require.ErrorIs(t, l.a.Err(), verbs.ErrAccess)
	require.ErrorIs(t, l.b.Err(), verbs.ErrAccess)
	requireSame(t, make([]byte, len(remote)), remote)
}
