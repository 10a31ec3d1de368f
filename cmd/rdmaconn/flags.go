package main

import (
	"errors"
	"math"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/base/spelling"
	dialing "github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A choice is a flag that takes one of a few words.
type choice struct {
	value   *string
	allowed []string
}

func (c choice) String() string { return *c.value }
func (c choice) Type() string   { return strings.Join(c.allowed, "|") }

func (c choice) Set(s string) error {
	s = strings.ToLower(s)
	if !slices.Contains(c.allowed, s) {
		return errors.New(spelling.Hint(s, c.allowed, "want one of "+strings.Join(c.allowed, ", ")))
	}
	*c.value = s
	return nil
}

// A networkChoice is a choice of network, whose name may end in an address family.
type networkChoice struct{ choice }

func (c networkChoice) Set(s string) error {
	base, family := dialing.SplitNetwork(s)
	if err := c.choice.Set(base); err != nil {
		return err
	}
	*c.value += string(family)
	return nil
}

// addChoice adds a flag whose default is the first of allowed.
func addChoice(cmd *cobra.Command, value *string, name, short, usage string, allowed ...string) {
	*value = allowed[0]
	cmd.Flags().VarP(choice{value, allowed}, name, short, usage)
	// This fails only for a flag that does not exist.
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(allowed, cobra.ShellCompDirectiveNoFileComp))
}

// A byteCount is a flag that takes a number of bytes, KiB or MiB.
type byteCount int

// byteUnits are the suffixes of a byteCount, in lower case.
var byteUnits = map[string]int64{"": 1, "b": 1, "k": 1 << 10, "kib": 1 << 10, "m": 1 << 20, "mib": 1 << 20}

func (n *byteCount) String() string { return strconv.Itoa(int(*n)) }
func (n *byteCount) Type() string   { return "bytes" }

func (n *byteCount) Set(s string) error {
	digits := strings.TrimRightFunc(s, unicode.IsLetter)
	unit, known := byteUnits[strings.ToLower(s[len(digits):])]
	count, err := strconv.ParseInt(strings.TrimSpace(digits), 10, 32)
	if !known || err != nil || max(count, -count)*unit > math.MaxInt32 {
		return errors.New("want a whole number of bytes, KiB or MiB, below 2 GiB")
	}
	*n = byteCount(count * unit)
	return nil
}

// connFlags are the flags of every command that connects.
type connFlags struct {
	network, backend string
	failureTimeout   time.Duration
	class            qos.Class
	source           netip.Addr
	softwareRoCE     bool
	sharedDir        sharedDir
	paths            requirementFlags
	besideTCP        besideTCPFlags
}

const anyBackend = "any"

// addNetwork adds only the flags that choose providers.
func (f *connFlags) addNetwork(cmd *cobra.Command) {
	addChoice(cmd, &f.network, "network", "n", "network to use; rdma is the best available; add 4 or 6 for one IP version",
		"rdma", "ib", "roce", "iwarp", "shm")
	network := cmd.Flags().Lookup("network")
	network.Value = networkChoice{network.Value.(choice)}
	addChoice(cmd, &f.backend, "backend", "", "back end to insist on",
		anyBackend, string(provider.Adapter), string(provider.Software))
	f.sharedDir.add(cmd)
	cmd.ValidArgsFunction = cobra.NoFileCompletions
}

// add adds the flags of a command that opens streams.
func (f *connFlags) add(cmd *cobra.Command) {
	f.addNetwork(cmd)
	f.addPath(cmd, conn.SystemProviders())
	f.besideTCP.add(cmd)
	cmd.Flags().DurationVar(&f.failureTimeout, "failure-timeout", qos.DefaultFailureTimeout,
		"longest time to notice a dead peer")
}

// addPath adds only the flags that choose among the providers' paths.
func (f *connFlags) addPath(cmd *cobra.Command, providers []provider.Provider) {
	cmd.PreRunE = func(*cobra.Command, []string) error { return f.check(cmd, providers) }
	flags := cmd.Flags()
	flags.SetNormalizeFunc(resolveFlagAlias)
	flags.TextVar(&f.class, "class", qos.DefaultClass,
		"traffic `class`: default, low-latency, bulk, background, a DSCP such as 26 or AF41, or DSCP/QOSCLASS")
	flags.TextVar(&f.source, "source", netip.Addr{}, "local IP `address` to dial from")
	f.paths.add(cmd)
}

// addListen adds the flags of a command that can listen too.
func (f *connFlags) addListen(cmd *cobra.Command, address *string) {
	cmd.Flags().StringVarP(address, "listen", "l", "", "listen on `ADDRESS`, such as :7471")
	cmd.Flags().BoolVar(&f.softwareRoCE, "software-roce", false, "with the network rdma, listen on software RoCE too")
	f.besideTCP.addListen(cmd)
	f.paths.addListen(cmd)
}

// required returns the back end that the flags insist on, or "" if any will do.
func (f *connFlags) required() provider.Backend {
	if f.backend == anyBackend {
		return ""
	}
	return provider.Backend(f.backend)
}

func (f *connFlags) filter() dialing.Filter {
	return dialing.Filter{Network: f.network, Backend: f.required()}
}

// among returns the providers that the flags admit.
func (f *connFlags) among(providers []provider.Provider) []provider.Provider {
	filter := f.filter()
	return slices.DeleteFunc(f.sharedDir.apply(providers), func(p provider.Provider) bool { return !filter.Admits(p) })
}

// listenProviders returns the value of ListenConfig.Providers.
func (f *connFlags) listenProviders() []provider.Provider {
	if f.sharedDir == "" {
		return nil
	}
	providers := f.sharedDir.apply(conn.SystemProviders())
	if f.softwareRoCE || f.filter().Interconnect() != dialing.AnyNetwork {
		return providers
	}
	// A listener uses all that it is given, and would deny software RoCE's port to other processes.
	return slices.DeleteFunc(providers, func(p provider.Provider) bool { return p.(verbs.Provider).Traits().Exclusive })
}

func (f *connFlags) dialer() *conn.Dialer {
	return &conn.Dialer{
		FailureTimeout: f.failureTimeout,
		Class:          f.class,
		Backend:        f.required(),
		Providers:      f.sharedDir.apply(conn.SystemProviders()),
		Source:         f.source,
		Paths:          f.paths.pathSource(),
		PlainTCP:       f.besideTCP.plain,
		Upgrade:        f.besideTCP.upgrade,
		UpgradeTo:      f.besideTCP.upgradeTo,
	}
}

func (f *connFlags) listenConfig() *conn.ListenConfig {
	return &conn.ListenConfig{
		FailureTimeout: f.failureTimeout,
		Class:          f.class,
		Backend:        f.required(),
		Providers:      f.listenProviders(),
		SoftwareRoCE:   f.softwareRoCE,
		Advertise:      f.paths.advertise,
		PlainTCP:       f.besideTCP.plain,
		PlainTCPWait:   f.besideTCP.plainWait,
		Upgrade:        f.besideTCP.upgrade,
	}
}

// withPort returns the address of a's host at another port.
func withPort(a net.Addr, port uint16) string {
	return netip.AddrPortFrom(a.(*net.TCPAddr).AddrPort().Addr().Unmap(), port).String()
}

func portOf(a net.Addr) uint16 { return a.(*net.TCPAddr).AddrPort().Port() }
