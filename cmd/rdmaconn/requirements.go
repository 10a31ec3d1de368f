package main

import (
	"errors"
	"net/netip"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/rdmaconn/rdmaconn/conn"
	dialing "github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/qos"
)

// requirementFlags say what a connection needs of its paths, and supply facts about the
// paths that cannot be discovered.
type requirementFlags struct {
	need      qos.Requirements
	config    pathsel.Config
	advertise conn.Advertise
	// terms are the requirements so far, as text.
	terms []string
	// report takes the mistakes that only the paths can show.
	report func([]dialing.Mistake) error
}

// dialOnly annotates the flags that do not apply to a listener.
const dialOnly = "dial-only"

// A funcFlag passes each of its values to a function.
type funcFlag struct {
	kind, last string
	set        func(string) error
}

func (f *funcFlag) String() string { return f.last }
func (f *funcFlag) Type() string   { return f.kind }

func (f *funcFlag) Set(s string) error {
	f.last = s
	return f.set(s)
}

func addFunc(cmd *cobra.Command, name, kind, usage string, set func(string) error) *pflag.Flag {
	return cmd.Flags().VarPF(&funcFlag{kind: kind, set: set}, name, "", usage)
}

// eachOf makes set take a list with commas between its items.
func eachOf(set func(string) error) func(string) error {
	return func(list string) error {
		for item := range strings.SplitSeq(list, ",") {
			if err := set(strings.TrimSpace(item)); err != nil {
				return err
			}
		}
		return nil
	}
}

// addDialFunc is addFunc for a flag that does not apply to a listener.
func addDialFunc(cmd *cobra.Command, name, kind, usage string, set func(string) error) *pflag.Flag {
	f := addFunc(cmd, name, kind, usage, set)
	f.Annotations = map[string][]string{dialOnly: nil}
	return f
}

func (r *requirementFlags) add(cmd *cobra.Command) {
	r.report = func(mistakes []dialing.Mistake) error { return reportMistakes(cmd, mistakes) }
	r.addRequirements(cmd)
	r.addConfig(cmd)
}

// addRequirements adds the flags that fill in r.need.
func (r *requirementFlags) addRequirements(cmd *cobra.Command) {
	term := func(name, kind, usage string) *pflag.Flag {
		return addDialFunc(cmd, name, kind, usage, func(value string) error { return r.require(name + "=" + value) })
	}
	term("max-latency", "time", "require a round trip of at most this, such as 20us")
	term("min-bandwidth", "rate", "require at least this bandwidth each way, such as 25Gbps")
	term("min-mtu", "bytes", "require packets with at least this payload")
	term("survive", "kinds", "outlive one failure of each kind: port, device, cable, switch or a label's")
	term("service-rate", "rate", "cap the connection at this rate, each way")
	term("prefer", "figure", "rank paths by latency, bandwidth or mtu")
	term("prefer-survive", "kinds", "like --survive, but only as far as the paths allow")
	term("prefer-numa", "node", "rank the adapters on this NUMA node first")
	stripe := term("stripe", "bool", "send on further acceptable paths, as long as they add bandwidth")
	stripe.NoOptDefVal = strconv.FormatBool(true)
	addDialFunc(cmd, "require", "text",
		`several requirements at once, such as "latency<=20us survive=port"`, r.require)
}

// addConfig adds the flags that fill in r.config.
func (r *requirementFlags) addConfig(cmd *cobra.Command) {
	addDialFunc(cmd, "also", "addresses", "further IP addresses of the peer", eachOf(func(s string) error {
		addr, err := netip.ParseAddr(s)
		r.config.Addrs = append(r.config.Addrs, addr)
		return err
	}))
	addDialFunc(cmd, "flow-labels", "count", "try this many flow labels as further paths",
		func(s string) (err error) {
			r.config.FlowLabels, err = strconv.Atoi(s)
			return err
		})
	addDialFunc(cmd, "probe-timeout", "time", "count a path as unreachable after this much silence (default 2s)",
		func(s string) (err error) {
			r.config.Timeout, err = qos.ParseLatency(s)
			return err
		})
	r.config.Figures = make([]pathsel.Figures, 1)
	assumed := &r.config.Figures[0]
	addDialFunc(cmd, "assume-latency", "time", "take this for the round trip wherever none is measured",
		func(s string) (err error) {
			assumed.Latency, err = qos.ParseLatency(s)
			return err
		})
	addDialFunc(cmd, "assume-bandwidth", "rate", "take this for the bandwidth wherever none is measured",
		func(s string) (err error) {
			assumed.Bandwidth, err = qos.ParseRate(s)
			return err
		})
	addFunc(cmd, "label", "label", "name a failure domain, as KIND=NAME[@INTERFACE|@PREFIX]; may be repeated",
		func(s string) error {
			label, err := qos.ParseLabel(s)
			r.config.Labels = append(r.config.Labels, label)
			r.advertise.Labels = r.config.Labels
			return err
		})
}

// addListen adds the listener's flags, and rules out the dialer's with --listen.
func (r *requirementFlags) addListen(cmd *cobra.Command) {
	addFunc(cmd, "advertise", "prefixes", "tell those who probe or upgrade only of these addresses, or none",
		eachOf(r.addAdvertised))
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		if isDialOnly(f) {
			cmd.MarkFlagsMutuallyExclusive("listen", f.Name)
		}
	})
}

// addAdvertised takes one item of --advertise: "none", an address or a prefix.
func (r *requirementFlags) addAdvertised(s string) error {
	if strings.EqualFold(s, "none") {
		r.advertise.Off = true
		return nil
	}
	prefix, ok := parsePrefix(s)
	if !ok {
		return errors.New("want none, or addresses and prefixes such as 10.0.1.0/24")
	}
	r.advertise.Only = append(r.advertise.Only, prefix)
	return nil
}

// parsePrefix parses a prefix, or an address that stands for itself alone.
func parsePrefix(s string) (prefix netip.Prefix, ok bool) {
	prefix, err := netip.ParsePrefix(s)
	if addr, addrErr := netip.ParseAddr(s); addrErr == nil {
		prefix, err = addr.Prefix(addr.BitLen())
	}
	return prefix, err == nil
}

func isDialOnly(f *pflag.Flag) bool {
	_, is := f.Annotations[dialOnly]
	return is
}

// require adds terms to the requirements. It parses all the terms so far together, so that
// a repeated one is refused.
func (r *requirementFlags) require(terms string) (err error) {
	r.need, err = qos.ParseRequirements(terms)
	if err != nil {
		return err
	}
	if r.need != (qos.Requirements{}) {
		r.terms = append(r.terms, terms)
	}
	r.need, err = qos.ParseRequirements(strings.Join(r.terms, "\n"))
	return err
}

// pathSource returns the value for Dialer.Paths. It is nil if no flag asks for a choice of
// paths, so that the system's routing decides.
func (r *requirementFlags) pathSource() conn.PathSource {
	if r.need == (qos.Requirements{}) && len(r.config.Addrs) == 0 && r.config.FlowLabels == 0 {
		return nil
	}
	return &checkedSource{r.config.Require(r.need), r.need.Prefer.Survive, r.report}
}
