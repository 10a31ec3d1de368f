package mpa

import (
	"testing"

	"github.com/stretchr/testify/require"
)

const request, reply = "4d504120494420526571204672616d65", "4d504120494420526570204672616d65"

// The handshakes that are named after a program were captured from it, running on Linux's siw.
var handshakes = map[string]struct {
	wire string
	want Handshake
	data string
}{
	"rdma_client": {request + "1002000400800080", Handshake{Revision: 2, Enhanced: true, IRD: 128, ORD: 128}, ""},
	"rping -s":    {reply + "1002000400010001", Handshake{Reply: true, Revision: 2, Enhanced: true, IRD: 1, ORD: 1}, ""},
	"rstream": {
		request + "1002002c00000001", Handshake{Revision: 2, Enhanced: true, ORD: 1},
		"0102018000000000000055944f8dd000567e4b000000000200007f405d7b1000997dfd0000080000",
	},
	"rstream, asked for CRCs and peer-to-peer": {
		reply + "5002002c80018001",
		Handshake{Reply: true, CRC: true, Revision: 2, Enhanced: true, PeerToPeer: true, RTR: WriteRTR, IRD: 1, ORD: 1},
		"010201800000000000007eff78024000dcb3d2000000000200007eff780260008e8e050000010000",
	},
	"Send RTR":   {request + "10020004ffff0002", Handshake{Revision: 2, Enhanced: true, PeerToPeer: true, RTR: SendRTR, IRD: Unnegotiated, ORD: 2}, ""},
	"Read RTR":   {request + "1002000480004000", Handshake{Revision: 2, Enhanced: true, PeerToPeer: true, RTR: ReadRTR}, ""},
	"revision 1": {reply + "a0010001", Handshake{Reply: true, Markers: true, Reject: true, Revision: 1}, "07"},
}

func TestHandshakes(t *testing.T) {
	for name, c := range handshakes {
		t.Run(name, func(t *testing.T) {
			wire := unhex(t, c.wire+c.data)
			c.want.PrivateData = unhex(t, c.data)
			got, err := ParseHandshake(wire, c.want.Reply)
			require.NoError(t, err)
			require.Equal(t, c.want, got)
			require.Equal(t, wire, c.want.Append(nil))

			for n := range wire {
				size, err := HandshakeLen(wire[:n], c.want.Reply)
				require.NoError(t, err)
				require.Greater(t, size, n)
				_, err = ParseHandshake(wire[:n], c.want.Reply)
				require.ErrorIs(t, err, ErrMalformed)
			}
			_, err = ParseHandshake(wire, !c.want.Reply)
			require.ErrorIs(t, err, ErrMalformed)
		})
	}
}

func TestMalformedHandshakes(t *testing.T) {
	for wire, text := range map[string]string{
		"1b":                     `got "\x1b"`,
		request + "00010201":     "513 bytes of private data",
		request + "100200020001": "without read depths",
		request + "0001000000":   "a handshake of 20 bytes in 21",
	} {
		_, err := ParseHandshake(unhex(t, wire), false)
		require.ErrorIs(t, err, ErrMalformed)
		require.ErrorContains(t, err, text)
	}
}

func TestEnhancedFlagIsReservedInRevision1(t *testing.T) {
	h, err := ParseHandshake(unhex(t, request+"1f01000400010001"), false)
	require.NoError(t, err)
	require.Equal(t, Handshake{Revision: 1, PrivateData: []byte{0, 1, 0, 1}}, h)
}

func FuzzHandshake(f *testing.F) {
	for _, c := range handshakes {
		f.Add(unhex(f, c.wire+c.data), c.want.Reply)
	}
	f.Fuzz(func(t *testing.T, b []byte, reply bool) {
		h, err := ParseHandshake(b, reply)
		if err != nil {
			require.ErrorIs(t, err, ErrMalformed)
			return
		}
		require.LessOrEqual(t, len(h.PrivateData), MaxPrivateData)
		again, err := ParseHandshake(h.Append(nil), reply)
		require.NoError(t, err)
		require.Equal(t, h, again)
	})
}
