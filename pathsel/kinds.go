package pathsel

import (
	"errors"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// withExistingKinds returns need with the built-in kinds of failure domain in place of
// their synonyms.
func withExistingKinds(need qos.Requirements, paths []provider.Path) qos.Requirements {
	need.Survive = dial.ResolveKinds(need.Survive, paths)
	need.Prefer.Survive = dial.ResolveKinds(need.Prefer.Survive, paths)
	return need
}

// unknownKindsReason names the kinds that no path has, or returns "". If no path works, the
// listener's labels could not be learned, so nothing is said.
func unknownKindsReason(kinds qos.Domains, paths []provider.Path) string {
	if !slices.ContainsFunc(paths, func(p provider.Path) bool { return !unreachable(&p) }) {
		return ""
	}
	return strings.Join(textsOf(dial.UnknownKinds(kinds, paths)), "; ")
}

// noteMistakes adds the mistakes to the notes of each path.
func noteMistakes(paths []provider.Path, mistakes []dial.Mistake) {
	if len(mistakes) == 0 {
		return
	}
	notes := textsOf(mistakes)
	for i := range paths {
		paths[i].Notes = slices.Concat(paths[i].Notes, notes)
	}
}

// strayLabels returns the labels of s that are on no interface. They are not refused, since one
// Config may serve hosts that differ, and must outlast the loss of an adapter.
func (s *survey) strayLabels() []dial.Mistake {
	providers := make([]provider.Provider, len(s.providers))
	for i, p := range s.providers {
		providers[i] = p
	}
	return dial.UnknownInterfaces(s.Labels, providers)
}

// withStrayLabels adds s's stray labels to Select's error, if they may be its cause.
func (s *survey) withStrayLabels(err error) error {
	if e, ok := errors.AsType[*NoPathError](err); ok && e.Need.Survive != "" {
		reasons := append(textsOf(s.strayLabels()), e.Reason)
		e.Reason = strings.TrimSuffix(strings.Join(reasons, "; "), "; ")
	}
	return err
}

func textsOf(mistakes []dial.Mistake) []string {
	texts := make([]string, len(mistakes))
	for i, m := range mistakes {
		texts[i] = m.Text
	}
	return texts
}
