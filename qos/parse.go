package qos

import (
	"fmt"
	"strings"
	"unicode"

	"github.com/rdmaconn/rdmaconn/internal/base/spelling"
)

// nameOf returns the name of an enumerated value, or its number if it has no name.
func nameOf[T ~uint8](value T, names ...string) string {
	if int(value) < len(names) {
		return names[value]
	}
	return fmt.Sprint(uint8(value))
}

// byName returns a parser for the names of an enumeration's values, from zero to last.
func byName[T interface {
	~uint8
	fmt.Stringer
}](what string, last T) func(string) (T, error) {
	return func(s string) (T, error) {
		var names []string
		for value := range last + 1 {
			if strings.EqualFold(plainText(s), value.String()) {
				return value, nil
			}
			names = append(names, value.String())
		}
		hint := spelling.Hint(plainText(s), names, "want one of "+strings.Join(names, ", "))
		return 0, fmt.Errorf("qos: unknown %s %.64q: %s", what, s, hint)
	}
}

// unmarshal parses text and stores the result. It leaves *into unchanged on an error.
func unmarshal[T any](into *T, text []byte, parse func(string) (T, error)) error {
	parsed, err := parse(string(text))
	if err == nil {
		*into = parsed
	}
	return err
}

// maxValueText bounds the text of one number with its unit.
const maxValueText = 64

// plainSpaces undoes what editors and web pages do to the spaces in pasted text. It drops
// invisible characters, such as a byte order mark, and makes a non-breaking space a plain one.
func plainSpaces(s string) string {
	return strings.TrimSpace(strings.Map(func(r rune) rune {
		switch {
		case unicode.Is(unicode.Cf, r):
			return -1
		case unicode.Is(unicode.Zs, r):
			return ' '
		}
		return r
	}, s))
}

// plainText is plainSpaces for text that holds no free-form name. It also makes dashes
// hyphens, and quotation marks spaces.
func plainText(s string) string {
	return plainSpaces(strings.Map(func(r rune) rune {
		switch {
		case unicode.Is(unicode.Dash, r):
			return '-'
		case unicode.Is(unicode.Quotation_Mark, r), r == '`':
			return ' '
		}
		return r
	}, s))
}

// foldName returns a name in lower case, and without the separators between its words.
func foldName(s string) string {
	return strings.Map(func(r rune) rune {
		if r == '-' || r == '_' || r == ' ' {
			return -1
		}
		return unicode.ToLower(r)
	}, s)
}

// unitHint returns the likely right form of text, which is a number with a wrong or missing
// unit. units are those to suggest. If there is no likely form, it
// returns otherwise.
func unitHint(text string, units []string, otherwise string) string {
	unit := strings.TrimLeft(text, "0123456789.,")
	number := text[:len(text)-len(unit)]
	unit = strings.TrimSpace(unit)
	switch {
	case number == "":
		return otherwise
	case strings.Contains(number, ","):
		return "write a decimal point, and no separator between thousands; " + otherwise
	}
	if nearest, ok := spelling.Nearest(unit, units); ok && !strings.EqualFold(nearest, unit) {
		return fmt.Sprintf("did you mean %q?", number+nearest)
	}
	return otherwise
}
