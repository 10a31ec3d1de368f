package pathsel

import (
	"slices"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// forgetRoute removes from p what was traced between its ports, if that includes a cable
// between switches. With another flow label, p may take another route there.
func forgetRoute(p *provider.Path) {
	isCable := func(l provider.Limit) bool { return l.Component.Kind == qos.Cable }
	if !slices.ContainsFunc(p.Limits, isCable) {
		return
	}
	inFabric := func(c qos.Component) bool { return c.Side == qos.Fabric }
	p.Components = slices.Clip(slices.DeleteFunc(slices.Clone(p.Components), inFabric))
	p.Limits = slices.Clip(slices.DeleteFunc(slices.Clone(p.Limits), isCable))
	p.Bandwidth = qos.Figure[qos.Rate]{}
	p.MiddleUnseen = true
}
