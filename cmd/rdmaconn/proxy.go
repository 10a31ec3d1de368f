package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/semaphore"

	"github.com/rdmaconn/rdmaconn/conn"
)

const maxProxied = 1 << 20

type proxyCommand struct {
	connFlags
	listen, fromTCP, toTCP string
	limit                  int64
	verbose                bool
}

func newProxy() *cobra.Command {
	var p proxyCommand
	cmd := &cobra.Command{
		Use:   "proxy {--from-tcp ADDRESS ADDRESS | --listen ADDRESS --to-tcp ADDRESS}",
		Short: "Carry TCP connections over RDMA, and back",
		Long: `proxy lets programs that speak only TCP talk over RDMA. Run one beside the
client, taking TCP and dialing RDMA, and one beside the server, taking RDMA and
dialing TCP. Either is left out if that program uses RDMA itself.

Each connection gets its own. The end of one direction is passed on while the
other carries on, and a failure is passed on as a reset. proxy runs until it is
interrupted, which resets the connections that are open. Whoever can reach its
listener can reach its target.`,
		Example: `  rdmaconn proxy --listen :7471 --to-tcp 127.0.0.1:6379
  rdmaconn proxy --from-tcp 127.0.0.1:6379 cache:7471`,
		Args: cobra.MaximumNArgs(1),
		RunE: p.run,
	}
	p.add(cmd)
	p.addListen(cmd, &p.listen)
	flags := cmd.Flags()
	flags.StringVar(&p.fromTCP, "from-tcp", "", "listen for TCP on `ADDRESS`")
	flags.StringVar(&p.toTCP, "to-tcp", "", "with --listen, the TCP `ADDRESS` to dial")
	flags.Int64Var(&p.limit, "max-connections", 4096, "connections to carry at once; more are reset")
	flags.BoolVarP(&p.verbose, "verbose", "v", false, "say what carries each connection, and why")
	return cmd
}

// A dialFunc connects to the proxy's target.
type dialFunc func(context.Context) (net.Conn, error)

func (p *proxyCommand) run(cmd *cobra.Command, args []string) error {
	toRDMA := p.fromTCP != "" && len(args) == 1 && p.listen == "" && p.toTCP == ""
	fromRDMA := p.fromTCP == "" && len(args) == 0 && p.listen != "" && p.toTCP != ""
	if !toRDMA && !fromRDMA {
		return usageError("give --from-tcp and an address to dial, or --listen and --to-tcp")
	}
	if p.limit < 1 || p.limit > maxProxied {
		return usageError(fmt.Sprintf("--max-connections is from 1 to %d", maxProxied))
	}
	target := p.toTCP
	if toRDMA {
		target = args[0]
	}
	if _, _, err := net.SplitHostPort(target); err != nil {
		return usageError(err.Error())
	}

	if toRDMA {
		l, err := new(net.ListenConfig).Listen(cmd.Context(), "tcp", p.fromTCP)
		if err != nil {
			return err
		}
		logf(cmd, "listening on %v", l.Addr())
		d := p.dialer()
		return p.serve(cmd, l, func(ctx context.Context) (net.Conn, error) { return d.DialContext(ctx, p.network, target) })
	}
	l, err := listen(cmd.Context(), p.listenConfig(), p.network, p.listen)
	if err != nil {
		return err
	}
	logListening(cmd, l, p.verbose)
	d := net.Dialer{Timeout: p.failureTimeout, Control: resetByDefault}
	return p.serve(cmd, l, func(ctx context.Context) (net.Conn, error) { return d.DialContext(ctx, "tcp", target) })
}

// serve accepts until the command is interrupted, which counts as success.
func (p *proxyCommand) serve(cmd *cobra.Command, l net.Listener, dial dialFunc) error {
	ctx := cmd.Context()
	defer closeOnCancel(ctx, l)()
	var forwarding sync.WaitGroup
	defer forwarding.Wait()
	slots := semaphore.NewWeighted(p.limit)
	for {
		client, err := l.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return nil
		case err != nil:
			// The process is out of descriptors or memory. Wait for connections to end.
			logf(cmd, "%v", err)
			time.Sleep(100 * time.Millisecond)
		case !slots.TryAcquire(1):
			logf(cmd, "client %v: refused, since --max-connections %d are open", client.RemoteAddr(), p.limit)
			reset(client)
		default:
			forwarding.Go(func() {
				defer slots.Release(1)
				err := p.forward(cmd, client, dial)
				if err != nil && ctx.Err() == nil {
					logf(cmd, "client %v: %v", client.RemoteAddr(), err)
				}
			})
		}
	}
}

// forward dials the target for one client, and copies between them until both directions end.
func (p *proxyCommand) forward(cmd *cobra.Command, client net.Conn, dial dialFunc) error {
	server, err := dial(cmd.Context())
	if err != nil {
		reset(client)
		return err
	}
	rdma, tcp := client, server
	if p.fromTCP != "" {
		rdma, tcp = server, client
	}
	if p.verbose {
		logConnected(cmd, rdma.(*conn.Conn))
	}
	socket := tcp.(*net.TCPConn)
	// Until the copy has succeeded, closing the socket sends a reset.
	_ = socket.SetLinger(0) // this fails only if the connection has failed
	err = copyBothWays(cmd.Context(), rdma.(*conn.Conn), socket, socket)
	if err == nil {
		err = socket.SetLinger(-1)
	}
	return errors.Join(err, socket.Close())
}

// resetByDefault makes a socket end with a reset, even if a cancelled dial or the
// process's death closes it.
func resetByDefault(_, _ string, raw syscall.RawConn) error {
	var setErr error
	err := raw.Control(func(fd uintptr) { setErr = noLinger(syscall.SetsockoptLinger, fd) })
	return errors.Join(err, setErr)
}

// noLinger sets SO_LINGER to zero. It is generic because the type of a descriptor in
// syscall.SetsockoptLinger differs between systems.
func noLinger[FD ~int | ~uintptr](set func(FD, int, int, *syscall.Linger) error, fd uintptr) error {
	return set(FD(fd), syscall.SOL_SOCKET, syscall.SO_LINGER, &syscall.Linger{Onoff: 1})
}

// reset closes c so that its peer gets an error, and not the end of the stream.
func reset(c net.Conn) {
	switch c := c.(type) {
	case *conn.Conn:
		c.Abort()
	case *net.TCPConn:
		_ = c.SetLinger(0) // this fails only if the connection has failed
		c.Close()
	}
}
