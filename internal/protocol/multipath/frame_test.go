package multipath

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/provider"
)

// These bytes are frozen. The MACs were computed without this package.
func TestFrozenBytes(t *testing.T) {
	offer := (&Plan{Paths: make([]provider.Path, 5), Stripe: true}).Offer(3)
	require.Equal(t, "01"+"02"+"01"+"05"+"03", hex.EncodeToString(append([]byte{offer.Kind}, offer.Token[:4]...)))
	require.EqualValues(t, 2, kindJoin)

	var request, answer token
	for i := range request {
		request[i], answer[i] = byte(i), byte(len(request)+i)
	}
	s := newSecret(request, answer)
	join := s.joinToken(3, 0xa1a2a3a4)
	require.Equal(t, "8adc89f9"+"03"+"a1a2a3a4"+"fa47357ace520a", hex.EncodeToString(join[:]))
	dialer, listener := s.proofs(join, token([]byte("sixteen of these")))
	require.Equal(t, "c4804513ee2129f840a795b2b575a280", hex.EncodeToString(dialer))
	require.Equal(t, "336672cefff9272618e3b11c3badadd6", hex.EncodeToString(listener))

	h := header{flags: 0x21, doubts: 0x42, length: 0xa1a2a3a4, offset: 0xb1b2b3b4b5b6b7b8, received: 0xc1c2c3c4c5c6c7c8, window: 0xd1d2d3d4, seen: 0xe1e2e3e4}
	b := h.append(nil)
	require.Equal(t, "21"+"42"+"0000"+"a1a2a3a4"+"b1b2b3b4b5b6b7b8"+"c1c2c3c4c5c6c7c8"+"d1d2d3d4"+"e1e2e3e4", hex.EncodeToString(b))
	b[2], b[3] = 0xff, 0xff
	require.Equal(t, h, parseHeader((*[headerLen]byte)(b)))
	require.Equal(t, []flags{0x01, 0x02, 0x04, 0x08, 0x10, 0x20}, []flags{flagAnswer, flagUrgent, flagEnd, flagClosed, flagDone, flagReset})
}
