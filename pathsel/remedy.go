package pathsel

import (
	"fmt"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// remedies returns the lines that end e's text: what would give the paths ports of their
// own, if that could help. A line that begins with two tabs is a command.
func (e *NoPathError) remedies() string {
	if e.Need.Survive.And() == "" && e.Need.MinBandwidth == 0 {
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
