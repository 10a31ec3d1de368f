package datagram

import (
	"encoding/hex"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var (
	someAdvert = advert{port: 7471, instance: 0xa1a2a3a4, qpn: 0xb1b2b3, lid: 0xc1c2, mtu: 4096, linkPort: 0xd1d2}
	someToken  = token{port: 7471, from: 0xa1a2a3a4, to: 0xe1e2e3e4}
)

// Released versions send these bytes, so they must never change.
func TestWireFormat(t *testing.T) {
	require.Equal(t, "52444d47"+"01"+"00"+"1d2f"+"a1a2a3a4"+"00b1b2b3"+"c1c2"+"1000"+"d1d2"+"0000",
		hex.EncodeToString(someAdvert.marshal()))
	e := someToken.extension()
	require.EqualValues(t, 0x44, e.Kind)
	require.Equal(t, "01"+"00"+"1d2f"+"a1a2a3a4"+"e1e2e3e4"+"00000000", hex.EncodeToString(e.Token[:]))
	require.Equal(t, "\x00\x00\x00\x02hi", string(appendFrame(nil, []byte("hi"))))
}

func TestLaterVersionsAreUnderstood(t *testing.T) {
	b := append(someAdvert.marshal(), "more"...)
	b[4], b[5], b[23] = 2, 0xff, 0xff
	a, ok := parseAdvert(b)
	require.True(t, ok)
	require.Equal(t, someAdvert, a)

	e := someToken.extension()
	e.Token[0], e.Token[1], e.Token[15] = 2, 0xff, 0xff
	k, ok := parseToken(e)
	require.True(t, ok)
	require.Equal(t, someToken, k)
}

func TestBadAdverts(t *testing.T) {
	good := someAdvert.marshal()
	bad := [][]byte{nil, make([]byte, verbs.MaxResolveData), good[:advertLen-1]}
	// The tag, version, port, instance, queue pair and MTU must not be zero.
	for _, field := range [][2]int{{0, 1}, {4, 5}, {6, 8}, {8, 12}, {12, 16}, {18, 20}} {
		b := slices.Clone(good)
		clear(b[field[0]:field[1]])
		bad = append(bad, b)
	}
	for _, b := range bad {
		_, ok := parseAdvert(b)
		require.False(t, ok, "%x", b)
	}
}

func FuzzHandshake(f *testing.F) {
	e := someToken.extension()
	f.Add(someAdvert.marshal())
	f.Add(e.Token[:])
	f.Fuzz(func(t *testing.T, b []byte) {
		if a, ok := parseAdvert(b); ok {
			again, _ := parseAdvert(a.marshal())
			require.Equal(t, a, again)
		}
		e := stream.Extension{Kind: tokenKind}
		copy(e.Token[:], b)
		if k, ok := parseToken(e); ok {
			again, _ := parseToken(k.extension())
			require.Equal(t, k, again)
		}
	})
}
