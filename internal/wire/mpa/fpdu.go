package mpa

import (
	"encoding/binary"
	"hash/crc32"
	"sync"
)

// An FPDU is a length, that many bytes of ULPDU, padding to a multiple of four,
// and a CRC field. The field is present even when CRCs are off.
const (
	// LengthLen is the size of the length field.
	LengthLen = 2
	// CRCLen is the size of the CRC field.
	CRCLen = 4
	// MaxULPDU is the most that RFC 5044 lets a sender put in one FPDU.
	MaxULPDU = 64768
)

var castagnoli = sync.OnceValue(func() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) })

// Sum adds b to a running CRC-32C, which starts at zero.
func Sum(crc uint32, b []byte) uint32 { return crc32.Update(crc, castagnoli(), b) }

// ULPDULen reads the length with which an FPDU begins.
func ULPDULen(fpdu []byte) int { return int(binary.BigEndian.Uint16(fpdu)) }

// TrailerLen returns the size of the padding and CRC after a ULPDU of n bytes.
func TrailerLen(n int) int { return (-(LengthLen + n) & 3) + CRCLen }

// FPDULen returns the size of the FPDU that holds a ULPDU of n bytes.
func FPDULen(n int) int { return LengthLen + n + TrailerLen(n) }

// AppendLength begins the FPDU of a ULPDU of n bytes.
func AppendLength(b []byte, n int) []byte { return binary.BigEndian.AppendUint16(b, uint16(n)) }

// AppendTrailer ends the FPDU of a ULPDU of n bytes. If useCRC is set, b[from:]
// is the part of the FPDU that crc does not cover yet.
func AppendTrailer(b []byte, n int, useCRC bool, crc uint32, from int) []byte {
	for range TrailerLen(n) - CRCLen {
		b = append(b, 0)
	}
	if !useCRC {
		return append(b, 0, 0, 0, 0)
	}
	return binary.LittleEndian.AppendUint32(b, Sum(crc, b[from:]))
}

// AppendFPDU appends the FPDU that holds ulpdu.
func AppendFPDU(b, ulpdu []byte, useCRC bool) []byte {
	from := len(b)
	b = AppendLength(b, len(ulpdu))
	b = append(b, ulpdu...)
	return AppendTrailer(b, len(ulpdu), useCRC, 0, from)
}

// Verify reports whether an FPDU's CRC is right. rest is the end of the FPDU,
// CRC field included, and crc covers all that came before it.
func Verify(crc uint32, rest []byte) bool {
	n := len(rest) - CRCLen
	return Sum(crc, rest[:n]) == binary.LittleEndian.Uint32(rest[n:])
}
