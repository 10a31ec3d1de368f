package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/conn"
	dialing "github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

type pathsCommand struct {
	connFlags
	providers []provider.Provider
	probe     string
	json, dot bool
}

func newPaths(providers []provider.Provider) *cobra.Command {
	p := pathsCommand{providers: providers}
	cmd := &cobra.Command{
		Use:   "paths HOST:PORT | LID | GID",
		Short: "List the paths to a peer, and say which would be chosen and why",
		Long: `paths lists the paths to a peer with their figures and failure domains, then
the ones that the requirements would choose and the reasons against the others.
It fails if nothing meets the requirements.

A listener that uses this library answers the probes, without accepting a
connection, and names its other addresses. Towards any other, latency is unknown.

On InfiniBand the peer may be a LID or a GID, or several with commas between them
for its several ports. Only the subnet administrator is asked then, so the peer
need not run anything.`,
		Example: `  rdmaconn paths storage:7471
  rdmaconn paths --min-bandwidth 25Gbps --survive port storage:7471
  rdmaconn paths --survive switch 12,fe80::2:c903:1:2
  rdmaconn paths --prefer-survive switch --dot storage:7471 | dot -Tsvg >paths.svg`,
		Args: cobra.ExactArgs(1),
		RunE: p.run,
	}
	p.addNetwork(cmd)
	p.addPath(cmd, providers)
	addChoice(cmd, &p.probe, "probe", "", "what to measure; auto is what a dial would",
		"auto", "latency", "bandwidth", "none")
	cmd.Flags().BoolVar(&p.json, "json", false, "print the report as JSON")
	cmd.Flags().BoolVar(&p.dot, "dot", false, "print a Graphviz picture of the routes and their shared points of failure")
	cmd.MarkFlagsMutuallyExclusive("json", "dot")
	return cmd
}

func (p *pathsCommand) run(cmd *cobra.Command, args []string) error {
	ports, err := parsePorts(args[0])
	if err == nil && ports != nil {
		err = p.checkPortFlags(cmd)
	}
	if err != nil {
		return err
	}
	d := decision{address: args[0], need: p.paths.need}
	d.need.Class = cmp.Or(d.need.Class, p.class)
	var paths []provider.Path
	switch providers := p.among(p.providers); {
	case len(providers) == 0:
		d.err = fmt.Errorf("%w: network %q has no back end %q", conn.ErrNoDevice, p.network, p.backend)
	case ports != nil:
		paths, d.err = pathsToPorts(cmd.Context(), providers, ports, d.need.Class)
	default:
		paths, d.err = p.config(providers, d.need).Enumerate(cmd.Context(), p.network, d.address)
	}
	if d.err == nil {
		d.decide(paths)
	}
	if d.err == nil {
		d.err = reportMistakes(cmd, dialing.UnknownKinds(d.need.Prefer.Survive, paths))
	}

	switch out := cmd.OutOrStdout(); {
	case p.json:
		err = writeJSON(out, d.report())
	case len(d.verdicts) == 0:
	case p.dot:
		_, err = io.WriteString(out, d.graph())
	default:
		_, err = io.WriteString(out, d.text())
	}
	return errors.Join(d.err, err)
}

// config says how to list the paths to a host.
func (p *pathsCommand) config(providers []provider.Provider, need qos.Requirements) *pathsel.Config {
	config := p.paths.config
	config.Providers, config.Source, config.Class = providers, p.source, need.Class
	switch {
	case p.probe == "none":
		config.Probe = pathsel.ProbeNothing
	case p.probe == "bandwidth":
		config.Probe = pathsel.ProbeBandwidth
	case p.probe == "auto" && need.MinBandwidth > 0:
		config.Probe = pathsel.ProbeUnknownBandwidth
	}
	return &config
}
