package stream

import (
	"io"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/internal/backend/softiwarp"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// placingPair returns the ends of a stream on a back end with direct placement.
func placingPair(t *testing.T) (client, server *Conn) {
	p := softiwarp.New(softiwarp.Config{})
	l, err := p.Listen(netip.MustParseAddrPort("127.0.0.1:0"), verbs.ListenConfig{Backlog: 1})
	require.NoError(t, err)
	defer l.Close()
	path, err := p.Route(t.Context(), verbs.Query{Remote: l.Addr()})
	require.NoError(t, err)
	g, ctx := errgroup.WithContext(t.Context())
	g.Go(func() (err error) {
		client, err = Dial(ctx, p, path, Config{})
		return err
	})
	req, err := l.Next(ctx)
	require.NoError(t, err)
	hello, err := ParseHello(req.Params().PrivateData)
	require.NoError(t, err)
	server, err = Accept(ctx, req, hello, Config{})
	require.NoError(t, err)
	require.NoError(t, g.Wait())
	t.Cleanup(client.Abort)
	t.Cleanup(server.Abort)
	return client, server
}

// A peer that writes to a buffer and then yields it, without claiming the bytes,
// leaves a blocked reader with a placement for memory that has been freed.
func TestYieldBehindAnUnclaimedWrite(t *testing.T) {
	client, server := placingPair(t)
	is := func(state func() bool) func() bool {
		return func() bool {
			server.driver.Lock()
			defer server.driver.Unlock()
			return state()
		}
	}
	var read int64
	var reading errgroup.Group
	reading.Go(func() (err error) {
		read, err = io.Copy(io.Discard, struct{ io.Reader }{server})
		return err
	})
	var written int64
	for !is(func() bool { return len(server.in.window.current.region.Buf) >= 256<<10 })() {
		n, err := client.Write(make([]byte, 1<<20))
		require.NoError(t, err)
		written += int64(n)
	}

	// The Ping makes the client learn of its buffers before the test holds its lock.
	_, err := client.Ping(t.Context())
	require.NoError(t, err)
	client.driver.Lock()
	require.Eventually(t, is(func() bool { return server.in.reclaiming }), time.Minute, time.Millisecond)
	if len(client.out.targets) > 0 {
		client.out.queue.addData([]byte("x"), 0, client.out.targets[0])
	}
	client.out.queue.addWord(opControl | word(controlYield))
	err = client.qp.PostSend(client.out.queue.seal())
	client.out.queue.reset()
	require.NoError(t, err)
	require.Eventually(t, is(func() bool { return !server.in.reclaiming }), time.Minute, time.Millisecond)
	client.driver.Unlock()

	client.Abort()
	require.Error(t, reading.Wait())
	require.Equal(t, written, read)
}
