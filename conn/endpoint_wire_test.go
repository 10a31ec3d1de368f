package conn_test

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

// A peer that writes iWARP's frames by hand sees the private data, the message and
// nothing else, and revokes a key by its Send.
func TestEndpointOnTheWire(tt *testing.T) {
	t := newEndpointTest(tt, softwareIWARP())
	t.Listen.FailureTimeout = time.Hour // no keepalive comes between
	l := t.listen()
	peer, err := net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	defer peer.Close()
	send := func(b []byte) {
		_, err := peer.Write(b)
		require.NoError(t, err)
	}
	expect := func(want []byte) {
		got := make([]byte, len(want))
		_, err := io.ReadFull(peer, got)
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	frame := func(op rdmap.Opcode, key uint32, addr uint64, payload string) []byte {
		h := op.Header()
		h.MSN, h.STag, h.Offset, h.Last = 1, key, addr, true
		return mpa.AppendFPDU(nil, append(h.Append(nil), payload...), true)
	}

	request := mpa.Handshake{Revision: 1, CRC: true, PrivateData: []byte("ask")}
	send(request.Append(nil))
	req, err := l.Next(t.ctx)
	require.NoError(t, err)
	require.Equal(t, "ask", string(req.PrivateData))
	ep := t.accept(req, conn.EndpointConfig{PrivateData: []byte("answer")})
	reply := mpa.Handshake{Reply: true, Revision: 1, CRC: true, PrivateData: []byte("answer")}
	expect(reply.Append(nil))

	require.True(t, ep.Limits().Invalidate)
	memory := []byte("....")
	x := t.expose(ep, memory, conn.RemoteWrite)
	send(frame(rdmap.OpWrite, x.Remote().Key, x.Remote().Addr, "data"))
	send(frame(rdmap.OpSendInvalidate, x.Remote().Key, 0, "done"))
	got, err := ep.Do(t.ctx, conn.Work{Op: conn.OpReceive, Buf: make([]byte, 4)})
	require.NoError(t, err)
	require.Equal(t, conn.Completion{Op: conn.OpReceive, Len: 4, Invalidated: x.Remote().Key}, got)
	require.NoError(t, ep.Send(t.ctx, []byte("thank "), []byte("you")))
	expect(frame(rdmap.OpSend, 0, 0, "thank you"))

	send(frame(rdmap.OpWrite, x.Remote().Key, x.Remote().Addr, "late"))
	t.requireRefuses(ep, conn.ErrAccess)
	require.Equal(t, "data", string(memory))
	require.NoError(t, x.Revoke())
}
