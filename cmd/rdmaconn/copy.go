package main

import (
	"context"
	"errors"
	"io"
	"net"
	"syscall"

	"github.com/rdmaconn/rdmaconn/conn"
)

// closeOnCancel closes c when ctx ends, or when the returned function is called.
func closeOnCancel(ctx context.Context, c io.Closer) func() {
	stop := context.AfterFunc(ctx, func() { c.Close() })
	return func() {
		stop()
		c.Close()
	}
}

// copyBothWays copies in to peer and peer to out, and passes on the end of each. After a
// failure it aborts the stream, so that the peer cannot mistake partial data for all of it.
func copyBothWays(ctx context.Context, peer *conn.Conn, in io.Reader, out io.Writer) error {
	allowOrderlyEnd := resetOnDeath(peer)
	sent, received := make(chan error, 1), make(chan error, 1)
	go func() {
		_, err := peer.ReadFrom(in)
		if err == nil {
			err = peer.CloseWrite()
		}
		sent <- err
	}()
	go func() {
		_, err := peer.WriteTo(out)
		if socket, ok := out.(*net.TCPConn); ok && err == nil {
			err = socket.CloseWrite()
		}
		received <- err
	}()

	var brokenPipe error
	for sent != nil || received != nil {
		var err error
		select {
		case err = <-sent:
			sent = nil
			if errors.Is(err, syscall.EPIPE) {
				// The peer has closed, but what it sent before that must still be copied.
				brokenPipe = err
				err = nil
			}
		case err = <-received:
			received = nil
			if isTerminal(in) {
				sent = nil // do not wait for a person to end the input
			}
		case <-ctx.Done():
			err = ctx.Err()
		}
		if err != nil {
			peer.Abort()
			return err
		}
	}
	// Close waits for as long as the peer keeps taking data.
	defer context.AfterFunc(ctx, peer.Abort)()
	return errors.Join(brokenPipe, allowOrderlyEnd(), peer.Close())
}
