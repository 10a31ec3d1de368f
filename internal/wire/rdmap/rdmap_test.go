package rdmap

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestHeaders(t *testing.T) {
	for op, want := range map[Opcode]string{
		OpWrite:                   "c140000000000000000000000000",
		OpReadRequest:             "414100000000000000010000000000000000",
		OpReadResponse:            "c142000000000000000000000000",
		OpSend:                    "414300000000000000000000000000000000",
		OpSendInvalidate:          "414400000000000000000000000000000000",
		OpSendSolicited:           "414500000000000000000000000000000000",
		OpSendSolicitedInvalidate: "414600000000000000000000000000000000",
		OpTerminate:               "414700000000000000020000000000000000",
	} {
		h := op.Header()
		require.Equal(t, want, hex.EncodeToString(h.Append(nil)))
		version, got := ParseControl(h.ULP | 0x30) // reserved bits are ignored
		require.EqualValues(t, Version, version)
		require.Equal(t, op, got)
		require.Equal(t, op == 4 || op == 6, op.Invalidates())
	}
}

func TestReadRequest(t *testing.T) {
	wire := unhex(t, readBody)
	got, ok := ParseReadRequest(wire)
	require.True(t, ok)
	require.Equal(t, ReadRequest{
		SinkSTag: 0xd4ff5300, SinkOffset: 0x56307cf7d9c0, Len: 9000, SourceSTag: 0xb1159a00, SourceOffset: 0x55a28ef6b800,
	}, got)
	require.Equal(t, wire, got.Append(nil))
	for _, b := range [][]byte{nil, wire[1:], append(wire, 0)} {
		_, ok := ParseReadRequest(b)
		require.False(t, ok)
	}
}

func FuzzBodies(f *testing.F) {
	for _, seed := range []string{readBody, readHeader + readBody, writeHeader, "02020000"} {
		f.Add(unhex(f, seed))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if r, ok := ParseReadRequest(b); ok {
			require.Equal(t, b, r.Append(nil))
		}
		cause, ok := ParseTerminate(b)
		require.Equal(t, len(b) >= 4, ok)
		require.NotEmpty(t, cause.String())

		body := AppendTerminate(nil, NoBuffer, b, len(b))
		require.LessOrEqual(t, len(body), 6+18+ReadRequestLen)
		cause, _ = ParseTerminate(body)
		require.Equal(t, NoBuffer, cause)
	})
}
