package main

import (
	"errors"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/conn"
)

// besideTCPFlags let a stream be plain TCP, or begin over TCP and move to the adapters.
type besideTCPFlags struct {
	plain, upgrade bool
	plainWait      time.Duration
	upgradeTo      []netip.Prefix
}

func (f *besideTCPFlags) add(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&f.plain, "plain-tcp", false, "use plain TCP with a peer that speaks no RDMA")
	cmd.Flags().BoolVar(&f.upgrade, "upgrade", false,
		"move a stream that came over TCP, as through NAT, to the adapters; both ends need it")
	addDialFunc(cmd, "upgrade-to", "prefixes", "with --upgrade, follow only offers of these addresses",
		eachOf(func(s string) error {
			prefix, ok := parsePrefix(s)
			if !ok {
				return errors.New("want addresses and prefixes such as 10.0.1.0/24")
			}
			f.upgradeTo = append(f.upgradeTo, prefix)
			return nil
		}))
}

func (f *besideTCPFlags) addListen(cmd *cobra.Command) {
	cmd.Flags().DurationVar(&f.plainWait, "plain-tcp-wait", 0,
		"with --plain-tcp, count a client as plain after this much silence (default 300ms)")
}

// check refuses a flag that would have no effect.
func (f *besideTCPFlags) check(cmd *cobra.Command) error {
	if len(f.upgradeTo) > 0 && !f.upgrade {
		return usageError("--upgrade-to needs --upgrade")
	}
	if f.plainWait != 0 && (!f.plain || !cmd.Flags().Changed("listen")) {
		return usageError("--plain-tcp-wait needs --listen and --plain-tcp")
	}
	return nil
}

// A streamKind says what --plain-tcp and --upgrade have made of a stream.
type streamKind string

const (
	kindRDMA        streamKind = "rdma" // neither flag made a difference
	kindPlain       streamKind = "plain"
	kindUpgraded    streamKind = "upgraded"
	kindNotUpgraded streamKind = "not upgraded"
)

// A kindReport is the part of a report that gives the kind of a stream, and the reason for it.
type kindReport struct {
	Kind streamKind `json:"kind,omitempty"`
	Why  string     `json:"why,omitempty"`
}

// notUpgradedPrefix begins the entry of Info.Unapplied that says why a stream did not move.
const notUpgradedPrefix = "Upgrade: "

func kindOf(info conn.Info) kindReport {
	if info.Network == "tcp" {
		var reasons []string
		for _, other := range info.Others {
			if !errors.Is(other.Err, conn.ErrNoDevice) && other.Provider.Network() != "shm" {
				reasons = append(reasons, other.String())
			}
		}
		return kindReport{kindPlain, strings.Join(reasons, "; ")}
	}
	if info.Upgraded {
		return kindReport{kindUpgraded, "it began over TCP, and moved to " + info.Path.String()}
	}
	for _, setting := range info.Unapplied {
		if why, ok := strings.CutPrefix(setting, notUpgradedPrefix); ok {
			return kindReport{kindNotUpgraded, why}
		}
	}
	return kindReport{Kind: kindRDMA}
}

// describe returns r as one line.
func (r kindReport) describe() string { return string(r.Kind) + ": " + r.Why }

// log prints r on standard error, unless it is the ordinary kind.
func (r kindReport) log(cmd *cobra.Command) {
	if r.Kind != kindRDMA {
		logf(cmd, "%s", r.describe())
	}
}
