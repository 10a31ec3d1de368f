//go:build lab

package compat

// The lab has no network, so a release is built with the working tree's go.mod.
// These imports keep each module that a release needs in that file, and have the
// lab fetch it before it starts.
import (
	_ "github.com/ebitengine/purego"
	_ "github.com/spf13/cobra"
	_ "github.com/vishvananda/netlink"
	_ "golang.org/x/net/ipv4"
	_ "golang.org/x/sync/errgroup"
	_ "golang.org/x/term"
	_ "golang.org/x/time/rate"
)
