// Package spelling finds the word that a person probably meant to type.
package spelling

import (
	"fmt"
	"strings"

	"github.com/hbollon/go-edlib"
)

const (
	// A word of up to shortWord bytes may be one edit from the right one, and a longer
	// word two. Swapping two neighbouring letters is one edit.
	shortWord = 6
	// maxWord bounds the work of one comparison.
	maxWord = 256
)

// Nearest returns the first of known that is the fewest edits from word, ignoring case.
// It reports false if none is near enough to be what was meant.
func Nearest(word string, known []string) (nearest string, ok bool) {
	if len(word) > maxWord {
		return "", false
	}
	limit := 2
	if len(word) <= shortWord {
		limit = 1
	}
	for _, candidate := range known {
		edits := edlib.OSADamerauLevenshteinDistance(strings.ToLower(word), strings.ToLower(candidate))
		if edits <= limit && edits < len(word) {
			nearest, ok = candidate, true
			limit = edits - 1
		}
	}
	return nearest, ok
}

// Hint returns `did you mean "switch"?` if word is near one of known, and otherwise
// the text in otherwise.
func Hint(word string, known []string, otherwise string) string {
	if nearest, ok := Nearest(word, known); ok {
		return fmt.Sprintf("did you mean %q?", nearest)
	}
	return otherwise
}
