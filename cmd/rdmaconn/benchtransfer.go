package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// transferMode is the value of --mode that measures package transfer.
const transferMode = "transfer"

// transferCallers keeps the rails busy while one transfer is being reported to the server.
const transferCallers = 2

// refuseForTransfers refuses the flags for which a transfer.Config has no setting.
func refuseForTransfers(cmd *cobra.Command) error {
	for _, name := range []string{"busy-poll", "source", "also", "flow-labels", "probe-timeout", "service-rate"} {
		if cmd.Flags().Changed(name) {
			return usageError(fmt.Sprintf("--%s does not apply to --mode %s", name, transferMode))
		}
	}
	return nil
}

// listenNode returns a node on a random port of host, with the flags applied.
func (b *benchCommand) listenNode(
	ctx context.Context, host net.Addr, providers []provider.Provider,
) (*transfer.Node, error) {
	need := b.paths.need
	need.Class = cmp.Or(need.Class, b.class)
	return transfer.Listen(ctx, b.network, withPort(host, 0), transfer.Config{
		Providers:      b.among(providers),
		Need:           need,
		Labels:         b.paths.config.Labels,
		Figures:        b.paths.config.Figures,
		Advertise:      b.paths.advertise.Only,
		FailureTimeout: b.failureTimeout,
	})
}

func (b *benchCommand) listenAsOwner(
	ctx context.Context, host net.Addr, providers []provider.Provider,
) (*transfer.Node, error) {
	if b.paths.advertise.Off {
		return nil, errors.New("a ticket has the server's addresses, which --advertise none withholds")
	}
	return b.listenNode(ctx, host, providers)
}

// A lazyNode listens when the first client wants a transfer, so that other servers open no port for it.
type lazyNode struct {
	listen func() (*transfer.Node, error)

	mu   sync.Mutex
	node *transfer.Node
}

func (l *lazyNode) get() (_ *transfer.Node, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.node == nil {
		l.node, err = l.listen()
	}
	return l.node, err
}

func (l *lazyNode) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.node != nil {
		l.node.Close()
	}
}

// measureTransfers compares transfers with tcp, which may be nil. The tickets come over c.
func (b *benchCommand) measureTransfers(ctx context.Context, cmd *cobra.Command, c *conn.Conn, tcp net.Conn) error {
	info := c.Info()
	// A node listens on all of its providers, and software RoCE would deny its port to other processes.
	providers := b.providers(info.Network == "roce" && info.Backend == provider.Software)
	if info.Network != "shm" {
		providers = slices.DeleteFunc(providers, func(p provider.Provider) bool { return p.Network() == "shm" })
	}
	node, err := b.listenNode(ctx, c.LocalAddr(), providers)
	if err != nil {
		return err
	}
	defer node.Close()
	transfers, err := bench.NewTransfers(ctx, node, c)
	if err != nil {
		return err
	}
	measurements, err := b.transferMeasurements(transfers, tcp)
	if err != nil {
		return err
	}
	err = b.compare(ctx, cmd, measurements)
	b.report.Rails = shareRails(node.Stats().Rails)
	if err != nil || b.json {
		return err
	}
	return writeRailShares(cmd.OutOrStdout(), b.report.Rails)
}

func (b *benchCommand) transferMeasurements(transfers *bench.Transfers, tcp net.Conn) ([]bench.Measurement, error) {
	sizes := []int{b.size}
	if b.size == 0 {
		sizes = []int{16 << 10, 1 << 20}
	}
	var all []bench.Measurement
	for _, size := range sizes {
		pages, err := transfers.Lease(size)
		if err != nil {
			return nil, err
		}
		for _, op := range []conn.Op{conn.OpWrite, conn.OpRead} {
			rdma := bench.Contender{Name: transferMode, Test: pages.Test(op, transferCallers)}
			all = append(all, versusTCP(op.String()+" pages", size, tcp, bench.Bulk, rdma))
		}
	}
	return all, nil
}

// A railShare is what one rail has carried in the whole run.
type railShare struct {
	Path         string             `json:"path"`
	State        transfer.RailState `json:"state"`
	BytesWritten int64              `json:"bytes_written"`
	BytesRead    int64              `json:"bytes_read"`
	BytesResent  int64              `json:"bytes_resent"`
	// Share is the rail's part of all the bytes, from 0 to 1.
	Share float64 `json:"share"`
	Error string  `json:"error,omitempty"`
}

func shareRails(rails []transfer.Rail) (shares []railShare) {
	var total int64
	for _, r := range rails {
		total += r.BytesWritten + r.BytesRead
	}
	for _, r := range rails {
		share := railShare{
			Path:         r.Path.String(),
			State:        r.State,
			BytesWritten: r.BytesWritten,
			BytesRead:    r.BytesRead,
			BytesResent:  r.BytesResent,
			Share:        float64(r.BytesWritten+r.BytesRead) / float64(max(total, 1)),
		}
		if r.Err != nil {
			share.Error = r.Err.Error()
		}
		shares = append(shares, share)
	}
	return shares
}

func writeRailShares(w io.Writer, shares []railShare) error {
	table := tabwriter.NewWriter(w, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "\nrails\tshare\tGB written\tGB read\tGB resent\tstate")
	for _, r := range shares {
		state := string(r.State)
		if r.Error != "" {
			state += ": " + printable(r.Error)
		}
		fmt.Fprintf(table, "  %s\t%.0f%%\t%.3f\t%.3f\t%.3f\t%s\n", r.Path, 100*r.Share,
			float64(r.BytesWritten)/1e9, float64(r.BytesRead)/1e9, float64(r.BytesResent)/1e9, state)
	}
	return table.Flush()
}
