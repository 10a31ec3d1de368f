package qos

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"
)

const (
	maxRequirementsText = 4096
	// separators are the characters that may stand between terms.
	separators = " \t\r\n,;"
)

// ParseRequirements reads NAME=VALUE terms with spaces, commas, semicolons or "and"
// between them:
//
//	max-latency     or latency<=, lat<=    20us, 1.5 ms
//	min-bandwidth   or bandwidth>=, bw>=   25Gbps, 25 Gb/s, 100G
//	min-mtu         or mtu>=               4096, 4k
//	survive                                port,rack
//	service-rate    or rate<=              1Gbps
//	class           or dscp                bulk, 26, AF41, 26/5
//	prefer                                 latency, bandwidth, mtu
//	prefer-survive                         switch
//	prefer-numa     or numa, near          0, node1
//	stripe                                 true, yes, on, or no value
//
// Names may be in any case, and without their hyphens. "#" begins a comment, which runs
// to the end of its line. An error suggests the nearest right form, if there is one.
//
// "bw>=10G rate<=1G" is refused as a contradiction. A cap below the bandwidth that the
// path must have takes the full name, service-rate.
func ParseRequirements(s string) (Requirements, error) {
	switch {
	case len(s) > maxRequirementsText:
		return Requirements{}, fmt.Errorf("qos: requirements of %d bytes are over the limit of %d",
			len(s), maxRequirementsText)
	case !utf8.ValidString(s):
		return Requirements{}, fmt.Errorf("qos: requirements %.64q are not UTF-8 text", s)
	}
	s = strings.Trim(plainText(withoutComments(s)), separators)
	if s == "" || strings.EqualFold(s, "none") {
		return Requirements{}, nil
	}
	clauses, err := splitClauses(s)
	if err != nil {
		return Requirements{}, err
	}
	var r Requirements
	byTerm := make(map[string]clause)
	for _, c := range clauses {
		if err := c.parseInto(&r); err != nil {
			return Requirements{}, err
		}
		if earlier, twice := byTerm[c.term.name]; twice {
			return Requirements{}, repeatError(earlier, c)
		}
		byTerm[c.term.name] = c
	}
	limit := byTerm["service-rate"]
	if r.ServiceRate > 0 && r.ServiceRate < r.MinBandwidth && foldName(limit.name) != foldName(limit.term.name) {
		return Requirements{}, fmt.Errorf("qos: %.64q contradicts %.64q, which keeps the connection below it: "+
			"drop one, or write service-rate=%v to cap a wider path on purpose",
			byTerm["min-bandwidth"], limit, r.ServiceRate)
	}
	return r, nil
}

func withoutComments(s string) string {
	var b strings.Builder
	for line := range strings.Lines(strings.ReplaceAll(s, "\r", "\n")) {
		text, _, _ := strings.Cut(line, "#")
		b.WriteString(text + " ")
	}
	return b.String()
}

// A clause is one term as it was written.
type clause struct {
	term            term
	name, op, value string
}

func (c clause) String() string { return c.name + c.op + c.value }

// clauseStart matches the name and the operator that begin a clause. Its value runs up to
// the next match. The name may have the hyphens of a flag before it.
var clauseStart = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?:^|[\s,;])(?:--)?([A-Za-z][A-Za-z_-]*)\s*([<>=]=|=[<>]|[≤≥⩽⩾≦≧<>=:])`)
})

// splitClauses returns the clauses of s, which has no separator at either end.
func splitClauses(s string) ([]clause, error) {
	var clauses []clause
	starts := clauseStart().FindAllStringSubmatchIndex(s, -1)
	// The first round takes the text before the first clause.
	for i := -1; i < len(starts); i++ {
		var c clause
		begin, end := 0, len(s)
		if i+1 < len(starts) {
			end = starts[i+1][0]
		}
		if i >= 0 {
			at := starts[i]
			c.name, c.op, begin = s[at[2]:at[3]], s[at[4]:at[5]], at[1]
			t, known := findTerm(c.name)
			if !known {
				return nil, unknownNameError(c.name)
			}
			c.term = t
		}
		value, stripe := c.cutBareWords(s[begin:end], end < len(s))
		c.value = value
		switch {
		case i >= 0:
			clauses = append(clauses, c)
		case value != "":
			return nil, strayError(value)
		}
		if stripe {
			t, _ := findTerm("stripe")
			clauses = append(clauses, clause{term: t, name: t.name, op: "=", value: "on"})
		}
	}
	return clauses, nil
}

// cutBareWords returns the text after c's operator without the words at its end that are not
// part of the value: "stripe" by itself, and "and" before another term. more says whether
// a clause follows.
func (c clause) cutBareWords(text string, more bool) (value string, stripe bool) {
	value = strings.Trim(text, separators)
	for {
		rest, word := c.cutLastWord(value)
		switch {
		case rest == "" && (c.name != "" || isConjunction(word)):
			return value, stripe
		case isConjunction(word) && more:
			more = false
		case strings.EqualFold(strings.TrimPrefix(word, "--"), "stripe") && !stripe:
			stripe, more = true, true
		default:
			return value, stripe
		}
		value = rest
	}
}

// cutLastWord splits a value before its last word. Kinds of failure domain that are joined as
// String joins them count as one word, so that any name can be a kind.
func (c clause) cutLastWord(value string) (rest, word string) {
	between := separators
	if c.term.takesKinds() {
		between = strings.ReplaceAll(separators, ",", "")
	}
	at := strings.LastIndexAny(value, between) + 1
	rest = strings.TrimRight(value[:at], separators)
	if strings.HasSuffix(rest, "+") || strings.HasSuffix(rest, "|") {
		return "", value
	}
	return rest, value[at:]
}

// comparison returns "<" or ">" if c's operator is a limit, and otherwise "".
func (c clause) comparison() string {
	switch {
	case strings.ContainsAny(c.op, "<≤⩽≦"):
		return "<"
	case strings.ContainsAny(c.op, ">≥⩾≧"):
		return ">"
	}
	return ""
}

// parseInto sets the field of r that c is about.
func (c clause) parseInto(r *Requirements) error {
	if !slices.Contains([]string{"", c.term.compare}, c.comparison()) {
		return comparisonError(c)
	}
	if c.value == "" {
		return fmt.Errorf("qos: %s has no value", c.term.name)
	}
	if err := c.term.parse(r, c.value); err != nil {
		return valueError(c, err)
	}
	return nil
}
