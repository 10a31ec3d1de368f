package rdmap

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTerminateQuotesWhatItHas(t *testing.T) {
	for _, c := range []struct {
		cause         Cause
		segment, want string
	}{
		{BadCRC, "", "20020000"},
		{BadLength, "4141", "20030000"},
		{TaggedOutOfBounds, writeHeader + "5a5b5c", "1101c000031e" + writeHeader},
		{AccessDenied, readHeader + readBody, "0102e000031e" + readHeader + readBody},
		{BadLength, readHeader + readBody[:8], "2003c000031e" + readHeader},
	} {
		body := AppendTerminate(nil, c.cause, unhex(t, c.segment), 0x31e)
		require.Equal(t, c.want, hex.EncodeToString(body))
		cause, ok := ParseTerminate(body)
		require.True(t, ok)
		require.Equal(t, c.cause, cause)
	}
}

func TestTerminateFromSIW(t *testing.T) {
	for body, want := range map[string]Cause{
		"02020000": BadCRC, "20070300": StreamFailure, "10020700": AccessDenied, "21020300": NoBuffer, "11010300": TaggedOutOfBounds,
		// These are as the RFCs have them.
		"20070000": NoMatchingRTR, "02060000": BadOpcode, "0207c000": StreamFailure,
	} {
		cause, ok := ParseTerminate(unhex(t, body))
		require.True(t, ok)
		require.Equal(t, want, cause, body)
	}
}

func TestCauses(t *testing.T) {
	require.Equal(t, "out of bounds (layer 1, type 1, code 1)", TaggedOutOfBounds.String())
	require.Equal(t, "unknown error (layer 15, type 14, code 220)", Cause(0xfedc).String())
	for _, c := range []Cause{InvalidSTag, AccessDenied, CannotInvalidate, InvalidationFailed, TaggedInvalidSTag, TaggedOffsetWraps} {
		require.True(t, c.Protection(), c)
	}
	for _, c := range []Cause{LocalFailure, BadOpcode, TaggedBadVersion, NoBuffer, BadCRC} {
		require.False(t, c.Protection(), c)
	}
}
