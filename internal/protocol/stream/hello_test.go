package stream

import (
	"encoding/hex"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Version 1 of the extended handshake, as docs/wire.md lays it out. Later
// releases must go on reading it.
const helloV1 = "01040060" + "01490700" + "0000400000001000" + "aabbccdd" + "00000008" +
	"0000400000001080" + "aabbccdd" + "00001fc0" + "000102030405060708090a0b0c0d0e0f"

func TestHelloVersion1(t *testing.T) {
	wire, err := hex.DecodeString(helloV1)
	require.NoError(t, err)
	want := Hello{
		Racing: true, version: 1, dscp: 18, credits: 96,
		Extension:   Extension{Kind: 7, Token: [16]byte{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}},
		table:       remoteBuffer{addr: 0x400000001000, key: 0xaabbccdd, len: 8},
		firstBuffer: remoteBuffer{addr: 0x400000001080, key: 0xaabbccdd, len: 8128},
	}
	got, err := ParseHello(wire)
	require.NoError(t, err)
	require.Equal(t, want, got)
	require.Equal(t, wire, want.marshal())

	probe := Hello{Probe: true, version: 1}
	require.Equal(t, []byte{0x80, 0x04}, probe.marshal()[:2])

	wire[4] = 9
	got, err = ParseHello(wire)
	require.NoError(t, err)
	require.Equal(t, want, got, "a later version is answered in this one")

	wire[1] = 0x02
	got, err = ParseHello(wire)
	require.NoError(t, err)
	require.Equal(t, Hello{credits: 96, table: want.table, firstBuffer: want.firstBuffer}, got, "without the flag, the spare bytes mean nothing")
}

func FuzzParseHello(f *testing.F) {
	wire, _ := hex.DecodeString(helloV1)
	f.Add(wire)
	f.Add(wire[:39])
	f.Add(make([]byte, 56))
	f.Fuzz(func(t *testing.T, b []byte) {
		h, err := ParseHello(b)
		if err != nil {
			require.ErrorIs(t, err, verbs.ErrProtocol)
			require.ErrorIs(t, withRefusalReason(&verbs.RejectError{Data: b}), syscall.ECONNREFUSED)
			return
		}
		again, err := ParseHello(h.marshal())
		require.NoError(t, err)
		again.bigEndian = h.bigEndian
		require.Equal(t, h, again)
	})
}
