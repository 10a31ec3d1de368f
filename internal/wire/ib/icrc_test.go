package ib_test

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

var (
	source4, dest4 = netip.MustParseAddrPort("192.0.2.1:49152"), netip.MustParseAddr("192.0.2.2")
	source6, dest6 = netip.MustParseAddrPort("[2001:db8::1]:49152"), netip.MustParseAddr("2001:db8::2")
)

// An envelope with cached CRCs gives the same results as a new one.
func TestSolveFindsTheID(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var used ib.Envelope
		ids := rapid.OneOf(rapid.Uint16Range(0, 3), rapid.Uint16())
		for range 20 {
			size := rapid.OneOf(rapid.IntRange(0, 1), rapid.IntRange(0, ib.MaxMTU)).Draw(t, "size")
			packet := (&ib.Packet{Opcode: ib.SendOnly, Payload: make([]byte, size)}).Append(nil)
			source := netip.AddrPortFrom(source4.Addr(), rapid.Uint16Range(1, 2).Draw(t, "port"))
			id := ids.Draw(t, "id")

			var fresh ib.Envelope
			fresh.Reset(source, dest4)
			fresh.Seal(packet, id)
			used.Reset(source, dest4)
			got, ok := used.Solve(packet, ids.Draw(t, "guess"))
			require.True(t, ok)
			require.Equal(t, id, got)
			require.False(t, used.Verify(packet, id+1))
		}
	})
}

// With the IPv4 ID unknown, about one flipped bit in 65,536 may pass. With it
// known, and on IPv6, none does.
func TestDamageIsCaught(t *testing.T) {
	for source, dest := range map[netip.AddrPort]netip.Addr{source4: dest4, source6: dest6} {
		var e ib.Envelope
		e.Reset(source, dest)
		packet := (&ib.Packet{Opcode: ib.WriteOnly, Payload: make([]byte, 1024)}).Append(nil)
		e.Seal(packet, 7)
		passed := 0
		for bit := range 8 * len(packet) {
			packet[bit/8] ^= 1 << (bit % 8)
			variant := bit/8 == 4
			require.Equal(t, variant, e.Verify(packet, 7), "bit %d", bit)
			if _, ok := e.Solve(packet, 0); ok && !variant {
				passed++
			}
			packet[bit/8] ^= 1 << (bit % 8)
		}
		if dest.Is6() {
			require.Zero(t, passed)
		}
		require.LessOrEqual(t, passed, 1)

		e.Reset(netip.AddrPortFrom(source.Addr(), source.Port()+1), dest)
		require.False(t, e.Verify(packet, 7), "a translated port")
	}
}

func TestLocalICRCSkipsWhatRoutersChange(t *testing.T) {
	packet, grh := (&ib.Packet{Opcode: ib.SendOnly}).Append(nil), ib.GRH{Source: source6.Addr(), Dest: dest6}
	ib.SealLocal(packet, ib.LRH{DestLID: 1, Global: true}, &grh)
	lrh := ib.LRH{DestLID: 2, Global: true}
	grh.HopLimit, grh.TrafficClass, grh.FlowLabel = 1, 2, 3
	require.True(t, ib.VerifyLocal(packet, lrh, &grh))
	require.False(t, ib.VerifyLocal(packet, lrh, nil))
	grh.Dest = grh.Source
	require.False(t, ib.VerifyLocal(packet, lrh, &grh))
}

func TestICRCWithoutAGRHCoversAllOfTheLRHButItsLane(t *testing.T) {
	packet := (&ib.Packet{Opcode: ib.SendOnly}).Append(nil)
	lrh := ib.LRH{VirtualLane: 1, ServiceLevel: 2, DestLID: 3, SourceLID: 4, Length: ib.LRHLen + len(packet)}
	ib.SealLocal(packet, lrh, nil)

	covered := append(lrh.Append(nil), packet[:ib.BTHLen]...)
	covered[0] |= 0xf0
	covered[ib.LRHLen+4] = 0xff
	require.Equal(t, crc32.ChecksumIEEE(covered), binary.LittleEndian.Uint32(packet[ib.BTHLen:]))

	lrh.VirtualLane++
	require.True(t, ib.VerifyLocal(packet, lrh, nil))
	lrh.DestLID++
	require.False(t, ib.VerifyLocal(packet, lrh, nil))
}
