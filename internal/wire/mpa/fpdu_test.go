package mpa

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

// These were captured from siw.
var fpdus = []struct {
	wire string
	crc  bool
}{
	{"001641430000000000000000000000010000000080010080be45f53d", true},
	{"001ec140f6dc59e9000058701005801000600378ff7e000000058e8e00000100d75a5f2e", true},
	{"00164143000000000000000000000001000000008001008000000000", false},
}

func TestFPDUs(t *testing.T) {
	for _, c := range fpdus {
		wire := unhex(t, c.wire)
		n := ULPDULen(wire)
		require.Len(t, wire, FPDULen(n))
		require.Equal(t, wire, AppendFPDU([]byte{9}, wire[LengthLen:][:n], c.crc)[1:])
		require.Equal(t, c.crc, Verify(0, wire))
	}
}

func TestPadding(t *testing.T) {
	for n, size := range map[int]int{0: 8, 1: 8, 2: 8, 3: 12, 14: 20, 15: 24, 18: 24, 65535: 65544} {
		require.Equal(t, size, FPDULen(n))
		fpdu := AppendFPDU(nil, bytes.Repeat([]byte{0xff}, n), false)
		require.Equal(t, make([]byte, size-LengthLen-n), fpdu[LengthLen+n:])
	}
}

// FuzzFPDU checks that a CRC verifies wherever its input is split, and that it
// detects any one flipped bit.
func FuzzFPDU(f *testing.F) {
	for i, c := range fpdus {
		f.Add(unhex(f, c.wire)[i:], uint(77*i))
	}
	f.Fuzz(func(t *testing.T, ulpdu []byte, at uint) {
		fpdu := AppendFPDU(nil, ulpdu[:min(len(ulpdu), MaxULPDU)], true)
		require.Len(t, fpdu, FPDULen(ULPDULen(fpdu)))
		cut := at % uint(len(fpdu)-CRCLen)
		require.True(t, Verify(Sum(0, fpdu[:cut]), fpdu[cut:]))
		fpdu[at/8%uint(len(fpdu))] ^= 1 << (at % 8)
		require.False(t, Verify(0, fpdu))
	})
}
