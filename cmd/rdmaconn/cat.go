package main

import (
	"context"
	"errors"
	"net"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/conn"
)

type catCommand struct {
	connFlags
	listen  string
	verbose bool
}

func newCat() *cobra.Command {
	var c catCommand
	cmd := &cobra.Command{
		Use:   "cat {ADDRESS | --listen ADDRESS}",
		Short: "Join standard input and output to a connection, like netcat",
		Long: `cat joins standard input and output to one connection, like netcat.

The end of the input is passed on as the end of the stream. cat succeeds when
both directions have ended and all that it sent has arrived. Input from a
terminal is not waited for once the peer has finished.

With --plain-tcp or --upgrade, cat says on standard error if the connection is
plain, upgraded or not upgraded, and why.`,
		Example: `  rdmaconn cat --listen :7471 >copy.tar
  rdmaconn cat storage:7471 <data.tar
  rdmaconn cat --survive port storage:7471 <data.tar
  rdmaconn cat --plain-tcp --upgrade storage:7471 <data.tar`,
		Args: cobra.MaximumNArgs(1),
		RunE: c.run,
	}
	c.add(cmd)
	c.addListen(cmd, &c.listen)
	cmd.Flags().BoolVarP(&c.verbose, "verbose", "v", false,
		"say what carries the connection and why, and when a path changes")
	return cmd
}

func (c *catCommand) run(cmd *cobra.Command, args []string) error {
	if (len(args) == 0) == (c.listen == "") {
		return usageError("give either an address to dial or --listen")
	}
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	peer, err := c.connect(ctx, cmd, args)
	if err != nil {
		return err
	}
	if c.verbose {
		logConnected(cmd, peer)
	} else {
		kindOf(peer.Info()).log(cmd)
	}
	return copyBothWays(ctx, peer, cmd.InOrStdin(), cmd.OutOrStdout())
}

// connect dials the address in args or, without one, accepts a single connection.
func (c *catCommand) connect(ctx context.Context, cmd *cobra.Command, args []string) (*conn.Conn, error) {
	var trace *conn.Trace
	if c.verbose {
		trace = &conn.Trace{PathChanged: func(e conn.PathEvent) { logPathEvent(cmd, e) }}
	}
	if len(args) > 0 {
		d := c.dialer()
		d.Trace = trace
		return d.DialStream(ctx, c.network, args[0])
	}
	lc := c.listenConfig()
	lc.Trace = trace
	l, err := lc.ListenStream(ctx, c.network, c.listen)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { l.Close() })
	logListening(cmd, l, c.verbose)
	accepted, err := l.Accept()
	if err != nil {
		l.Close()
		return nil, err
	}
	peer := accepted.(*conn.Conn)
	if peer.Info().Paths == nil {
		return peer, l.Close()
	}
	// The listener stays open, because a lost path reconnects through it.
	go abortAccepted(l)
	return peer, nil
}

// abortAccepted aborts each connection that l accepts, until l is closed.
func abortAccepted(l *conn.Listener) {
	for {
		other, err := l.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil {
			other.(*conn.Conn).Abort()
		}
	}
}

func logPathEvent(cmd *cobra.Command, e conn.PathEvent) {
	line := describePath(e.Index, e.Paths[e.Index])
	if !e.Redundant {
		line += "; no redundancy"
	}
	logf(cmd, "%s", line)
}
