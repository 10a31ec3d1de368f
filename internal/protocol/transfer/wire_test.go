package transfer

import (
	"encoding/hex"
	"net/netip"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var sampleTicket = Ticket{
	Target: NewTarget(0x0102030405060708, 7471, []netip.Addr{netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1")}),
	Rights: verbs.RemoteWrite,
	Size:   4096,
	secret: secret{0: 0xaa, 15: 0xbb},
}

// A later release has to send and read these same bytes.
func TestTheFormatsOfVersion1(t *testing.T) {
	require.Equal(t, "rdmaconn1.AQIDBAUGBwiqAAAAAAAAAAAAAAAAAAC7AgAAAAAAABAAHS8ECgAAARD9AAAAAAAAAAAAAAAAAAABeg1GGg", sampleTicket.String())
	for want, got := range map[string][]byte{
		"0402000000000001" + "0000000000000005" + "0000000000000006" + "0000000000000007" + "ff": appendMessage(
			nil, header{kindDone, encodeRights(verbs.RemoteWrite), 5, 6, 7}, []byte{0xff}),
		"0000000000000001" + "0000000000000002" + "000000000000000300000004" + "000000000000000500000006": appendExtent(
			nil, extent{verbs.Range{Offset: 1, Len: 2}, remote{3, 4}, remote{5, 6}}),
		"52444d547261696c01" + "aa0000000000000000000000000000bb" + "0000000000000009": railRequest{sampleTicket.secret, 9}.marshal(),
		"52444d547261696c01" + "000000000000000100000002":                              marshalAcceptance(remote{1, 2}),
	} {
		require.Equal(t, want, hex.EncodeToString(got))
	}
	require.EqualValues(t, 14, kindStopping)
}

func TestTheLongestTicketIsWithinTheLimit(t *testing.T) {
	addrs := make([]netip.Addr, 100)
	for i := range addrs {
		addrs[i] = netip.AddrFrom16([16]byte{0xfd, 15: byte(i)})
	}
	ticket := sampleTicket
	ticket.Target = NewTarget(1, 1, addrs)
	parsed, err := ParseTicket(ticket.String())
	require.NoError(t, err)
	require.Equal(t, ticket, parsed)
	require.Len(t, parsed.Target.Addrs(), maxTicketAddrs)
}

func TestADamagedTicketIsRefused(t *testing.T) {
	text := sampleTicket.String()
	for i := range text {
		for _, damaged := range []string{text[:i], text[:i] + text[i+1:], text[:i] + string(text[i]^1) + text[i+1:]} {
			_, err := ParseTicket(damaged)
			require.ErrorIs(t, err, os.ErrInvalid, damaged)
			require.NotContains(t, err.Error(), text[12:24])
		}
	}
	_, err := ParseTicket("rdmaconn2.AAAA")
	require.ErrorContains(t, err, "later release")
}

func FuzzParsers(f *testing.F) {
	f.Add([]byte(sampleTicket.String()))
	f.Add([]byte(sampleTicket.Target.where))
	f.Add(appendRange(appendRange(nil, verbs.Range{Offset: 8, Len: 8}), verbs.Range{Len: 1}))
	f.Add(appendExtent(nil, extent{Range: verbs.Range{Offset: 1, Len: 2}}))
	f.Add(railRequest{}.marshal())
	f.Fuzz(func(t *testing.T, b []byte) {
		if ticket, err := ParseTicket(string(b)); err == nil {
			again, err := ParseTicket(ticket.String())
			require.NoError(t, err)
			require.Equal(t, ticket, again)
		}
		require.LessOrEqual(t, len(Target{where: string(b)}.Addrs()), maxTicketAddrs)
		if l, err := parseLayout(b); err == nil {
			g := grant{layout: l}
			require.Equal(t, l.ranges[0], g.locate(0))
			require.Equal(t, 1, g.locate(l.size()-1).Len)
		}
		if extents, err := parseExtents(b); err == nil {
			keys := railKeys{extents: extents}
			for i, e := range extents {
				require.Same(t, &extents[i], keys.extentAt(e.End()-1))
			}
		}
		_, _ = parseRailRequest(b)
		_, _ = parseAcceptance(b)
	})
}
