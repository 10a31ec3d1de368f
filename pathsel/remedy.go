package pathsel

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// remedies returns the lines that end e's text: what would give the paths ports of their
// own, if that could help. A line that begins with two tabs is a command.
func (e *NoPathError) remedies() string {
	if !e.separatingMayHelp() {
		return ""
	}
	var b strings.Builder
	if slices.ContainsFunc(e.Verdicts, func(v Verdict) bool { return slices.Contains(v.Path.Notes, undescribedNote) }) {
		b.WriteString("\n\t" + undescribedNote)
	}
	for _, side := range []qos.Side{qos.Local, qos.Remote} {
		var commands []string
		listed := make(map[provider.Remedy]bool)
		host := "this host"
		for _, v := range e.Verdicts {
			for _, r := range v.Path.Remedies {
				if r.Side != side || listed[r] {
					continue
				}
				if side == qos.Remote && len(commands) == 0 {
					host = fmt.Sprintf("the peer (%v)", v.Path.Remote.Addr())
				}
				listed[r] = true
				commands = append(commands, r.Command)
			}
		}
		if len(commands) > 0 {
			fmt.Fprintf(&b, "\n\ton %s, run as root:\n\t\t%s", host, strings.Join(commands, "\n\t\t"))
		}
	}
	return b.String()
}

// separatingMayHelp reports whether the hosts have the ports that e.Need would take, if
// their settings kept those apart.
func (e *NoPathError) separatingMayHelp() bool {
	missesOther := func(m Miss) bool { return m.Requirement != "Survive" && m.Requirement != "MinBandwidth" }
	if !slices.ContainsFunc(e.Verdicts, func(v Verdict) bool { return !slices.ContainsFunc(v.Misses, missesOther) }) {
		return false
	}
	kinds := e.Need.Survive.Kinds()
	for _, side := range []qos.Side{qos.Local, qos.Remote} {
		if slices.ContainsFunc(kinds, func(kind qos.Domains) bool { return !e.hasTwo(kind, side) }) {
			return false
		}
		if e.Need.MinBandwidth > 0 && e.portsRate(side) < e.Need.MinBandwidth {
			return false
		}
	}
	return len(kinds) > 0 || e.Need.MinBandwidth > 0
}

// hasTwo reports whether the paths have two addresses on one side, and two components of a
// kind there. A kind that is not named by each host may be anywhere.
func (e *NoPathError) hasTwo(kind qos.Domains, side qos.Side) bool {
	addrs, names := make(map[netip.Addr]bool), make(map[string]bool)
	for _, v := range e.Verdicts {
		for _, c := range v.Path.Components {
			if c.Kind == kind && (c.Side == side || !perHost(kind)) {
				names[c.Name] = true
				addrs[addrAt(&v.Path, side)] = true
			}
		}
	}
	return len(addrs) > 1 && len(names) > 1
}

func addrAt(p *provider.Path, side qos.Side) netip.Addr {
	if side == qos.Local {
		return p.Local
	}
	return p.Remote.Addr()
}

// portsRate returns the most that the ports on one side could carry. Each address there
// uses one port, which is taken to be as fast as the fastest port or path.
func (e *NoPathError) portsRate(side qos.Side) qos.Rate {
	addrs, ports := make(map[netip.Addr]bool), make(map[string]bool)
	var fastest qos.Rate
	for _, v := range e.Verdicts {
		fastest = max(fastest, v.Path.Bandwidth.Value)
		for _, l := range v.Path.Limits {
			if l.Component.Kind == qos.Port && l.Component.Side == side {
				ports[l.Component.Name] = true
				addrs[addrAt(&v.Path, side)] = true
				fastest = max(fastest, l.Rate.Value)
			}
		}
	}
	count := qos.Rate(min(len(addrs), len(ports)))
	if e.Need.Survive.And() != "" {
		count-- // one of them may fail
	}
	return count * min(fastest, e.Need.MinBandwidth)
}
