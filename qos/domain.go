package qos

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
)

// Domains is a set of kinds of failure domain, written as names with commas between
// them. A failure domain is something whose failure takes down every path that depends
// on it. Besides [Port], [Device], [Switch] and [Cable], a name may be the kind of an
// operator's [Label], such as "rack" or "power":
//
//	qos.Port.And(qos.Switch, "rack")
type Domains string

// The kinds of failure domain that the library discovers by itself.
const (
	Port   Domains = "port"   // a physical port, with its cable
	Device Domains = "device" // an adapter, with all its ports
	Switch Domains = "switch" // a switch or a gateway
	Cable  Domains = "cable"  // a cable between two switches, or between a port and a switch
)

const (
	maxKinds    = 16
	maxKindName = 63
	noDomains   = "none"
	// kindChars are the characters that a kind's name may have.
	kindChars = "abcdefghijklmnopqrstuvwxyz0123456789-_./"
)

// And returns the union of d and others.
func (d Domains) And(others ...Domains) Domains {
	var names []string
	for _, set := range append([]Domains{d}, others...) {
		for _, kind := range set.Kinds() {
			names = append(names, string(kind))
		}
	}
	slices.Sort(names)
	return Domains(strings.Join(slices.Compact(names), ","))
}

// Kinds returns the members of the set: sorted, in lower case and once each.
func (d Domains) Kinds() []Domains {
	var kinds []Domains
	separator := func(r rune) bool { return r == ',' || r == '+' || r == '|' || unicode.IsSpace(r) }
	for name := range strings.FieldsFuncSeq(strings.ToLower(string(d)), separator) {
		if name != noDomains {
			kinds = append(kinds, Domains(name))
		}
	}
	slices.Sort(kinds)
	return slices.Compact(kinds)
}

// Has reports whether every member of kinds is in d.
func (d Domains) Has(kinds Domains) bool { return d.And(kinds) == d.And() }

// Validate returns an error if d has more than 16 kinds. Each name must be at most 63
// characters, of letters, digits and "-_./".
func (d Domains) Validate() error {
	kinds := d.Kinds()
	if len(kinds) > maxKinds {
		return fmt.Errorf("qos: %d kinds of failure domain are over the limit of %d", len(kinds), maxKinds)
	}
	for _, kind := range kinds {
		if len(kind) > maxKindName || strings.Trim(string(kind), kindChars) != "" {
			return fmt.Errorf("qos: bad kind of failure domain %.64q: "+
				"want port, device, switch, cable, or up to %d letters, digits and -_./", kind, maxKindName)
		}
	}
	return nil
}

// MarshalText implements [encoding.TextMarshaler].
func (d Domains) MarshalText() ([]byte, error) { return []byte(d), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Domains) UnmarshalText(text []byte) error { return unmarshal(d, text, ParseDomains) }

// A Component is one thing that can fail, and on which a path depends.
type Component struct {
	// Kind is a single kind of failure domain.
	Kind Domains
	// Side says where on the path the component is.
	Side Side
	// Name identifies the component. The name of a port or a device is unique on its
	// side, and any other name is unique among all components of its kind.
	Name string
	// Source says how the dependency is known.
	Source Source
}

// Identity returns a value that is equal for two components if and only if they are the
// same thing. The side matters only for ports and devices: both hosts may have a port
// "eth0", but there is only one rack "r1".
func (c Component) Identity() Component {
	if c.Kind != Port && c.Kind != Device {
		c.Side = Fabric
	}
	c.Source = Unknown
	return c
}

// String returns text such as `local port "eth0"` or `switch "leaf1"`.
func (c Component) String() string {
	if c.Identity().Side == Fabric {
		return fmt.Sprintf("%s %q", c.Kind, c.Name)
	}
	return fmt.Sprintf("%v %s %q", c.Side, c.Kind, c.Name)
}

// A Side is a part of a path.
type Side uint8

// The parts of a path.
const (
	Local  Side = iota // this host
	Fabric             // the network between the hosts
	Remote             // the peer
)

// String returns "local", "fabric" or "remote".
func (s Side) String() string { return nameOf(s, "local", "fabric", "remote") }

// MarshalText implements [encoding.TextMarshaler].
func (s Side) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (s *Side) UnmarshalText(text []byte) error { return unmarshal(s, text, byName("side", Remote)) }
