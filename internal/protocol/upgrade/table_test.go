package upgrade

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
)

func add(table *Table, r Request) *Entry { return table.Add(r, netip.AddrPort{}, netip.AddrPort{}) }

func TestOpenOffersAreBounded(t *testing.T) {
	var table Table
	var last *Entry
	for range MaxOpen {
		last = add(&table, Request{})
	}
	require.Nil(t, add(&table, Request{}))
	last.Remove()
	require.NotNil(t, add(&table, Request{}))
}

func TestPartOfATokenServesOnlyIfMultipathWasAskedFor(t *testing.T) {
	var table Table
	multipath := stream.Extension{Kind: 1}
	_, err := table.Claim(add(&table, Request{}).Token.ClaimWith(multipath))
	require.ErrorIs(t, err, stream.ErrToken)

	want := add(&table, Request{Multipath: true})
	got, err := table.Claim(want.Token.ClaimWith(multipath))
	require.NoError(t, err)
	require.Same(t, want, got)
}

// FuzzClaim changes the bits of a good claim.
func FuzzClaim(f *testing.F) {
	f.Add(byte(kind), []byte{0})
	f.Add(byte(1), []byte{0, 0, 1})
	f.Fuzz(func(t *testing.T, claimKind byte, flips []byte) {
		var table Table
		entry := add(&table, Request{})
		claim := entry.Token.Claim()
		claim.Kind = claimKind
		for i, bits := range flips {
			claim.Token[i%len(claim.Token)] ^= bits
		}
		_, err := table.Claim(claim)
		require.Equal(t, claim.Token == entry.Token, err == nil)
		require.True(t, entry.Take())
		_, err = table.Claim(claim)
		require.ErrorIs(t, err, stream.ErrToken)
	})
}
