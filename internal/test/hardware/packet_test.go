//go:build linux && (hardware || lab)

package hardware

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

const maxPacket = 64 << 10

func withDatagrams(t task) task {
	return func(ctx context.Context, e *end) error {
		if e.Network == "iwarp" {
			return notApplicable("iWARP has no datagrams")
		}
		return t(ctx, e)
	}
}

func echoPackets(policy conn.ConnectPolicy) task {
	return withDatagrams(func(ctx context.Context, e *end) error {
		lc := e.listenConfig()
		lc.Packet.Connect = policy
		c, err := lc.ListenPacket(ctx, e.Network, e.anyPort())
		if err != nil {
			return err
		}
		context.AfterFunc(ctx, func() { c.Close() })
		e.printf("%v", c.LocalAddr())
		for buf := make([]byte, maxPacket); ; {
			n, from, err := c.ReadFrom(buf)
			if err == nil {
				_, err = c.WriteTo(buf[:n], from)
			}
			if err != nil {
				return unlessCancelled(ctx, err)
			}
		}
	})
}

func sendPackets(policy conn.ConnectPolicy) task {
	return func(ctx context.Context, e *end) error {
		d := e.dialer()
		d.Packet.Connect = policy
		c, err := d.DialPacket(ctx, e.Network, e.target)
		if err != nil {
			return err
		}
		defer c.Close()
		context.AfterFunc(ctx, func() { c.Close() })
		peer, err := c.Resolve(ctx, c.RemoteAddr())
		if err != nil {
			return err
		}
		if connected := peer.Mode == conn.ConnectedMode; connected != (policy == conn.ConnectOrFail) {
			return fmt.Errorf("the peer is in %v mode", peer.Mode)
		}
		const count = 20
		for i := range count {
			size := 1 + (peer.MaxSize-1)*i/(count-1)
			if err := echoPacket(c, conntest.Bytes(byte(i), size)); err != nil {
				return fmt.Errorf("a message of %d bytes: %w", size, err)
			}
		}
		e.printf("%d echoes of 1 to %d bytes, %d sent again", count, peer.MaxSize, c.Stats().Sent-count)
		return nil
	}
}

// echoPacket allows for loss, and for late echoes of earlier, shorter messages.
func echoPacket(c *conn.PacketConn, message []byte) (err error) {
	const tries, timeout = 5, 2 * time.Second
	buf := make([]byte, maxPacket)
	for range tries {
		if _, err := c.Write(message); err != nil {
			return err
		}
		var n int
		err = c.SetReadDeadline(time.Now().Add(timeout))
		for err == nil && n < len(message) {
			n, err = c.Read(buf)
		}
		if err == nil {
			return compareBytes(message, buf[:n])
		} else if !errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
	}
	return err
}
