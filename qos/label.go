package qos

import (
	"fmt"
	"net/netip"
	"strings"
	"unicode"
	"unicode/utf8"
)

// A Label is an operator's statement that some addresses depend on something
// that the library cannot see, such as a rack, a power feed or an Ethernet
// switch. A label with neither Prefix nor Interface covers all of this host.
type Label struct {
	// Kind is a single kind of failure domain, such as "rack". Name says which one,
	// such as "r1".
	Kind Domains
	Name string
	// Prefix, if valid, limits the label to addresses within it, whether they
	// are this host's or a peer's.
	Prefix netip.Prefix
	// Interface, if not empty, limits the label to one of this host's interfaces.
	Interface string
}

const maxLabelName = 255

// Component returns the component that the label adds to one end of a path. It reports
// false if the label does not cover that end. For the peer's end, iface is ignored.
func (l Label) Component(side Side, addr netip.Addr, iface string) (Component, bool) {
	covers := !l.Prefix.IsValid() || l.Prefix.Contains(addr.WithZone("").Unmap())
	if side == Local {
		covers = covers && (l.Interface == "" || l.Interface == iface)
	} else {
		covers = covers && l.Prefix.IsValid() && l.Interface == ""
	}
	if !covers {
		return Component{}, false
	}
	return Component{Kind: l.Kind.And(), Side: side, Name: l.Name, Source: Configured}, true
}

// Validate returns an error unless the label has exactly one kind, and at most one of
// Prefix and Interface. Its name must be 1 to 255 bytes of printable text without "@".
func (l Label) Validate() error {
	if err := l.Kind.Validate(); err != nil {
		return err
	}
	validText := func(s string) bool {
		return len(s) <= maxLabelName && utf8.ValidString(s) &&
			!strings.ContainsFunc(s, func(r rune) bool { return r == '@' || !unicode.IsPrint(r) })
	}
	switch {
	case len(l.Kind.Kinds()) != 1:
		return fmt.Errorf("qos: label %.64q needs exactly one kind", l.String())
	case l.Name == "" || !validText(l.Name) || !validText(l.Interface):
		return fmt.Errorf("qos: label %.64q needs a name of 1 to %d bytes of printable text without @",
			l.String(), maxLabelName)
	case l.Prefix.IsValid() && l.Interface != "":
		return fmt.Errorf("qos: label %.64q has both a prefix and an interface", l.String())
	}
	return nil
}

// String returns text such as "rack=r1", "power=a@eth0" or "switch=s1@10.0.1.0/24".
func (l Label) String() string {
	s := string(l.Kind) + "=" + l.Name
	if l.Prefix.IsValid() {
		s += "@" + l.Prefix.String()
	}
	if l.Interface != "" {
		s += "@" + l.Interface
	}
	return s
}

// ParseLabel reads what [Label.String] prints. An address may stand for a prefix.
func ParseLabel(s string) (Label, error) {
	kind, rest, hasName := strings.Cut(plainSpaces(s), "=")
	name, where, hasWhere := strings.Cut(rest, "@")
	where = strings.TrimSpace(where)
	if !hasName || (hasWhere && where == "") {
		return Label{}, fmt.Errorf("qos: bad label %.64q: want KIND=NAME, KIND=NAME@INTERFACE or KIND=NAME@PREFIX", s)
	}
	l := Label{Kind: Domains(kind).And(), Name: strings.TrimSpace(name)}
	addr, addrErr := netip.ParseAddr(where)
	prefix, prefixErr := netip.ParsePrefix(where)
	switch {
	case addrErr == nil:
		l.Prefix = netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen())
	case prefixErr == nil:
		l.Prefix = prefix.Masked()
	case strings.ContainsAny(where, "/:"), hasWhere && strings.Trim(where, "0123456789.") == "":
		// This looks like a mistyped address, and not like the name of an interface.
		return Label{}, fmt.Errorf("qos: bad address or prefix %.64q in a label", where)
	default:
		l.Interface = where
	}
	if err := l.Validate(); err != nil {
		return Label{}, err
	}
	return l, nil
}

// MarshalText implements [encoding.TextMarshaler].
func (l Label) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (l *Label) UnmarshalText(text []byte) error { return unmarshal(l, text, ParseLabel) }
