package qos

import (
	"fmt"
	"slices"
	"strings"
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
		newTerm("max-latency", "latency lat rtt maxlat maxrtt", "<",
			func(r *R) *time.Duration { return &r.MaxLatency }, ParseLatency),
		newTerm("min-bandwidth", "bandwidth bw minbw throughput", ">",
			func(r *R) *Rate { return &r.MinBandwidth }, ParseRate),
		newTerm("min-mtu", "mtu", ">", func(r *R) *int { return &r.MinMTU }, parseMTU),
		newTerm("survive", "", "", func(r *R) *Domains { return &r.Survive }, ParseDomains),
		newTerm("service-rate", "rate maxrate ratelimit", "<", func(r *R) *Rate { return &r.ServiceRate }, ParseRate),
		newTerm("class", "dscp", "", func(r *R) *Class { return &r.Class }, ParseClass),
		newTerm("prefer", "", "", func(r *R) *Goal { return &r.Prefer.Best }, parseGoal),
		newTerm("prefer-survive", "", "", func(r *R) *Domains { return &r.Prefer.Survive }, ParseDomains),
		newTerm("prefer-numa", "numa numanode near prefernear", "",
			func(r *R) *NUMANode { return &r.Prefer.Near }, parseNearNode),
		newTerm("stripe", "striping", "", func(r *R) *bool { return &r.Prefer.Stripe }, parseBool),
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

// findTerm returns the term that has a name or alias.
func findTerm(name string) (term, bool) {
	for _, t := range terms() {
		if foldName(name) == foldName(t.name) || slices.Contains(t.aliases, foldName(name)) {
			return t, true
		}
	}
	return term{}, false
}

// takesKinds reports whether t's value is a list of kinds of failure domain.
func (t term) takesKinds() bool { return strings.HasSuffix(t.name, "survive") }

// accepts reports whether value is right for t.
func (t term) accepts(value string) bool { return t.parse(new(Requirements), value) == nil }

// MarshalText implements [encoding.TextMarshaler].
func (r Requirements) MarshalText() ([]byte, error) { return []byte(r.String()), r.Validate() }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (r *Requirements) UnmarshalText(text []byte) error {
	return unmarshal(r, text, ParseRequirements)
}
