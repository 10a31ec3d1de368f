package main

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	dialing "github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// This file adds the contenders that reach only this host: shared memory and a Unix socket.

// unixFlag makes a server listen on a Unix socket too. bench passes it to the server that it starts.
const unixFlag = "unix-socket"

// A namedConn is a contender's connection.
type namedConn struct {
	name string
	net.Conn
}

// A benchComparison keeps the contenders of this file out of Results, in which scripts
// expect TCP and the report's provider, and nothing else.
type benchComparison struct {
	bench.Comparison
	SameHost []bench.Result `json:"same_host,omitempty"`
}

// splitSameHost returns c with its last n results moved to SameHost.
func splitSameHost(c bench.Comparison, n int) benchComparison {
	at := len(c.Results) - n
	split := benchComparison{c, c.Results[at:]}
	split.Results = c.Results[:at]
	return split
}

// wantsSameHost reports whether the flags leave room for more contenders. They do not if
// they name another network, or something else than a stream's latency and throughput.
func (b *benchCommand) wantsSameHost() bool {
	network := b.filter().Interconnect()
	return (network == dialing.AnyNetwork || network == "shm") && b.mode == "stream" && b.timeline == 0
}

// dialStreams returns the stream of the report's provider, which is not shared memory unless
// nothing else can be had. shared is a second stream, on shared memory, or nil.
func (b *benchCommand) dialStreams(
	ctx context.Context, cmd *cobra.Command, address string,
) (c, shared *conn.Conn, err error) {
	d, withoutLocal := b.benchDialer(), b.benchDialer()
	local := b.filter().Local(d.Providers)
	withoutLocal.Providers = slices.DeleteFunc(withoutLocal.Providers, func(p provider.Provider) bool {
		return local != nil && p.Network() == local.Network()
	})
	if local == nil || !b.wantsSameHost() {
		c, err = withoutLocal.DialStream(ctx, b.network, address)
		return c, nil, err
	}

	first, err := d.DialStream(ctx, b.network, address)
	if err != nil {
		return nil, nil, err
	}
	if first.Info().Network != local.Network() {
		b.explainNoSharedMemory(cmd, first.Info())
		return first, nil, nil
	}
	c, err = withoutLocal.DialStream(ctx, b.network, first.RemoteAddr().String())
	if err != nil {
		logf(cmd, "measuring no provider but shared memory: %v", err)
		return first, nil, nil
	}
	return c, first, nil
}

// explainNoSharedMemory says why a stream is not on shared memory, unless it goes to another host.
func (b *benchCommand) explainNoSharedMemory(cmd *cobra.Command, info conn.Info) {
	for _, other := range info.Others {
		if other.Provider.Network() == "shm" && !errors.Is(other.Err, verbs.ErrNotLocal) {
			b.report.NoSharedMemory = other.Err.Error()
			logf(cmd, "measuring without shared memory: %v", other.Err)
			return
		}
	}
}

// newUnixAddress returns an address that nobody can guess. On Linux it needs no file.
func newUnixAddress() string {
	name := "rdmaconn-" + rand.Text()
	if runtime.GOOS == "linux" {
		return "@" + name
	}
	return filepath.Join(os.TempDir(), name)
}

// dialUnix connects to the Unix socket of the server that bench has started. It returns nil
// if there is none.
func (b *benchCommand) dialUnix(ctx context.Context, cmd *cobra.Command) net.Conn {
	if b.unixAddress == "" {
		return nil
	}
	c, err := (&net.Dialer{Timeout: b.failureTimeout}).DialContext(ctx, "unix", b.unixAddress)
	if err != nil {
		logf(cmd, "measuring without a Unix socket: %v", err)
	}
	return c
}
