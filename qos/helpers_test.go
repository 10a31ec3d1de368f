package qos_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// checkParser checks that parse gives the value in good for each text there, and an
// error that contains the string in bad for each text there.
func checkParser[T any](t *testing.T, parse func(string) (T, error), good map[string]T, bad map[string]string) {
	t.Helper()
	for text, want := range good {
		got, err := parse(text)
		if assert.NoError(t, err, text) {
			assert.Equal(t, want, got, text)
		}
	}
	for text, want := range bad {
		_, err := parse(text)
		assert.ErrorContains(t, err, want, text)
	}
}

// fuzzParser checks that whatever parses also prints as text that parses the
// same, and that errors are short and printable.
func fuzzParser[T any](f *testing.F, parse func(string) (T, error), seeds ...string) {
	for _, seed := range seeds {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		value, err := parse(text)
		if err != nil {
			require.NotContains(t, err.Error(), "\x1b")
			require.Less(t, len(err.Error()), 1024)
			return
		}
		again, err := parse(fmt.Sprint(value))
		require.NoError(t, err)
		require.Equal(t, value, again)
	})
}
