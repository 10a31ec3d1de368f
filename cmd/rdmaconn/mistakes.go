package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/base/spelling"
	dialing "github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// flagAliases holds the short forms of the requirements' flags.
var flagAliases = map[string]string{
	"latency": "max-latency", "lat": "max-latency", "rtt": "max-latency",
	"bandwidth": "min-bandwidth", "bw": "min-bandwidth", "mtu": "min-mtu", "dscp": "class",
	"numa": "prefer-numa",
}

func resolveFlagAlias(_ *pflag.FlagSet, name string) pflag.NormalizedName {
	if full, ok := flagAliases[name]; ok {
		name = full
	}
	return pflag.NormalizedName(name)
}

// suggestFlag adds the nearest flag to the error for an unknown one.
func suggestFlag(cmd *cobra.Command, err error) error {
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok {
		return err
	}
	var names []string
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		if !f.Hidden {
			names = append(names, f.Name)
		}
	})
	typed := unknown.GetSpecifiedName()
	nearest, ok := spelling.Nearest(typed, names)
	for _, name := range names {
		if !ok && (strings.HasSuffix(name, "-"+typed) || strings.HasPrefix(name, typed+"-")) {
			nearest, ok = name, true
		}
	}
	if !ok {
		return err
	}
	return fmt.Errorf("%w: did you mean --%s?", err, nearest)
}

// check refuses flags that contradict each other, and a label on a misspelt interface.
func (f *connFlags) check(cmd *cobra.Command, providers []provider.Provider) error {
	if err := f.besideTCP.check(cmd); err != nil {
		return err
	}
	if err := f.sharedDir.check(); err != nil {
		return err
	}
	required := f.paths.need.Class
	if f.class != qos.DefaultClass && required != qos.DefaultClass && f.class != required {
		return usageError(fmt.Sprintf("--class %v contradicts the requirement class=%v: keep one", f.class, required))
	}
	return reportMistakes(cmd, dialing.UnknownInterfaces(f.paths.config.Labels, providers))
}

// reportMistakes returns the first misspelling as an error, and warns of the mistakes before it.
func reportMistakes(cmd *cobra.Command, mistakes []dialing.Mistake) error {
	for _, m := range mistakes {
		if m.Misspelt {
			return usageError(m.Text)
		}
		logf(cmd, "warning: %s", m.Text)
	}
	return nil
}

// A checkedSource refuses a misspelt kind in --prefer-survive. The library only notes that,
// since a preference never makes it fail.
type checkedSource struct {
	conn.PathSource
	preferred qos.Domains
	report    func([]dialing.Mistake) error
}

func (s *checkedSource) Plan(ctx context.Context, req conn.PathRequest) (conn.PathPlan, error) {
	plan, err := s.PathSource.Plan(ctx, req)
	if err != nil || req.Redial {
		return plan, err
	}
	return plan, s.report(dialing.UnknownKinds(s.preferred, plan.Paths))
}
