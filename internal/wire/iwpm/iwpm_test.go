package iwpm

import (
	"encoding/hex"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var addr = netip.MustParseAddrPort

// The encodings follow struct iwpm_wire_msg in rdma-core's iwarp_pm.h.
var examples = map[string]Message{
	"04 00 9c41 1d2f 03e8 0102030405060708 c0000201000000000000000000000000 c0000202000000000000000000000000" +
		"c0000203000000000000000000000000": {
		Request, 0x0102030405060708, addr("192.0.2.2:7471"), addr("192.0.2.1:1000"), addr("192.0.2.3:40001"),
	},
	"04 00 0000 1d2f 03e8 0000000000000001 c0000201000000000000000000000000 c0000202000000000000000000000000": {
		Type: Request, Handle: 1, Listener: addr("192.0.2.2:7471"), Dialer: addr("192.0.2.1:1000"),
	},
	"16 00 0000 9c40 03e8 0000000000000002 20010db8000000000000000000000001 20010db8000000000000000000000002": {
		Type: Accept, Handle: 2, Listener: addr("[2001:db8::2]:40000"), Dialer: addr("[2001:db8::1]:1000"),
	},
	"24 00 0000 9c40 03e8 0000000000000003 c0000201000000000000000000000000 c0000202000000000000000000000000": {
		Type: Ack, Handle: 3, Listener: addr("192.0.2.2:40000"), Dialer: addr("192.0.2.1:1000"),
	},
	"34 00 0000 1d2f 03e8 0000000000000004 c0000201000000000000000000000000 c0000202000000000000000000000000": {
		Type: Reject, Handle: 4, Listener: addr("192.0.2.2:7471"), Dialer: addr("192.0.2.1:1000"),
	},
}

func unhex(tb testing.TB, s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	require.NoError(tb, err)
	return b
}

func TestEncoding(t *testing.T) {
	for text, m := range examples {
		require.Equal(t, unhex(t, text), m.Append(nil))
		got, err := Parse(unhex(t, text))
		require.NoError(t, err)
		require.Equal(t, m, got)
	}
}

func TestMalformed(t *testing.T) {
	for _, c := range []struct{ first, size int }{{4, 1}, {4, 47}, {4, 49}, {4, 65}, {5, 48}, {0x44, 48}} {
		b := make([]byte, c.size)
		b[0] = byte(c.first)
		_, err := Parse(b)
		require.ErrorIs(t, err, ErrMalformed, c)
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte{})
	for text := range examples {
		f.Add(unhex(f, text))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := Parse(b)
		if err != nil {
			return
		}
		again, err := Parse(m.Append(nil))
		require.NoError(t, err)
		require.Equal(t, m, again)
		require.LessOrEqual(t, len(m.Answer(Accept).Append(nil)), len(b), "an answer amplifies")
	})
}
