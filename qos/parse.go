package qos

import (
	"fmt"
	"strings"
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
			if strings.EqualFold(strings.TrimSpace(s), value.String()) {
				return value, nil
			}
			names = append(names, value.String())
		}
		return 0, fmt.Errorf("qos: unknown %s %.64q: want one of %s", what, s, strings.Join(names, ", "))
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
