package ib_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func TestLinuxPackets(t *testing.T) {
	var e ib.Envelope
	seen := map[ib.Opcode]bool{}
	for i, c := range captures(t) {
		var p ib.Packet
		require.NoError(t, p.Parse(c.bytes), "packet %d", i)
		require.Equal(t,
			[]uint32{uint32(c.bth.Opcode), uint32(c.bth.PKey), c.bth.DestQP, c.bth.PSN, c.bth.QKey, c.bth.SourceQP},
			[]uint32{uint32(p.Opcode), uint32(p.PKey), p.DestQP, p.PSN, p.QKey, p.SourceQP}, "packet %d", i)
		seen[p.Opcode] = true

		e.Reset(c.source, c.dest)
		require.True(t, e.Verify(c.bytes, c.id), "the ICRC of packet %d", i)
		id, ok := e.Solve(c.bytes, 0)
		require.True(t, ok, "packet %d", i)
		require.Equal(t, c.id, id, "packet %d", i)

		again := p.Append(nil)
		e.Seal(again, c.id)
		require.Equal(t, c.bytes, again, "packet %d", i)
	}
	for _, op := range []ib.Opcode{
		ib.SendOnly, ib.WriteFirst, ib.WriteLast, ib.WriteOnlyImm, ib.ReadRequest, ib.ReadResponseFirst, ib.Acknowledge, ib.UDSend,
	} {
		require.True(t, seen[op], "the captures have no opcode %#x", op)
	}
}

func TestExtendedHeaders(t *testing.T) {
	for wire, want := range map[string]ib.Packet{
		"0b f0 8001 c0 123456 80 abcdef 0102030405060708 a1a2a3a4 00000001 b1b2b3b4 78000000 00000000": {
			Opcode: ib.WriteOnlyImm, Solicited: true, Migrated: true, PKey: 0x8001, FECN: true, BECN: true, DestQP: 0x123456,
			AckRequest: true, PSN: 0xabcdef, Addr: 0x0102030405060708, Key: 0xa1a2a3a4, Length: 1, Imm: 0xb1b2b3b4, Payload: []byte("x"),
		},
		"11 00 0000 00 000000 00 000000 62 010203 00000000":                   {Opcode: ib.Acknowledge, Syndrome: ib.NAKAccess, MSN: 0x010203},
		"17 00 0000 00 000000 00 000000 0a0b0c0d 00000000":                    {Opcode: ib.SendOnlyInvalidate, Imm: 0x0a0b0c0d},
		"65 00 0000 00 000000 00 000000 01234567 00 000011 00000009 00000000": {Opcode: ib.UDSendImm, QKey: 0x01234567, SourceQP: 0x11, Imm: 9},
	} {
		require.Equal(t, unhex(t, wire), want.Append(nil))
		var got ib.Packet
		require.NoError(t, got.Parse(unhex(t, wire)))
		want.Payload = append([]byte{}, want.Payload...)
		require.Equal(t, want, got)
	}
}

func TestParseRefuses(t *testing.T) {
	encode := func(op ib.Opcode, n int) []byte {
		return (&ib.Packet{Opcode: op, Payload: make([]byte, n)}).Append(nil)
	}
	withByte1 := func(b []byte, v byte) []byte { b[1] = v; return b }
	for name, test := range map[string]struct {
		packet []byte
		want   error
	}{
		"empty":                {nil, ib.ErrTruncated},
		"no ICRC":              {encode(ib.SendOnly, 0)[:ib.BTHLen], ib.ErrTruncated},
		"half a RETH":          {encode(ib.WriteOnly, 0)[:24], ib.ErrTruncated},
		"padding of nothing":   {withByte1(encode(ib.SendOnly, 0), 0x30), ib.ErrTruncated},
		"unknown opcode":       {encode(0x24, 0), ib.ErrMalformed},
		"unknown version":      {withByte1(encode(ib.SendOnly, 0), 1), ib.ErrMalformed},
		"not whole words":      {append(encode(ib.SendOnly, 4), 0), ib.ErrMalformed},
		"over the largest MTU": {encode(ib.SendOnly, ib.MaxMTU+1), ib.ErrMalformed},
		"ACK with a payload":   {encode(ib.Acknowledge, 4), ib.ErrMalformed},
	} {
		require.ErrorIs(t, new(ib.Packet).Parse(test.packet), test.want, name)
	}
}

func FuzzParse(f *testing.F) {
	seen := map[byte]bool{}
	for _, c := range captures(f) {
		if !seen[c.bytes[0]] {
			seen[c.bytes[0]] = true
			f.Add(c.bytes)
		}
	}
	f.Add(ib.LRH{Length: 32}.Append(nil))
	f.Add(ib.GRH{}.Append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		var p, again ib.Packet
		if p.Parse(b) == nil {
			encoded := p.Append(nil)
			require.Len(t, encoded, len(b))
			require.Equal(t, len(b), p.Len())
			require.NoError(t, again.Parse(encoded))
			require.Equal(t, p, again)
		}
		if h, err := ib.ParseLRH(b); err == nil {
			again, err := ib.ParseLRH(h.Append(nil))
			require.NoError(t, err)
			require.Equal(t, h, again)
		}
		if h, err := ib.ParseGRH(b); err == nil {
			require.Equal(t, b[:ib.GRHLen], h.Append(nil))
		}
	})
}

func TestFitMTU(t *testing.T) {
	for n, want := range map[int]int{-1: 0, 255: 0, 256: 256, 1404: 1024, 4095: 2048, 65440: 4096} {
		require.Equal(t, want, ib.FitMTU(n))
	}
}
