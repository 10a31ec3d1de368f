package doctor

import (
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// routing checks that each address's traffic keeps to its own port.
func (h Host) routing() []Finding {
	const name = "ARP and routes"
	if h.NoRouting != nil {
		return []Finding{check{name: name}.found(Note, "run doctor again", "could not be checked: %v", h.NoRouting)}
	}
	var findings []Finding
	for _, hazard := range h.Hazards {
		var faults, commands []string
		for _, f := range hazard.Fixes {
			if command := netinfo.Command(f); command != "" && !slices.Contains(commands, command) {
				commands = append(commands, command)
			}
		}
		has := func(kind verbs.FixKind) bool {
			return slices.ContainsFunc(hazard.Fixes, func(f verbs.Fix) bool { return f.Kind == kind })
		}
		if has(verbs.FixARP) {
			faults = append(faults, "one port answers ARP for another's address")
		}
		if has(verbs.FixRule) {
			faults = append(faults, "replies leave by another port than their address's")
		}
		c := check{name, strings.Join(hazard.Interfaces, ", ")}
		findings = append(findings, c.found(Warning, strings.Join(commands, "; "),
			"%s, so paths share that port and survive=port is refused", strings.Join(faults, ", and ")))
	}
	return findings
}

func lookForHazards() ([]netinfo.Hazard, error) {
	host, err := netinfo.Look()
	if err != nil {
		return nil, err
	}
	return host.Hazards(), nil
}
