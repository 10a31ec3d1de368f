package main

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/doctor"
)

type doctorCommand struct {
	timeout   time.Duration
	sharedDir sharedDir
	json      bool
}

type doctorReport struct {
	Findings []doctor.Finding `json:"findings"`
}

func newDoctor() *cobra.Command {
	var d doctorCommand
	cmd := &cobra.Command{
		Use:   "doctor [ADDRESS]",
		Short: "Find what keeps this host from RDMA, and say what to do",
		Long: `doctor opens each device, and on each of its interfaces it listens, makes a queue
pair and registers memory. It checks the build, the libraries, the device nodes,
the process's limits, addresses, MTUs, socket buffers, iwpmd and UDP port 4791.
It opens a stream to itself over shared memory. Given a listener's address, it
also times a round trip through each provider.

It changes nothing, and the listener's application sees no connection. It exits
with 1 if no adapter that is there can be used, or if nothing reaches the peer.
Run it as the user, and in the container, that will run your program.`,
		Example: `  rdmaconn doctor
  rdmaconn doctor --json storage:7471`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              d.run,
	}
	cmd.Flags().DurationVar(&d.timeout, "timeout", 2*time.Second, "how long the peer may take to answer")
	d.sharedDir.add(cmd)
	cmd.Flags().BoolVar(&d.json, "json", false, "print the findings as JSON")
	return cmd
}

func (d *doctorCommand) run(cmd *cobra.Command, args []string) error {
	if d.timeout < 10*time.Millisecond || d.timeout > time.Minute {
		return usageError("--timeout is from 10ms to 1m")
	}
	findings := append(doctor.Look().Examine(), doctor.SharedMemory(cmd.Context(), d.sharedDir.provider()))
	providers := d.sharedDir.apply(conn.SystemProviders())
	for _, address := range args {
		if _, _, err := net.SplitHostPort(address); err != nil {
			return usageError(err.Error() + "; give a listener's address, such as storage:7471")
		}
		findings = append(findings, doctor.Peer(cmd.Context(), providers, address, d.timeout)...)
	}
	err := cmd.Context().Err()
	switch {
	case err != nil:
	case d.json:
		err = writeJSON(cmd.OutOrStdout(), doctorReport{findings})
	default:
		_, err = fmt.Fprint(cmd.OutOrStdout(), printable(describeFindings(findings)))
	}
	if err == nil && slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Status == doctor.Failure }) {
		err = errors.New("some checks failed")
	}
	return err
}

func describeFindings(findings []doctor.Finding) string {
	var b strings.Builder
	for _, f := range findings {
		fmt.Fprintf(&b, "%-8s %s: %s\n", f.Status, strings.TrimSpace(f.Check+" "+f.Subject), f.Detail)
		if f.Remedy != "" {
			fmt.Fprintf(&b, "%8s -> %s\n", "", f.Remedy)
		}
	}
	return b.String()
}
