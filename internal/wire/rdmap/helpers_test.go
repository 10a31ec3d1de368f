package rdmap

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/require"
)

func unhex(tb testing.TB, s string) []byte {
	b, err := hex.DecodeString(s)
	require.NoError(tb, err)
	return b
}

// These were captured from rping on Linux's siw.
const (
	readHeader  = "414100000000000000010000000100000000"
	readBody    = "d4ff5300000056307cf7d9c000002328b1159a00000055a28ef6b800"
	writeHeader = "c140f1b77300000055a28ef6b4a8"
)
