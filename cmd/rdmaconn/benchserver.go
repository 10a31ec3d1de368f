package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// attachedFlag makes a server exit when its standard input ends. bench passes it to the
// server that it starts, so that the server cannot outlive it.
const attachedFlag = "attached"

// serve listens until the command is interrupted, which counts as success.
func (b *benchCommand) serve(cmd *cobra.Command) error {
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	lc := b.listenConfig()
	lc.Providers = b.providers(b.softwareRoCE || b.filter().Interconnect() == "roce")
	lc.BusyPoll = b.busyPoll
	l, err := lc.ListenStream(ctx, b.network, b.listen)
	if err != nil {
		return err
	}
	defer l.Close()
	endpoints, err := lc.ListenEndpoint(ctx, b.network, withPort(l.Addr(), 0))
	if err != nil {
		return err
	}
	defer endpoints.Close()
	tcpConfig := net.ListenConfig{Control: bench.UseCongestionControl(b.congestion)}
	// Go's listeners default to Multipath TCP, and the baseline is plain TCP.
	tcpConfig.SetMultipathTCP(false)
	tcp, err := tcpConfig.Listen(ctx, "tcp", withPort(l.Addr(), 0))
	if err != nil {
		return err
	}
	listeners := []net.Listener{l, tcp}
	if b.unixAddress != "" {
		// If this fails, the client says so and carries on.
		if unix, err := net.Listen("unix", b.unixAddress); err == nil {
			defer unix.Close() // which removes its file
			listeners = append(listeners, unix)
		}
	}
	logListening(cmd, l, false)
	if b.attached {
		go func() {
			_, _ = io.Copy(io.Discard, cmd.InOrStdin()) // an error ends the input too
			cancel()
		}()
	}

	node := lazyNode{listen: func() (*transfer.Node, error) { return b.listenAsOwner(ctx, l.Addr(), lc.Providers) }}
	defer node.close()
	server := bench.Server{
		Node:   node.get,
		Ports:  bench.Ports{TCP: portOf(tcp.Addr()), Endpoint: portOf(endpoints.Addr())},
		Failed: func(client net.Addr, err error) { logf(cmd, "client %v: %v", client, err) },
	}
	g, serveCtx := errgroup.WithContext(ctx)
	for _, l := range listeners {
		g.Go(func() error { return server.Serve(serveCtx, l) })
	}
	g.Go(func() error { return server.ServeEndpoints(serveCtx, endpoints) })
	err = g.Wait()
	if ctx.Err() == nil {
		return err
	}
	return nil
}

// startServer runs this command again, listening on loopback.
func (b *benchCommand) startServer(cmd *cobra.Command) (address string, stop func(), err error) {
	self, err := os.Executable()
	if err != nil { // a minimal container may have no /proc
		self = os.Args[0]
	}
	host := "127.0.0.1"
	switch filter := b.filter(); {
	case filter.Family() == verbs.IPv6:
		host = "[::1]"
	case filter.Interconnect() == "roce":
		// Software RoCE binds UDP port 4791, which another program may need on 127.0.0.1.
		host = udplink.RandomLoopback().String()
	}
	args := []string{cmd.Name(), "--listen", host + ":0", "--" + attachedFlag}
	cmd.Flags().Visit(func(f *pflag.Flag) {
		if !isDialOnly(f) {
			args = append(args, "--"+f.Name+"="+f.Value.String())
		}
	})
	if b.wantsSameHost() {
		b.unixAddress = newUnixAddress()
		args = append(args, "--"+unixFlag+"="+b.unixAddress)
	}

	server := exec.Command(self, args...)
	server.Stdout = io.Discard // nil would open /dev/null, which a minimal container may lack
	stdin, err := server.StdinPipe()
	if err != nil {
		return "", nil, err
	}
	stderr, err := server.StderrPipe()
	if err != nil {
		return "", nil, err
	}
	if err := server.Start(); err != nil {
		return "", nil, err
	}
	stop = func() {
		stdin.Close()
		_, _ = io.Copy(io.Discard, stderr) // so that the server cannot block on writing
		_ = server.Wait()                  // any failure has already shown up in the client
	}
	line, _ := bufio.NewReader(stderr).ReadString('\n')
	address, listening := strings.CutPrefix(strings.TrimSpace(line), "listening on ")
	if !listening {
		stop()
		return "", nil, fmt.Errorf("the server did not start: %s", strings.TrimPrefix(address, "rdmaconn: "))
	}
	return address, stop, nil
}
