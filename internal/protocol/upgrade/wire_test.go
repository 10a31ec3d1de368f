package upgrade

import (
	"encoding/hex"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var sample = Offer{
	Token: Token{1, 2, 3}, Hold: time.Minute, MustMove: true, Port: 7471,
	Addresses: []Address{{"roce", netip.MustParseAddr("10.1.0.2")}, {"ib", netip.MustParseAddr("fd00::2")}},
}

// sampleData is sample as docs/wire.md lays it out.
const sampleData = "01011d2f0000ea60" + "02040a010002" + "0110fd000000000000000000000000000002"

func offerOf(t *testing.T, data string) stream.Extension {
	b, err := hex.DecodeString(data)
	require.NoError(t, err)
	return stream.Extension{Kind: 3, Token: sample.Token, Data: string(b)}
}

func TestTheFormatsAreAsDocumented(t *testing.T) {
	require.Equal(t, offerOf(t, sampleData), sample.Extension(255))
	request := Request{Adapters: true, Multipath: true}
	require.Equal(t, stream.Extension{Kind: 3, Token: [16]byte{1, 3}}, request.Extension())
}

func TestWhatALaterVersionAddsIsSkipped(t *testing.T) {
	offer, err := ParseOffer(offerOf(t, sampleData+"7f03aabbcc"+"0000"))
	require.NoError(t, err)
	require.Equal(t, sample, offer)

	request, ok := ParseRequest(stream.Extension{Kind: 3, Token: [16]byte{9, 0xf1, 7}})
	require.True(t, ok)
	require.Equal(t, Request{Adapters: true}, request)
}

func TestAMalformedOfferIsAProtocolError(t *testing.T) {
	for data, want := range map[string]string{
		"01011d2f0000ea":        "only 7 bytes",
		"02011d2f0000ea60":      "version 2",
		"010100000000ea60":      "port is 0",
		sampleData + "02":       "cut short",
		sampleData + "02040a01": "cut short",
		sampleData + "02020a01": "address of 2 bytes",
	} {
		_, err := ParseOffer(offerOf(t, data))
		require.ErrorIs(t, err, verbs.ErrProtocol)
		require.ErrorContains(t, err, want)
	}
}

func TestALongOfferLosesItsLastAddresses(t *testing.T) {
	long := sample
	long.Addresses = slices.Repeat(sample.Addresses[:1], 100)
	offer, err := ParseOffer(long.Extension(512))
	require.NoError(t, err)
	require.Len(t, offer.Addresses, 31)
}

func TestOnlyAddressesOfOtherHostsAreReachable(t *testing.T) {
	far, loopback := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("127.0.0.1")
	for _, text := range []string{"127.0.0.1", "::1", "0.0.0.0", "169.254.1.1", "fe80::1", "224.0.0.1"} {
		require.False(t, Reachable(far, netip.MustParseAddr(text)), text)
	}
	require.True(t, Reachable(far, netip.MustParseAddr("10.1.0.2")))
	require.True(t, Reachable(loopback, loopback))
}

func FuzzParseOffer(f *testing.F) {
	f.Add(sample.Extension(255).Data)
	f.Fuzz(func(t *testing.T, data string) {
		data = data[:min(len(data), stream.ExtensionRoom(255))]
		offer, err := ParseOffer(stream.Extension{Kind: kind, Data: data})
		if err != nil {
			require.ErrorIs(t, err, verbs.ErrProtocol)
			return
		}
		again, err := ParseOffer(offer.Extension(255))
		require.NoError(t, err)
		require.Equal(t, offer, again)
	})
}
