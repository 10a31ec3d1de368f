//go:build lab

package plain_test

import (
	"io"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// TestLabDeadAndSlowPeers has Linux's TCP on simulated links, all at once.
func TestLabDeadAndSlowPeers(t *testing.T) {
	if !lab.Isolate(t) {
		return
	}
	const timeout = 3 * time.Second
	pairOn := func(link *lab.Link) (client, server *conn.Conn) {
		s := plainSetup()
		s.Address = netip.AddrPortFrom(link.Far, 0).String()
		s.Dialer.Source, s.Dialer.FailureTimeout = link.Near, timeout
		return s.Pair(t)
	}
	near := lab.Shape{RoundTrip: 2 * time.Millisecond}
	dead, good, flaky, slow := lab.NewLink(t, near), lab.NewLink(t, near), lab.NewLink(t, near), lab.NewLink(t, near)
	idle, _ := pairOn(dead)
	asking, askingPeer := pairOn(dead)
	streaming, _ := pairOn(dead)
	flushing, _ := pairOn(dead)
	write(t, askingPeer, []byte("early"))
	require.NoError(t, askingPeer.Flush(t.Context()))

	// These peers live: one does not read, one has an outage, and one is behind a full queue.
	data := conntest.Bytes(1, 8<<20)
	var writers errgroup.Group
	send := func(c *conn.Conn, data []byte) {
		writers.Go(func() error {
			defer c.Close()
			_, err := c.Write(data)
			return err
		})
	}
	toPaused, paused := pairOn(good)
	toFlaky, afterOutage := pairOn(flaky)
	toSlow, congested := pairOn(slow)
	slow.Set(lab.Shape{RoundTrip: 200 * time.Millisecond, BitsPerSecond: 200e3})
	time.AfterFunc(timeout/3, flaky.Cut())
	send(toPaused, data)
	send(toFlaky, data[:1<<20])
	send(toSlow, data[:1<<20])

	dead.Cut()
	cut := time.Now()
	var losses errgroup.Group
	requireLost := func(what string, call func() error) {
		losses.Go(func() error {
			err := call()
			took := time.Since(cut)
			t.Logf("%s: after %v: %v", what, took.Round(time.Millisecond), err)
			assert.ErrorIs(t, err, conn.ErrPeerLost, what)
			assert.False(t, err.(interface{ Timeout() bool }).Timeout(), what)
			assert.Less(t, took, timeout*3/2, what)
			return nil
		})
	}
	requireLost("idle", func() error {
		_, err := idle.Read(make([]byte, 1))
		return err
	})
	write(t, asking, []byte("?"))
	requireLost("waiting for an answer", func() error {
		got, err := io.ReadAll(asking)
		assert.Equal(t, "early", string(got))
		return err
	})
	requireLost("writing", func() error {
		_, err := streaming.Write(data)
		return err
	})
	write(t, flushing, []byte("?"))
	requireLost("flushing", func() error { return flushing.Flush(t.Context()) })
	require.NoError(t, losses.Wait())

	time.Sleep(time.Until(cut.Add(timeout * 3 / 2)))
	slow.Set(near)
	conntest.RequireStream(t, paused, data)
	for _, server := range []*conn.Conn{afterOutage, congested} {
		conntest.RequireStream(t, server, data[:1<<20])
	}
	require.NoError(t, writers.Wait())
}
