package api

import (
	"flag"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var add = flag.Bool("add", false, "add what is new to api.txt")

func TestAPIOnlyGrows(t *testing.T) {
	text, err := os.ReadFile("api.txt")
	require.NoError(t, err)
	promised := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	present, err := List("../../..")
	require.NoError(t, err)
	for _, line := range promised {
		assert.True(t, slices.Contains(present, line), "gone or changed: %s", line)
	}
	if *add && !t.Failed() {
		require.NoError(t, os.WriteFile("api.txt", []byte(strings.Join(present, "\n")+"\n"), 0o666))
		return
	}
	for _, line := range present {
		assert.True(t, slices.Contains(promised, line), "new, and to be recorded with -add: %s", line)
	}
}
