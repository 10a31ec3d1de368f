package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/conn"
)

const (
	maxProxied = 1 << 20
	// defaultDrainTimeout leaves room for a preStop hook within the 30 s that Kubernetes
	// gives a pod to stop.
	defaultDrainTimeout = 20 * time.Second
)

type proxyCommand struct {
	connFlags
	listen, fromTCP, toTCP string
	debugListen            string
	limit                  int64
	drainTimeout           time.Duration
	verbose                bool

	// loggedKinds has a key for each streamKind that has been printed.
	loggedKinds sync.Map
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
other carries on, and a failure is passed on as a reset. Whoever can reach the
listener can reach the target.

On SIGTERM proxy drains: it takes no new connections, and carries on with those
that are open or queued. It exits with 0 once they have all ended. After
--drain-timeout it resets those that are left and exits with 1, and at a second
signal it does so at once and exits with 130. SIGINT alone resets them at once,
and proxy exits with 0.

--plain-tcp and --upgrade apply to the RDMA side. proxy reports the first
connection that is plain, upgraded or not upgraded, and with --verbose each one.`,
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
	flags.DurationVar(&p.drainTimeout, "drain-timeout", defaultDrainTimeout,
		"how long connections may go on after SIGTERM; 0 makes SIGTERM act as SIGINT")
	flags.StringVar(&p.debugListen, "debug-listen", "", "list the connections over HTTP at `ADDRESS`, under "+debugPath)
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
	if p.drainTimeout < 0 {
		return usageError("--drain-timeout must not be negative")
	}
	target := p.toTCP
	if toRDMA {
		target = args[0]
	}
	if _, _, err := net.SplitHostPort(target); err != nil {
		return usageError(err.Error())
	}

	if p.debugListen != "" {
		stop, err := serveDebugPage(cmd, p.debugListen)
		if err != nil {
			return err
		}
		defer stop()
	}
	server := &proxyServer{cmd: cmd, limit: p.limit, drainTimeout: p.drainTimeout}
	if p.drainTimeout > 0 {
		server.drainRequested = notifyDrain(cmd.Context())
	}
	var err error
	server.listener, err = p.openListener(cmd)
	if err != nil {
		return err
	}
	dial := p.dialTarget(target)
	server.forward = func(ctx context.Context, client net.Conn) error { return p.forward(ctx, cmd, client, dial) }
	return server.run()
}

// openListener listens for the proxy's clients.
func (p *proxyCommand) openListener(cmd *cobra.Command) (drainListener, error) {
	if p.fromTCP != "" {
		l, err := new(net.ListenConfig).Listen(cmd.Context(), "tcp", p.fromTCP)
		if err != nil {
			return nil, err
		}
		logf(cmd, "listening on %v", l.Addr())
		return &tcpListener{TCPListener: l.(*net.TCPListener)}, nil
	}
	l, err := p.listenConfig().ListenStream(cmd.Context(), p.network, p.listen)
	if err != nil {
		return nil, err
	}
	logListening(cmd, l, p.verbose)
	return l, nil
}

// dialTarget returns the function that connects to target.
func (p *proxyCommand) dialTarget(target string) dialFunc {
	if p.fromTCP != "" {
		d := p.dialer()
		return func(ctx context.Context) (net.Conn, error) { return d.DialContext(ctx, p.network, target) }
	}
	d := net.Dialer{Timeout: p.failureTimeout, Control: resetByDefault}
	return func(ctx context.Context) (net.Conn, error) { return d.DialContext(ctx, "tcp", target) }
}

// forward dials the target for one client, and copies between them until both directions end.
func (p *proxyCommand) forward(ctx context.Context, cmd *cobra.Command, client net.Conn, dial dialFunc) error {
	server, err := dial(ctx)
	if err != nil {
		reset(client)
		return err
	}
	rdma, tcp := client, server
	if p.fromTCP != "" {
		rdma, tcp = server, client
	}
	p.logConnection(cmd, rdma.(*conn.Conn))
	socket := tcp.(*net.TCPConn)
	// Until the copy has succeeded, closing the socket sends a reset.
	_ = socket.SetLinger(0) // this fails only if the connection has failed
	err = copyBothWays(ctx, rdma.(*conn.Conn), socket, socket)
	if err == nil {
		err = socket.SetLinger(-1)
	}
	return errors.Join(err, socket.Close())
}

// logConnection describes c if the proxy is verbose, or c is the first of its kind.
func (p *proxyCommand) logConnection(cmd *cobra.Command, c *conn.Conn) {
	if p.verbose {
		logConnected(cmd, c)
		return
	}
	kind := kindOf(c.Info())
	if _, logged := p.loggedKinds.LoadOrStore(kind.Kind, true); !logged && kind.Kind != kindRDMA {
		logf(cmd, "first connection that is %s", kind.describe())
	}
}
