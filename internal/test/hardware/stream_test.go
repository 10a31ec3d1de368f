//go:build linux && (hardware || lab)

package hardware

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The seeds of what each end sends.
const dialerSeed, listenerSeed = 1, 2

// compareBytes returns an error that says how got differs from want, or nil.
func compareBytes(want, got []byte) error {
	if bytes.Equal(want, got) {
		return nil
	}
	at := 0
	for at < min(len(want), len(got)) && want[at] == got[at] {
		at++
	}
	return fmt.Errorf("wrong data from byte %d: got %d bytes with CRC %08x, want %d with %08x",
		at, len(got), crc32.ChecksumIEEE(got), len(want), crc32.ChecksumIEEE(want))
}

// listen opens a listener that closes when ctx ends, and prints its address.
func (e *end) listen(ctx context.Context, lc *conn.ListenConfig) (net.Listener, error) {
	l, err := lc.Listen(ctx, e.Network, e.anyPort())
	if err == nil {
		context.AfterFunc(ctx, func() { l.Close() })
		e.printf("%v", l.Addr())
	}
	return l, err
}

// abortWithContext aborts a new stream when ctx, which is its task's, ends.
func abortWithContext(ctx context.Context, c net.Conn, err error) (*conn.Conn, error) {
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, c.(*conn.Conn).Abort)
	return c.(*conn.Conn), nil
}

func accept(ctx context.Context, l net.Listener) (*conn.Conn, error) {
	c, err := l.Accept()
	return abortWithContext(ctx, c, err)
}

func (e *end) acceptOne(ctx context.Context) (*conn.Conn, error) {
	l, err := e.listen(ctx, e.listenConfig())
	if err != nil {
		return nil, err
	}
	return accept(ctx, l)
}

func (e *end) dial(ctx context.Context, d *conn.Dialer) (*conn.Conn, error) {
	c, err := d.DialContext(ctx, e.Network, e.target)
	return abortWithContext(ctx, c, err)
}

// serveEach serves one stream after another until ctx ends. The dialer checks the results.
func (e *end) serveEach(ctx context.Context, serve func(*conn.Conn)) error {
	l, err := e.listen(ctx, e.listenConfig())
	for err == nil {
		var c *conn.Conn
		if c, err = accept(ctx, l); err == nil {
			serve(c)
			c.Close()
		}
	}
	return unlessCancelled(ctx, err)
}

func unlessCancelled(ctx context.Context, err error) error {
	if ctx.Err() == context.Canceled {
		return nil
	}
	return err
}

// exchangeBytes sends ours and receives theirs at once, each to its end, and closes c.
func exchangeBytes(c *conn.Conn, ours, theirs []byte) error {
	var sending errgroup.Group
	sending.Go(func() error {
		if err := conntest.WriteInPieces(c, ours, 1<<20); err != nil {
			return err
		}
		return c.CloseWrite()
	})
	got, err := io.ReadAll(c)
	if err == nil {
		err = compareBytes(theirs, got)
	}
	if err != nil {
		c.Abort()
		return err
	}
	return errors.Join(sending.Wait(), c.Close())
}

func (e *end) streamSize() int {
	if e.Quick {
		return 1 << 20
	}
	return 32 << 20
}

func acceptStream(ctx context.Context, e *end) error {
	c, err := e.acceptOne(ctx)
	if err != nil {
		return err
	}
	return exchangeBytes(c, conntest.Bytes(listenerSeed, e.streamSize()), conntest.Bytes(dialerSeed, e.streamSize()))
}

func dialStream(ctx context.Context, e *end) error {
	ours, theirs := conntest.Bytes(dialerSeed, e.streamSize()), conntest.Bytes(listenerSeed, e.streamSize())
	c, err := e.dial(ctx, e.dialer())
	if err != nil {
		return err
	}
	info := c.Info()
	if err := exchangeBytes(c, ours, theirs); err != nil {
		return err
	}
	e.printf("%s each way on %s/%s, CRC %08x", bench.SizeName(len(ours)), info.Network, info.Backend, crc32.ChecksumIEEE(theirs))
	for _, sentence := range info.Unapplied {
		e.printf("%s", sentence)
	}
	return nil
}

func echo(c *conn.Conn) error {
	// Hiding ReadFrom and WriteTo keeps this to plain Read and Write.
	_, err := io.Copy(struct{ io.Writer }{c}, struct{ io.Reader }{c})
	return err
}

func echoStreams(ctx context.Context, e *end) error {
	return e.serveEach(ctx, func(c *conn.Conn) {
		if echo(c) != nil {
			c.Abort()
		}
	})
}

// reportClasses tells each dialer the DSCP that its request came with.
func reportClasses(ctx context.Context, e *end) error {
	return e.serveEach(ctx, func(c *conn.Conn) { _, _ = c.Write([]byte{c.Info().Class.DSCP()}) })
}

var classes = []qos.Class{qos.LowLatency, qos.Bulk, qos.Background}

func dialClasses(ctx context.Context, e *end) error {
	var seen []string
	for _, class := range classes {
		d := e.dialer()
		d.Class = class
		c, err := e.dial(ctx, d)
		if err != nil {
			return fmt.Errorf("%v: %w", class, err)
		}
		info := c.Info()
		dscp, err := io.ReadAll(c)
		err = errors.Join(err, c.Close())
		switch {
		case err != nil:
			return fmt.Errorf("%v: %w", class, err)
		case !info.ClassApplied:
			return notApplicable(strings.Join(info.Unapplied, "; "))
		case info.Path.InfiniBand != nil:
			seen = append(seen, fmt.Sprintf("%v: SL %d", class, info.Path.InfiniBand.ServiceLevel))
		case e.Network != "roce": // only RoCE's request names the DSCP
			seen = append(seen, fmt.Sprintf("%v: accepted", class))
		case !bytes.Equal(dscp, []byte{class.DSCP()}):
			return fmt.Errorf("%v is DSCP %d, and the listener saw %v", class, class.DSCP(), dscp)
		default:
			seen = append(seen, fmt.Sprintf("%v: DSCP %d", class, dscp[0]))
		}
	}
	e.printf("%s", strings.Join(seen, ", "))
	return nil
}
