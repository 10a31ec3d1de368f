// Command rdmaconn moves bytes over RDMA, measures it, and says why it does not
// work. Run it with --help for its commands.
package main

// Files: main.go runs a subcommand and picks the exit code, and signals.go stops it. Each
// subcommand is in the files whose names begin with its own, and timeline.go belongs to bench.
// flags.go and requirements.go hold the shared flags, and mistakes.go says what is wrong with
// them. besidetcp.go has the flags for plain TCP and upgrades, and reports what came of them.
// copy.go has the copying that cat and proxy share, reset.go passes on their failures, and
// output.go and table.go have the printing.
//
// Locks: pingCommand.mu is the only one. It guards the report during a dial.
//
// Goroutines: watchSignals has one, copyBothWays one for each direction, and the servers of
// proxy and bench one for each listener and each client.

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider/ib"
)

// The exit codes.
const (
	exitOK          = 0
	exitFailure     = 1
	exitUsage       = 2
	exitInterrupted = 130
)

func main() {
	code := run(watchSignals(), newRoot())
	ib.CloseIdle() // unsubscribe, or an InfiniBand subnet would keep sending notices here
	os.Exit(code)
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "rdmaconn",
		Short: "Connect over InfiniBand, RoCE and iWARP, with or without an adapter",
		Long: `rdmaconn connects over InfiniBand, RoCE and iWARP, with or without an adapter.

It exits with 0 on success, 1 on failure, 2 for a wrong command line and 130
when it is interrupted before it has finished.`,
		Version:       version(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetFlagErrorFunc(suggestFlag)
	root.AddCommand(
		newCat(),
		newBench(),
		newPing(),
		newDoctor(),
		newProxy(),
		newPaths(conn.SystemProviders()),
		newDevices(conn.SystemProviders()),
	)
	return root
}

// run executes root and returns the exit code.
func run(ctx context.Context, root *cobra.Command) int {
	// An error from before any RunE has started is cobra's, about the command line.
	started := false
	for _, cmd := range root.Commands() {
		if runE := cmd.RunE; runE != nil {
			cmd.RunE = func(cmd *cobra.Command, args []string) error {
				started = true
				return runE(cmd, args)
			}
		}
	}
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return exitOK
	}
	if ctx.Err() != nil {
		return exitInterrupted
	}
	fmt.Fprintln(root.ErrOrStderr(), "rdmaconn:", printable(err.Error()))
	if !started || isUsageError(err) {
		fmt.Fprintf(root.ErrOrStderr(), "Run '%s --help' for usage.\n", cmd.CommandPath())
		return exitUsage
	}
	return exitFailure
}

// isUsageError reports whether err comes from a mistake on the command line.
func isUsageError(err error) bool {
	_, usage := errors.AsType[usageError](err)
	_, address := errors.AsType[*net.AddrError](err)
	return usage || address || errors.Is(err, os.ErrInvalid)
}

// version returns the version of the module that this command was built from.
func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

// A usageError is a mistake on the command line that the flag parser cannot detect.
type usageError string

func (e usageError) Error() string { return string(e) }
