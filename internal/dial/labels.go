package dial

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"unicode"

	"github.com/rdmaconn/rdmaconn/internal/base/spelling"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// builtinKinds are the kinds of failure domain that need no label.
var builtinKinds = []string{string(qos.Port), string(qos.Device), string(qos.Switch), string(qos.Cable)}

// kindSynonyms holds the other words that people use for the built-in kinds.
var kindSynonyms = map[qos.Domains]qos.Domains{
	"ports": qos.Port, "switches": qos.Switch, "cables": qos.Cable, "devices": qos.Device,
	"nic": qos.Device, "nics": qos.Device, "hca": qos.Device, "hcas": qos.Device,
	"adapter": qos.Device, "adapters": qos.Device, "card": qos.Device, "cards": qos.Device,
}

// kindExists reports whether kind is built in, or is that of a component of some path.
func kindExists(kind qos.Domains, paths []provider.Path) bool {
	if slices.Contains(builtinKinds, string(kind)) {
		return true
	}
	for i := range paths {
		if slices.ContainsFunc(paths[i].Components, func(c qos.Component) bool { return c.Kind == kind }) {
			return true
		}
	}
	return false
}

// ResolveKinds replaces each synonym in set, such as "nic", by its built-in kind. A word
// that is the kind of a label on some path is the operator's own, and stays.
func ResolveKinds(set qos.Domains, paths []provider.Path) qos.Domains {
	kinds := set.Kinds()
	for i, kind := range kinds {
		if builtin, ok := kindSynonyms[kind]; ok && !kindExists(kind, paths) {
			kinds[i] = builtin
			set = qos.Domains("").And(kinds...)
		}
	}
	return set
}

// A Mistake is a word in a requirement or a label that names nothing.
type Mistake struct {
	// Text says what is wrong, and what may have been meant.
	Text string
	// Misspelt means that the word is near one that does name something. Otherwise it may
	// be right, and name something that is missing for now.
	Misspelt bool
}

// UnknownKinds returns a Mistake for each kind in set that is neither built in, nor a
// synonym, nor the kind of a label on some path.
func UnknownKinds(set qos.Domains, paths []provider.Path) []Mistake {
	var mistakes []Mistake
	for _, kind := range ResolveKinds(set, paths).Kinds() {
		if kindExists(kind, paths) {
			continue
		}
		known := slices.Concat(builtinKinds, labelKinds(paths))
		_, misspelt := spelling.Nearest(string(kind), known)
		hint := spelling.Hint(string(kind), known, "a label can add it to "+strings.Join(known, ", "))
		if kind == "stripe" {
			hint, misspelt = `did you mean "stripe=on"?`, true
		}
		text := fmt.Sprintf("no path has a failure domain of the kind %q: %s", kind, hint)
		mistakes = append(mistakes, Mistake{text, misspelt})
	}
	return mistakes
}

// maxLabelKinds bounds the kinds that labelKinds returns, since a peer can name many.
const maxLabelKinds = 16

// labelKinds returns the kinds of the paths' components that are not built in.
func labelKinds(paths []provider.Path) []string {
	var kinds []string
	for i := range paths {
		for _, c := range paths[i].Components {
			kind := string(c.Kind)
			if len(kinds) < maxLabelKinds && !slices.Contains(builtinKinds, kind) && !slices.Contains(kinds, kind) {
				kinds = append(kinds, kind)
			}
		}
	}
	return kinds
}

// UnknownInterfaces returns a Mistake for each label on an interface that neither this host
// nor any of the providers has. It returns none if the host's interfaces cannot be listed.
func UnknownInterfaces(labels []qos.Label, providers []provider.Provider) []Mistake {
	if !slices.ContainsFunc(labels, func(l qos.Label) bool { return l.Interface != "" }) {
		return nil
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil
	}
	var names []string
	for _, iface := range interfaces {
		names = append(names, iface.Name)
	}
	isUnknown := func(l qos.Label) bool { return l.Interface != "" && !slices.Contains(names, l.Interface) }
	if !slices.ContainsFunc(labels, isUnknown) {
		return nil
	}
	for _, p := range providers {
		devices, _ := p.Devices() // a provider that fails has no path for a label to cover
		for _, d := range devices {
			names = append(names, d.Interface)
		}
	}
	var mistakes []Mistake
	for _, l := range labels {
		if isUnknown(l) {
			mistakes = append(mistakes, unknownInterface(l, names))
		}
	}
	return mistakes
}

func unknownInterface(l qos.Label, names []string) Mistake {
	text := fmt.Sprintf("the label %q covers nothing, since this host has no interface %q", l, l.Interface)
	nearest, ok := spelling.Nearest(l.Interface, names)
	if !ok {
		return Mistake{Text: text}
	}
	// eth2 beside eth1 may be a port that is out of service, but eht1 is a slip of the hand.
	letters := func(s string) string { return strings.Join(strings.FieldsFunc(s, unicode.IsDigit), "") }
	return Mistake{fmt.Sprintf("%s: did you mean %q?", text, nearest), letters(nearest) != letters(l.Interface)}
}
