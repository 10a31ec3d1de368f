package main

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	// maxUnicastLID is the last LID that a port can have.
	maxUnicastLID = 0xbfff
	// maxPeerPorts bounds the ports in one argument.
	maxPeerPorts = 64
)

// parsePorts reads LIDs and GIDs with commas between them. It returns none if the argument
// does not begin with one, and so is a host and a port number.
func parsePorts(arg string) ([]verbs.PortAddr, error) {
	var ports []verbs.PortAddr
	for item := range strings.SplitSeq(strings.ToLower(arg), ",") {
		port, isPort, err := parsePort(strings.TrimSpace(item))
		switch {
		case err != nil:
			return nil, err
		case !isPort && ports == nil:
			return nil, nil
		case !isPort:
			return nil, usageError(fmt.Sprintf("%q is neither a LID nor a GID", item))
		case len(ports) == maxPeerPorts:
			return nil, usageError(fmt.Sprintf("the limit is %d ports", maxPeerPorts))
		}
		ports = append(ports, port)
	}
	return ports, nil
}

func parsePort(s string) (port verbs.PortAddr, isPort bool, err error) {
	text, saysGID := strings.CutPrefix(s, "gid=")
	gid, err := netip.ParseAddr(text)
	isGID := err == nil && gid.Is6() && gid.Zone() == ""
	// Subnet prefixes are nearly always link-local or site-local. Any other address without
	// "gid=" is more likely an IPv6 address whose port number was forgotten.
	switch {
	case isGID && (saysGID || netip.MustParsePrefix("fe80::/9").Contains(gid)):
		return verbs.PortAddr{GID: gid}, true, nil
	case saysGID:
		return port, true, usageError(fmt.Sprintf("bad GID %q: want one such as fe80::2:c903:1:2", text))
	}
	text, saysLID := strings.CutPrefix(s, "lid=")
	base := 10
	digits, isHex := strings.CutPrefix(text, "0x")
	if isHex {
		base = 16
	}
	lid, err := strconv.ParseUint(digits, base, 64)
	switch {
	case err != nil && !saysLID:
		return port, false, nil
	case err != nil || lid == 0 || lid > maxUnicastLID:
		return port, true, usageError(fmt.Sprintf("bad LID %q: want 1 to %d, a GID, or HOST:PORT", text, maxUnicastLID))
	}
	return verbs.PortAddr{LID: uint16(lid)}, true, nil
}

// checkPortFlags refuses the flags that mean nothing without IP addresses or a listener.
func (p *pathsCommand) checkPortFlags(cmd *cobra.Command) error {
	for _, name := range []string{
		"source", "also", "flow-labels", "label", "assume-latency", "assume-bandwidth", "probe-timeout", "probe",
	} {
		if cmd.Flags().Changed(name) && (name != "probe" || p.probe == "latency" || p.probe == "bandwidth") {
			return usageError(fmt.Sprintf("--%s needs HOST:PORT, and not a LID or a GID", name))
		}
	}
	return nil
}

// pathsToPorts lists the paths to each of a peer's ports.
func pathsToPorts(
	ctx context.Context, providers []provider.Provider, ports []verbs.PortAddr, class qos.Class,
) ([]provider.Path, error) {
	var lister verbs.PortLister
	for _, p := range providers {
		if l, ok := p.(verbs.PortLister); ok && p.Network() == "ib" {
			lister = l
		}
	}
	if lister == nil {
		return nil, fmt.Errorf("%w: %v needs an InfiniBand adapter", conn.ErrNoDevice, ports[0])
	}
	var paths []provider.Path
	for _, port := range ports {
		found, err := lister.PathsToPort(ctx, port, class)
		if err != nil {
			return nil, fmt.Errorf("list paths to InfiniBand %v: %w", port, err)
		}
		// Two of the LIDs may be one port's.
		samePort := func(p provider.Path) bool { return p.InfiniBand.DestinationGID == found[0].InfiniBand.DestinationGID }
		if !slices.ContainsFunc(paths, samePort) {
			paths = append(paths, found...)
		}
	}
	return paths, nil
}
