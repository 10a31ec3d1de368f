package netinfo

import (
	"fmt"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Command returns the shell command that applies f, or "" if f is incomplete. The command
// has INTERFACE in place of a name that a shell might misread.
func Command(f verbs.Fix) string {
	ip := "ip"
	if f.Prefix.Addr().Is6() {
		ip = "ip -6"
	}
	name := f.Interface
	if !isPlainName(name) {
		name = "INTERFACE"
	}
	// Lower tables, such as the main one, may be in use.
	hasTable := f.Prefix.IsValid() && f.Table > firstTable
	switch {
	case f.Kind == verbs.FixARP && f.Interface != "":
		// In a setting's name, a slash stands for a dot of the interface's.
		conf := "net.ipv4.conf." + strings.ReplaceAll(name, ".", "/")
		return fmt.Sprintf("sysctl -w %s.arp_ignore=1 %s.arp_announce=2", conf, conf)
	case f.Kind == verbs.FixRoute && hasTable && f.Interface != "":
		return fmt.Sprintf("%s route replace %v%s dev %s table %d", ip, f.Prefix, viaClause(f), name, f.Table)
	case f.Kind == verbs.FixRule && hasTable:
		return fmt.Sprintf("%s rule add from %v lookup %d", ip, f.Prefix.Addr(), f.Table)
	case f.Kind == verbs.FixLongerRoutes && f.Prefix.IsValid():
		return fmt.Sprintf("%s rule add from %v lookup main suppress_prefixlength %d", ip, f.Prefix.Addr(), f.Prefix.Bits())
	case f.Kind == verbs.FixSubnetRule && hasTable:
		return fmt.Sprintf("%s rule add from %v to %v lookup %d", ip, f.Prefix.Addr(), f.Prefix.Masked(), f.Table)
	case f.Kind == verbs.FixNeighbour && f.Prefix.IsValid():
		return fmt.Sprintf("%s neigh flush to %v", ip, f.Prefix.Addr())
	case f.Kind == verbs.FixGateway && f.Gateway.Is4():
		return fmt.Sprintf("ip neigh flush to %v", f.Gateway)
	}
	return ""
}

func viaClause(f verbs.Fix) string {
	switch {
	case !f.Gateway.IsValid():
		return ""
	case f.Gateway.IsUnspecified():
		return " via GATEWAY"
	case f.Gateway.Is6() && f.Prefix.Addr().Is4():
		return " via inet6 " + f.Gateway.String()
	}
	return " via " + f.Gateway.String()
}

func isPlainName(name string) bool {
	const first = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
	return name != "" && strings.Contains(first, name[:1]) && strings.Trim(name, first+"_-.+@") == ""
}
