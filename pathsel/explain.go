package pathsel

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A NoPathError says why no path, and no set of paths, meets the requirements.
type NoPathError struct {
	Need qos.Requirements
	// Verdicts has one entry for each path, in the order given.
	Verdicts []Verdict
	// Shared are the components, of the kinds to survive, that all the otherwise
	// acceptable paths depend on.
	Shared []qos.Component
	// Bottlenecks are the links that keep the paths together from having MinBandwidth.
	Bottlenecks []provider.Limit
	// Reason says why no combination of paths would do, if any was tried.
	Reason string
	// GaveUp means that the search for a set of paths stopped at its limit. One may exist.
	GaveUp bool
}

// A Verdict lists the requirements that a path misses.
type Verdict struct {
	Path   provider.Path
	Misses []Miss
}

// A Miss is a requirement that a path does not meet.
type Miss struct {
	// Requirement is the name of a field of [qos.Requirements], or "Reachable".
	Requirement string
	// Reason says by how much, as in "31µs (measured) is 11µs over 20µs".
	Reason string
}

// String returns the requirement and the reason.
func (m Miss) String() string { return m.Requirement + ": " + m.Reason }

// maxListed is the most paths that an error's text describes.
const maxListed = 16

// Error has a line for each path, up to 16 of them. The paths' remedies follow, if they
// could help.
func (e *NoPathError) Error() string {
	var b strings.Builder
	if len(e.Verdicts) == 0 {
		return "there is no path to choose from"
	}
	// If every path has failed, the requirements played no part.
	switch cause, need := e.Unwrap(), e.Need.String(); {
	case errors.Is(cause, verbs.ErrUnreachable):
		b.WriteString("the peer is unreachable on every path")
	case cause != nil || need == (qos.Requirements{}).String():
		b.WriteString("no path is usable")
	case e.GaveUp:
		b.WriteString("no paths were found for " + need)
	default:
		b.WriteString("no path meets " + need)
	}
	if e.Reason != "" {
		b.WriteString(": " + e.Reason)
	}
	for _, v := range e.Verdicts[:min(len(e.Verdicts), maxListed)] {
		fmt.Fprintf(&b, "\n\t%v: %s", v.Path, join(v.Misses, "; "))
	}
	if more := len(e.Verdicts) - maxListed; more > 0 {
		fmt.Fprintf(&b, "\n\tand %d more", more)
	}
	return b.String() + e.remedies()
}

// Unwrap returns nil if any path may be reachable. Otherwise it returns the error that
// a dial would have had: the peer's refusal if there was one, or else the first
// path's error.
func (e *NoPathError) Unwrap() error {
	var why error
	for i := range e.Verdicts {
		p := &e.Verdicts[i].Path
		if !unreachable(p) {
			return nil
		}
		if why == nil || errors.Is(p.Err, verbs.ErrNoListener) {
			why = whyUnreachable(p)
		}
	}
	return why
}

func join[T fmt.Stringer](items []T, between string) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = item.String()
	}
	return strings.Join(texts, between)
}

// Explain returns the requirements that each path misses by itself, in the order
// given. A path that misses none may still lack the second path that Survive needs.
func Explain(paths []provider.Path, need qos.Requirements) []Verdict {
	return newSelection(paths, withExistingKinds(need, paths)).verdicts()
}

func (s *selection) verdicts() []Verdict {
	verdicts := make([]Verdict, len(s.paths))
	for _, c := range s.ranked {
		verdicts[c.order] = Verdict{Path: *c.path, Misses: s.misses(c)}
	}
	return verdicts
}

func (s *selection) misses(c *candidate) []Miss {
	var misses []Miss
	p, need := c.path, &s.need
	add := func(name, format string, args ...any) {
		misses = append(misses, Miss{name, fmt.Sprintf(format, args...)})
	}
	if c.missed&reachability != 0 {
		// The figures of an unreachable path do not matter.
		add("Reachable", "%v", whyUnreachable(p))
		return misses
	}
	switch {
	case c.missed&maxLatency == 0:
	case p.Latency.Known():
		add("MaxLatency", "%v is %v over %v", p.Latency, p.Latency.Value-need.MaxLatency, need.MaxLatency)
	default:
		add("MaxLatency", "the latency is unknown; it takes a listener of this library, or a configured figure")
	}
	switch {
	case c.missed&minBandwidth == 0:
	case p.Bandwidth.Known():
		bandwidth := bandwidthOf(p)
		add("MinBandwidth", "%v is %v under %v", bandwidth, need.MinBandwidth-bandwidth.Value, need.MinBandwidth)
	default:
		add("MinBandwidth", "the bandwidth is unknown; measure or configure it")
	}
	switch {
	case c.missed&minMTU == 0:
	case p.MTU.Known():
		add("MinMTU", "%v is %d bytes under %d", p.MTU, need.MinMTU-p.MTU.Value, need.MinMTU)
	default:
		add("MinMTU", "the MTU is unknown")
	}
	if c.missed&class != 0 {
		add("Class", "the path was found for QoS class %d, not %d; set Config.Class",
			p.InfiniBand.QoSClass, need.Class.QoSClass())
	}
	if c.missed&survive != 0 {
		add("Survive", "its %s unknown; a label can say", s.disjoint.describe(s.disjoint.unknown(c)))
	}
	return misses
}

func whyUnreachable(p *provider.Path) error { return cmp.Or(p.Err, verbs.ErrUnreachable) }

// describe returns text such as "remote port and rack are".
func (d *domains) describe(which slots) string {
	var names []string
	for k, kind := range d.kinds {
		for _, side := range []qos.Side{qos.Local, qos.Remote} {
			if which&slot(k, side) != 0 {
				names = append(names, fmt.Sprint(side, " ", kind))
			}
		}
		if which&slot(k, qos.Fabric) != 0 {
			names = append(names, string(kind))
		}
	}
	if len(names) == 1 {
		return names[0] + " is"
	}
	return strings.Join(names, " and ") + " are"
}

// noPathError explains why choose found nothing.
func (s *selection) noPathError() *NoPathError {
	e := &NoPathError{Need: s.need, Verdicts: s.verdicts()}
	var reasons []string
	if reason := unknownKindsReason(s.need.Survive, s.paths); reason != "" {
		reasons = append(reasons, reason)
	}
	if fit := s.acceptable(0); len(fit) > 0 {
		reasons = append(reasons, s.explainNoPair(e, fit))
	}
	if reason := s.explainShortfall(e); reason != "" {
		reasons = append(reasons, reason)
	}
	e.Reason = strings.Join(reasons, "; ")
	return e
}

// explainNoPair returns why no two of the acceptable paths meet Survive. It also fills
// in e.Shared and the verdicts of those paths.
func (s *selection) explainNoPair(e *NoPathError, fit []*candidate) string {
	e.Shared = fit[0].path.Components
	for _, c := range fit {
		e.Shared = s.disjoint.shared(e.Shared, c.path)
	}
	reason := noPairReason(len(fit), e.Shared)
	for i, c := range fit {
		why := reason
		if len(fit) > 1 && len(e.Shared) == 0 {
			other := fit[0]
			if i == 0 {
				other = fit[1]
			}
			why = s.conflictReason(c.path, other.path)
		}
		e.Verdicts[c.order].Misses = []Miss{{"Survive", why}}
	}
	return reason
}

// maxBottlenecks is the most bottlenecks that an error's text names.
const maxBottlenecks = 4

// explainShortfall returns why no set of paths has MinBandwidth, or "" if that is not the
// problem. It also fills in e.Bottlenecks.
func (s *selection) explainShortfall(e *NoPathError) string {
	short := s.shortfall
	onlyTooNarrow := slices.ContainsFunc(s.ranked, func(c *candidate) bool { return c.missed == minBandwidth })
	if short == nil || (!onlyTooNarrow && !short.gaveUp) {
		return ""
	}
	e.Bottlenecks, e.GaveUp = short.Bottlenecks, short.gaveUp
	var b strings.Builder
	switch {
	case short.gaveUp:
		b.WriteString("the search gave up at its limit of steps; the best paths that it found add up to ")
	case short.ofAll:
		b.WriteString("the paths add up to at most ")
	default:
		fmt.Fprintf(&b, "no %d or fewer paths have it; the best that were found add up to ", maxChosen)
	}
	b.WriteString(short.Bandwidth.Value.String())
	if short.Lost != (qos.Component{}) {
		fmt.Fprintf(&b, " after a failure of %v", short.Lost)
	}
	if n := len(short.Bottlenecks); n > 0 {
		b.WriteString(", limited by " + join(short.Bottlenecks[:min(n, maxBottlenecks)], ", "))
	}
	if more := len(short.Bottlenecks) - maxBottlenecks; more > 0 {
		fmt.Fprintf(&b, " and %d more", more)
	}
	return b.String()
}

func noPairReason(fit int, shared []qos.Component) string {
	switch {
	case fit == 1:
		return "only one path is acceptable, and it depends on " + join(shared, ", ")
	case len(shared) > 0:
		return "every acceptable path depends on " + join(shared, ", ")
	}
	return fmt.Sprintf("no two of the %d acceptable paths are disjoint", fit)
}

// conflictReason says why p and other cannot be used as a pair.
func (s *selection) conflictReason(p, other *provider.Path) string {
	if shared := s.disjoint.shared(p.Components, other); len(shared) > 0 {
		return fmt.Sprintf("it shares %s with %v", join(shared, ", "), other)
	}
	return fmt.Sprintf("it leads to another listener than %v", other)
}
