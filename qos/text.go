package qos

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// A term is one requirement in the text form.
type term struct {
	// name is printed and parsed. aliases are only parsed.
	name    string
	aliases []string
	// compare is the comparison that may be written instead of "=": "<", ">" or none.
	compare string
	parse   func(r *Requirements, value string) error
	// format returns "" for a field that asks for nothing.
	format func(Requirements) string
}

// newTerm returns the term for the field that at points to. aliases has spaces between
// its names.
func newTerm[T comparable](
	name, aliases, compare string, at func(*Requirements) *T, parse func(string) (T, error),
) term {
	return term{
		name: name, aliases: strings.Fields(aliases), compare: compare,
		parse: func(r *Requirements, value string) error { return unmarshal(at(r), []byte(value), parse) },
		format: func(r Requirements) string {
			var zero T
			if *at(&r) == zero {
				return ""
			}
			return strings.ReplaceAll(fmt.Sprint(*at(&r)), "µ", "u")
		},
	}
}

func terms() []term {
	type R = Requirements
	return []term{
		newTerm("max-latency", "latency rtt", "<", func(r *R) *time.Duration { return &r.MaxLatency }, ParseLatency),
		newTerm("min-bandwidth", "bandwidth bw", ">", func(r *R) *Rate { return &r.MinBandwidth }, ParseRate),
		newTerm("min-mtu", "mtu", ">", func(r *R) *int { return &r.MinMTU }, parseMTU),
		newTerm("survive", "", "", func(r *R) *Domains { return &r.Survive }, ParseDomains),
		newTerm("service-rate", "rate", "<", func(r *R) *Rate { return &r.ServiceRate }, ParseRate),
		newTerm("class", "", "", func(r *R) *Class { return &r.Class }, ParseClass),
		newTerm("prefer", "", "", func(r *R) *Goal { return &r.Prefer.Best }, byName("goal", MTU)),
		newTerm("prefer-survive", "", "", func(r *R) *Domains { return &r.Prefer.Survive }, ParseDomains),
		newTerm("stripe", "", "", func(r *R) *bool { return &r.Prefer.Stripe }, parseBool),
	}
}

// String returns text that [ParseRequirements] reads, such as
// "max-latency=20us min-bandwidth=25Gbps survive=port", or "none".
func (r Requirements) String() string {
	r.Survive, r.Prefer.Survive = r.Survive.And(), r.Prefer.Survive.And()
	var parts []string
	for _, t := range terms() {
		if value := t.format(r); value != "" {
			parts = append(parts, t.name+"="+value)
		}
	}
	if len(parts) == 0 {
		return "none"
	}
	return strings.Join(parts, " ")
}

const maxRequirementsText = 4096

// termSyntax matches the name and the operator that begin a term. Its value runs up to
// the next match.
var termSyntax = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?:^|[\s,;])([A-Za-z][A-Za-z_-]*)\s*(<=|>=|[≤≥<>=:])`)
})

// ParseRequirements reads NAME=VALUE terms with spaces, commas or semicolons
// between them:
//
//	max-latency     or latency<=     20us, 1.5 ms
//	min-bandwidth   or bandwidth>=   25Gbps, 25 Gb/s
//	min-mtu         or mtu>=         4096, 4k
//	survive                          port,rack
//	service-rate    or rate<=        1Gbps
//	class                            bulk, 26/5
//	prefer                           latency, bandwidth, mtu
//	prefer-survive                   switch
//	stripe                           true, yes, on
//
// Names may be in any case, and without their hyphens.
func ParseRequirements(s string) (Requirements, error) {
	if len(s) > maxRequirementsText {
		return Requirements{}, fmt.Errorf("qos: requirements of %d bytes are over the limit of %d",
			len(s), maxRequirementsText)
	}
	const separators = " \t\r\n,;"
	var r Requirements
	s = strings.Trim(s, separators)
	if s == "" || strings.EqualFold(s, "none") {
		return r, nil
	}
	found := termSyntax().FindAllStringSubmatchIndex(s, -1)
	if len(found) == 0 || found[0][0] != 0 {
		return r, fmt.Errorf("qos: bad requirements %.64q: want terms such as max-latency=20us min-bandwidth=25Gbps", s)
	}
	var seen []string
	for i, at := range found {
		end := len(s)
		if i+1 < len(found) {
			end = found[i+1][0]
		}
		name := s[at[2]:at[3]]
		op := s[at[4]:at[5]]
		value := strings.Trim(s[at[1]:end], separators)
		t, err := findTerm(name, op)
		switch {
		case err != nil:
		case value == "":
			err = fmt.Errorf("qos: %s has no value", t.name)
		case slices.Contains(seen, t.name):
			err = fmt.Errorf("qos: %s is given twice", t.name)
		default:
			err = t.parse(&r, value)
		}
		if err != nil {
			return Requirements{}, err
		}
		seen = append(seen, t.name)
	}
	return r, nil
}

// findTerm returns the term with a name or alias, and checks that it can take op.
func findTerm(name, op string) (term, error) {
	withoutSeparators := strings.NewReplacer("-", "", "_", "").Replace
	want := withoutSeparators(strings.ToLower(name))
	compare := strings.NewReplacer("≤", "<", "≥", ">", "=", "", ":", "").Replace(op)
	var names []string
	for _, t := range terms() {
		names = append(names, t.name)
		if want != withoutSeparators(t.name) && !slices.Contains(t.aliases, want) {
			continue
		}
		if compare != "" && compare != t.compare {
			return t, fmt.Errorf("qos: %s cannot take %q: write %s=VALUE", name, op, t.name)
		}
		return t, nil
	}
	return term{}, fmt.Errorf("qos: unknown requirement %.64q: want one of %s", name, strings.Join(names, ", "))
}

// ParseLatency reads a duration that is not negative. It accepts what
// [time.ParseDuration] does, and also a space before the unit or a longer name for it:
// "20us", "20 µs", "1.5 msec".
func ParseLatency(s string) (time.Duration, error) {
	spelling := strings.NewReplacer(
		"nanoseconds", "ns", "nanosecond", "ns", "microseconds", "us", "microsecond", "us",
		"milliseconds", "ms", "millisecond", "ms", "seconds", "s", "second", "s", "secs", "s", "sec", "s")
	if len(s) <= maxValueText {
		text := strings.ToLower(strings.TrimSpace(s))
		number, unit, spaced := strings.Cut(text, " ")
		if spaced && !strings.ContainsAny(unit, "0123456789") {
			text = number + strings.TrimSpace(unit)
		}
		d, err := time.ParseDuration(spelling.Replace(text))
		if err == nil && d >= 0 {
			return d, nil
		}
	}
	return 0, fmt.Errorf("qos: bad latency %.64q: want a number and a unit, such as 20us or 1.5ms", s)
}

func parseMTU(s string) (int, error) {
	digits := strings.TrimRight(s, "BbKkIiYyTtEeSs ")
	n, err := strconv.ParseUint(digits, 10, 20)
	if err == nil {
		switch strings.ToLower(strings.TrimSpace(s[len(digits):])) {
		case "", "b", "bytes":
			return int(n), nil
		case "k", "kb", "kib":
			if n < 1024 {
				return int(n) * 1024, nil
			}
		}
	}
	return 0, fmt.Errorf("qos: bad MTU %.64q: want a number of bytes under 1 MiB, such as 4096 or 4k", s)
}

func parseBool(s string) (bool, error) {
	switch strings.ToLower(s) {
	case "true", "yes", "on", "1":
		return true, nil
	case "false", "no", "off", "0":
		return false, nil
	}
	return false, fmt.Errorf("qos: bad switch %.64q: want true or false", s)
}

// MarshalText implements [encoding.TextMarshaler].
func (r Requirements) MarshalText() ([]byte, error) { return []byte(r.String()), r.Validate() }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (r *Requirements) UnmarshalText(text []byte) error {
	return unmarshal(r, text, ParseRequirements)
}
