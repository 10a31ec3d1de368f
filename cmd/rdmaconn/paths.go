package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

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
		Use:   "paths ADDRESS",
		Short: "List the paths to a peer, and say which would be chosen and why",
		Long: `paths lists the paths to a peer with their figures and failure domains, then
the ones that the requirements would choose and the reasons against the others.
It fails if nothing meets the requirements.

A listener that uses this library answers the probes, without accepting a
connection, and names its other addresses. Towards any other, latency is unknown.`,
		Example: `  rdmaconn paths storage:7471
  rdmaconn paths --min-bandwidth 25Gbps --survive port storage:7471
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
	d := decision{address: args[0], need: p.paths.need}
	if d.need.Class == qos.DefaultClass {
		d.need.Class = p.class
	}
	config := p.paths.config
	config.Providers = p.among(p.providers)
	config.Source = p.source
	config.Class = d.need.Class
	switch {
	case p.probe == "none":
		config.Probe = pathsel.ProbeNothing
	case p.probe == "bandwidth":
		config.Probe = pathsel.ProbeBandwidth
	case p.probe == "auto" && d.need.MinBandwidth > 0:
		config.Probe = pathsel.ProbeUnknownBandwidth
	}
	if len(config.Providers) == 0 {
		d.err = fmt.Errorf("%w: network %q has no back end %q", conn.ErrNoDevice, p.network, p.backend)
	} else if paths, err := config.Enumerate(cmd.Context(), p.network, d.address); err != nil {
		d.err = err
	} else {
		d.decide(paths)
		if d.err == nil {
			d.err = reportMistakes(cmd, dialing.UnknownKinds(d.need.Prefer.Survive, paths))
		}
	}

	var err error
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

// A decision holds the paths to a peer and the choice among them. A path is referred to by
// its number, which is its index in verdicts plus one.
type decision struct {
	address  string
	need     qos.Requirements
	verdicts []pathsel.Verdict
	// chosen holds the numbers of the chosen paths, the best first.
	chosen []int
	// sharedByAll are the components of every path that may work, and
	// sharedByChosen those of every chosen one.
	sharedByAll, sharedByChosen []qos.Component
	err                         error
}

func (d *decision) decide(paths []provider.Path) {
	d.verdicts = pathsel.Explain(paths, d.need)
	d.sharedByAll = pathsel.Shared(slices.DeleteFunc(slices.Clone(paths), isUnreachable)...)
	chosen, err := pathsel.Select(paths, d.need)
	if noPath, ok := errors.AsType[*pathsel.NoPathError](err); ok {
		// The error's other lines repeat the verdicts, which the report shows.
		headline, _, _ := strings.Cut(noPath.Error(), "\n")
		err = errors.New(headline)
		d.verdicts = noPath.Verdicts
	}
	d.err = err
	d.sharedByChosen = pathsel.Shared(chosen...)
	for _, c := range chosen {
		same := func(p provider.Path) bool {
			return p.Provider == c.Provider && p.Interface == c.Interface && p.String() == c.String()
		}
		d.chosen = append(d.chosen, slices.IndexFunc(paths, same)+1)
	}
}

func isUnreachable(p provider.Path) bool { return p.Reachable.Known() && !p.Reachable.Value }
