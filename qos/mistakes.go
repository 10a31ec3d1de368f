package qos

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/base/spelling"
)

// This file words the errors of ParseRequirements, each with the nearest right form.

// termNames returns the terms' names, and the same followed by their aliases.
func termNames() (names, withAliases []string) {
	var aliases []string
	for _, t := range terms() {
		names = append(names, t.name)
		aliases = append(aliases, t.aliases...)
	}
	return names, slices.Concat(names, aliases)
}

func unknownNameError(name string) error {
	names, withAliases := termNames()
	hint := spelling.Hint(name, withAliases, "want one of "+strings.Join(names, ", "))
	if slices.Contains([]string{"maxbandwidth", "maxbw"}, foldName(name)) {
		hint = "the cap on a connection is service-rate" // the nearest name means the opposite
	}
	return fmt.Errorf("qos: unknown requirement %.64q: %s", name, hint)
}

// strayError is for words that are part of no term.
func strayError(text string) error {
	hint := "want terms such as max-latency=20us min-bandwidth=25Gbps"
	if form := termLike(text); form != "" {
		hint = fmt.Sprintf("did you mean %.64q?", form)
	}
	return fmt.Errorf("qos: stray %.64q in the requirements: %s", text, hint)
}

// termLike returns the term that text would be if it had not lost its name or its operator, or "".
func termLike(text string) string {
	first, rest, _ := strings.Cut(strings.TrimPrefix(text, "--"), " ")
	rest = strings.TrimSpace(rest)
	_, names := termNames()
	if name, ok := spelling.Nearest(first, names); ok {
		t, _ := findTerm(name)
		switch {
		case rest != "" && t.accepts(rest):
			return t.name + "=" + rest
		case t.name == "stripe":
			return t.name
		}
		return t.name + "=VALUE"
	}
	if kind, ok := spelling.Nearest(text, []string{"port", "device", "switch", "cable", "nic"}); ok {
		return "survive=" + kind
	}
	if !strings.ContainsFunc(text, func(r rune) bool { return r < '0' || r > '9' }) {
		return "" // a bare number could be anything
	}
	for _, name := range []string{"max-latency", "min-bandwidth", "class"} {
		if t, _ := findTerm(name); t.accepts(text) {
			return name + "=" + text
		}
	}
	return ""
}

// valueError returns err, the error of c's value, unless that is a right value with stray
// words after it.
func valueError(c clause, err error) error {
	if c.term.takesKinds() || len(c.value) > 4*maxValueText {
		return err
	}
	for end := len(c.value) - 1; end > 0; end-- {
		if !strings.ContainsRune(separators, rune(c.value[end])) {
			continue
		}
		value, stray := c.value[:end], strings.Trim(c.value[end:], separators)
		splitsNumber := c.value[end] == ',' && strings.IndexAny(c.value[end+1:], "0123456789") == 0
		if !splitsNumber && c.term.accepts(strings.TrimRight(value, separators)) {
			return strayError(stray)
		}
	}
	return err
}

// comparisonError is for an operator that c's term cannot take.
func comparisonError(c clause) error {
	right := c.name + c.term.compare + "=" + cmp.Or(c.value, "VALUE")
	hint := fmt.Sprintf("did you mean %.64q?", right)
	switch c.term.name {
	case "min-bandwidth":
		hint += " The cap on a connection is service-rate"
	case "service-rate":
		hint = fmt.Sprintf("write %.64q for a cap, or %.64q for what the path must have", right, "bw>="+c.value)
	}
	return fmt.Errorf("qos: %.64s cannot take %q: %s", c.name, c.op, hint)
}

// repeatError is for two clauses of one term.
func repeatError(first, second clause) error {
	hint := "keep one"
	if first.term.takesKinds() {
		hint = fmt.Sprintf("did you mean %.64q?", first.term.name+"="+first.value+","+second.value)
	}
	return fmt.Errorf("qos: %s is given twice, as %.64q and %.64q: %s", first.term.name, first, second, hint)
}
