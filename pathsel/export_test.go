package pathsel

import (
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// SelectWithin returns the error of Select, with another limit on the steps of its search.
func SelectWithin(steps int, paths []provider.Path, need qos.Requirements) error {
	s := newSelection(paths, need)
	s.budget = steps
	if s.choose() == nil {
		return s.noPathError()
	}
	return nil
}
