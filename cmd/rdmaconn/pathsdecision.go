package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A decision holds the paths to a peer and the choice among them. A path is referred to by
// its number, which is its index in verdicts plus one.
type decision struct {
	address  string
	need     qos.Requirements
	verdicts []pathsel.Verdict
	// chosen holds the numbers of the chosen paths, the best first.
	chosen []int
	// capacity is what the chosen paths can carry together, and afterFailure what is left
	// of that after the worst failure that they must survive.
	capacity, afterFailure pathsel.Capacity
	// sharedByAll are the components of every path that may work, and
	// sharedByChosen those of every chosen one.
	sharedByAll, sharedByChosen []qos.Component
	err                         error
}

func (d *decision) decide(paths []provider.Path) {
	d.sharedByAll = pathsel.Shared(slices.DeleteFunc(slices.Clone(paths), isUnreachable)...)
	chosen, err := pathsel.Select(paths, d.need)
	if noPath, ok := errors.AsType[*pathsel.NoPathError](err); ok {
		d.refuse(paths, noPath)
		return
	}
	d.verdicts = pathsel.Explain(paths, d.need)
	if err != nil {
		d.err = err
		return
	}
	d.sharedByChosen = pathsel.Shared(chosen...)
	for _, c := range chosen {
		same := func(p provider.Path) bool {
			return p.Provider == c.Provider && p.Interface == c.Interface && p.String() == c.String()
		}
		d.chosen = append(d.chosen, slices.IndexFunc(paths, same)+1)
	}
	// CapacityOf takes whatever Select has returned.
	d.capacity, _ = pathsel.CapacityOf(chosen, "")
	d.afterFailure, _ = pathsel.CapacityOf(chosen, chosen[0].Need.Survive)
}

// refuse records e, with the paths' numbers in place of their descriptions.
func (d *decision) refuse(paths []provider.Path, e *pathsel.NoPathError) {
	numbers := make(map[string]string)
	for i, p := range slices.Backward(paths) {
		numbers[p.String()] = fmt.Sprint("path ", i+1)
	}
	byNumber := newReplacer(numbers)
	// The error's other lines repeat the verdicts and the remedies, which the report shows.
	headline, _, _ := strings.Cut(e.Error(), "\n")
	d.err = errors.New(byNumber.Replace(headline))
	d.verdicts = e.Verdicts
	for _, v := range d.verdicts {
		for i := range v.Misses {
			v.Misses[i].Reason = byNumber.Replace(v.Misses[i].Reason)
		}
	}
}

// newReplacer returns a replacer that prefers the longest key, since one may begin another.
func newReplacer(replacements map[string]string) *strings.Replacer {
	longestFirst := func(a, b string) int { return len(b) - len(a) }
	var pairs []string
	for _, old := range slices.SortedFunc(maps.Keys(replacements), longestFirst) {
		pairs = append(pairs, old, replacements[old])
	}
	return strings.NewReplacer(pairs...)
}

func (d *decision) path(number int) *provider.Path { return &d.verdicts[number-1].Path }

func (d *decision) isChosen(number int) bool { return slices.Contains(d.chosen, number) }

// switchNames returns what to call each switch on the routes, by GUID. That is its description
// if no other has the same one, and otherwise includes the GUID.
func (d *decision) switchNames() map[uint64]string {
	names := make(map[uint64]string)
	users := make(map[string]int)
	for _, v := range d.verdicts {
		if ib := v.Path.InfiniBand; ib != nil {
			for _, hop := range slices.Concat(ib.Forward, ib.Return) {
				if _, seen := names[hop.GUID]; !seen {
					names[hop.GUID] = hop.Name
					users[hop.Name]++
				}
			}
		}
	}
	for id, name := range names {
		if name == "" || users[name] > 1 {
			names[id] = strings.TrimSpace(fmt.Sprintf("%s (%s)", name, guid(id)))
		}
	}
	return names
}

func guid(id uint64) string { return fmt.Sprintf("0x%016x", id) }

func isUnreachable(p provider.Path) bool { return p.Reachable.Known() && !p.Reachable.Value }

// hasRoutes reports whether the switches on p are known, in both directions.
func hasRoutes(p *provider.Path) bool {
	return p.InfiniBand != nil && p.InfiniBand.Forward != nil && p.InfiniBand.Return != nil
}

// isOnRoute reports whether p's routes already show c.
func isOnRoute(p *provider.Path, c qos.Component) bool {
	return hasRoutes(p) && c.Source != qos.Configured && (c.Kind == qos.Switch || c.Kind == qos.Cable)
}

// repeatsPort reports whether c is the cable of one of p's ports, which says no more than the
// port does. Only a cable between switches has a limit of its own.
func repeatsPort(p *provider.Path, c qos.Component) bool {
	hasLimit := slices.ContainsFunc(p.Limits, func(l provider.Limit) bool { return l.Component == c })
	return c.Kind == qos.Cable && c.Source != qos.Configured && !hasLimit
}

// slowestLinks returns the links of p that have the lowest known rate, each once, and whether
// they are all of its known links.
func slowestLinks(p *provider.Path) (slowest []provider.Limit, all bool) {
	known := slices.DeleteFunc(slices.Clone(p.Limits), func(l provider.Limit) bool { return !l.Rate.Known() })
	slices.SortStableFunc(known, func(a, b provider.Limit) int { return cmp.Compare(a.Rate.Value, b.Rate.Value) })
	all = true
	for _, l := range known {
		switch {
		case l.Rate.Value > known[0].Rate.Value:
			// A PCIe link is usually faster than the cables, and does not make them a narrow place.
			all = all && l.Component.Kind == qos.Device
		case !slices.ContainsFunc(slowest, func(other provider.Limit) bool { return other.Component == l.Component }):
			slowest = append(slowest, l)
		}
	}
	if len(slowest) > 1 {
		// A path's own rate comes from its slowest link, unless a policy has set a lower one.
		slowest = slices.DeleteFunc(slowest, func(l provider.Limit) bool { return l.Component == qos.Component{} })
	}
	return slowest, all
}

// limitedBy returns the links that set p's bandwidth. There are none if that is unknown, or is
// below the rate of every known link.
func limitedBy(p *provider.Path) []provider.Limit {
	slowest, _ := slowestLinks(p)
	if len(slowest) == 0 || !p.Bandwidth.Known() || p.Bandwidth.Value < slowest[0].Rate.Value {
		return nil
	}
	return slowest
}

// endsOf returns the addresses of p's ends. They are GIDs if it has no IP address.
func endsOf(p *provider.Path) (local, remote string) {
	switch {
	case !p.Remote.IsValid() && p.InfiniBand != nil:
		return p.InfiniBand.SourceGID.String(), p.InfiniBand.DestinationGID.String()
	case !p.Local.IsValid():
		return "no source", p.Remote.Addr().String()
	}
	return p.Local.String(), p.Remote.Addr().String()
}
