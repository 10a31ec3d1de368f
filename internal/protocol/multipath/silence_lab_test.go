//go:build lab

package multipath_test

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

var crowd = flag.Int("crowd", 50, "number of connections in TestLabCongestedLinks")

// overLinks runs test in a namespace of its own for each software back end, with a
// path over each of two links.
func overLinks(t *testing.T, shape lab.Shape, test func(*testing.T, conntest.Setup, [2]*lab.Link)) {
	for name, p := range map[string]provider.Provider{"iwarp": iwarp.Software(iwarp.Config{}), "roce": roce.Software(roce.Config{})} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if !lab.Isolate(t, lab.Env("CROWD", *crowd)) {
				return
			}
			links := [2]*lab.Link{lab.NewLink(t, shape), lab.NewLink(t, shape)}
			test(t, conntest.Setup{
				Network: "rdma", Address: "0.0.0.0:0",
				Listen: conn.ListenConfig{Providers: []provider.Provider{p}},
				Dialer: conn.Dialer{Paths: planOver(conn.PathPlan{}, route{p, links[0].Far}, route{p, links[1].Far})},
			}, links)
		})
	}
}

// redundantPair returns a connection once both of its paths have joined.
func redundantPair(t *testing.T, s conntest.Setup, l *conn.Listener) (client, server *conn.Conn) {
	client, server = s.Dial(t, l), conntest.Accept(t, l)
	require.Eventually(t, func() bool { return client.Info().Redundant }, time.Minute, time.Millisecond)
	return client, server
}

// writeAndClose checks that data arrives with its end, and returns the longest wait for any.
func writeAndClose(t *testing.T, client, server *conn.Conn, data []byte) time.Duration {
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() {
		_, err := client.Write(data)
		assert.NoError(t, err)
		assert.NoError(t, client.Close())
	})
	reader := &gapReader{Reader: server}
	got, err := io.ReadAll(reader)
	assert.NoError(t, err)
	assert.True(t, bytes.Equal(data, got), "read %d bytes, which differ from the %d written", len(got), len(data))
	return reader.longest
}

func logCounters(t *testing.T, start time.Time, conns ...*conn.Conn) conn.PathInfo {
	sum := total(conns...)
	t.Logf("%v, %d suspicions, %d rejoins, %d bytes sent again", time.Since(start), sum.Suspicions, sum.Rejoins, sum.BytesResent)
	return sum
}

func TestLabLinksSlowDown(t *testing.T) {
	t.Parallel()
	overLinks(t, lab.Shape{RoundTrip: 2 * time.Millisecond}, func(t *testing.T, s conntest.Setup, links [2]*lab.Link) {
		client, server := redundantPair(t, s, s.Listener(t))
		transfer(t, client, server, 4<<20, 1<<20)
		for _, link := range links {
			link.Set(lab.Shape{RoundTrip: 2 * time.Millisecond, BitsPerSecond: 400e3})
		}
		start := time.Now()
		t.Log("the longest wait for data:", writeAndClose(t, client, server, conntest.Bytes(1, 200_000)))
		require.LessOrEqual(t, logCounters(t, start, client, server).Rejoins, 4, "at most one for each path and end")
	})
}

func TestLabDistantAndLossyLinks(t *testing.T) {
	t.Parallel()
	shape := lab.Shape{RoundTrip: 300 * time.Millisecond}
	overLinks(t, shape, func(t *testing.T, s conntest.Setup, links [2]*lab.Link) {
		client, server := redundantPair(t, s, s.Listener(t))
		for _, link := range links {
			link.Set(lab.Shape{RoundTrip: shape.RoundTrip, LossPercent: 5})
		}
		start := time.Now()
		writeAndClose(t, client, server, conntest.Bytes(2, 100_000))
		logCounters(t, start, client, server)
	})
}

func TestLabCongestedLinks(t *testing.T) {
	t.Parallel()
	shape := lab.Shape{RoundTrip: 2 * time.Millisecond, BitsPerSecond: 100e6, Queue: 50 * time.Millisecond}
	overLinks(t, shape, func(t *testing.T, s conntest.Setup, _ [2]*lab.Link) {
		l := s.Listener(t)
		var ends []*conn.Conn
		conns, err := strconv.Atoi(os.Getenv("CROWD"))
		require.NoError(t, err)
		for range conns {
			client, server := redundantPair(t, s, l)
			ends = append(ends, client, server)
		}
		start, data := time.Now(), conntest.Bytes(3, 200_000)
		var transfers sync.WaitGroup
		for i := 0; i < len(ends); i += 2 {
			transfers.Go(func() { writeAndClose(t, ends[i], ends[i+1], data) })
		}
		transfers.Wait()
		require.LessOrEqual(t, logCounters(t, start, ends...).Rejoins, 2*len(ends), "at most one for each path and end")
	})
}

// The kernel of a stopped process still acknowledges what TCP sends it.
func TestLabStoppedPeer(t *testing.T) {
	t.Parallel()
	const timeout = 4 * time.Second
	p := iwarp.Software(iwarp.Config{})
	if lab.Role() == "server" {
		s := conntest.Setup{Network: "rdma", Address: os.Getenv("ADDR"), Listen: conn.ListenConfig{Providers: []provider.Provider{p}}}
		l := s.Listener(t)
		fmt.Println("listening")
		for {
			c := conntest.Accept(t, l)
			go func() { _, _ = io.Copy(c, c) }() // the client notices a failure
		}
	}
	if !lab.Isolate(t) {
		return
	}
	shape := lab.Shape{RoundTrip: 2 * time.Millisecond}
	paths := planOver(standby, route{p, lab.NewLink(t, shape).Far}, route{p, lab.NewLink(t, shape).Far})
	address := netip.AddrPortFrom(netip.IPv4Unspecified(), 7471)
	server := lab.Host.Spawn(t, "server", lab.Env("ADDR", address))
	server.WaitFor("listening")
	dial := func() *conn.Conn {
		c, err := (&conn.Dialer{Paths: paths, FailureTimeout: timeout}).Dial("rdma", address.String())
		require.NoError(t, err)
		exchange(t, c.(*conn.Conn))
		return c.(*conn.Conn)
	}
	idle, cancelled, waiting := dial(), dial(), dial()
	server.Signal("STOP")
	defer server.Kill()
	lab.Host.Run(t, "until grep -q 'State:.T' /proc/*/status; do sleep 0.01; done")
	stopped := time.Now()

	write(t, waiting, make([]byte, 1000))
	write(t, cancelled, make([]byte, 1000))
	go func() { _, _ = cancelled.Read(make([]byte, 1)) }() // Close ends it
	time.Sleep(300 * time.Millisecond)
	took, err := timed(func() error {
		assert.NoError(t, idle.Close())
		return cancelled.Close()
	})
	require.ErrorIs(t, err, closing.ErrUnproven)
	require.Less(t, took, timeout/4)

	_, err = waiting.Read(make([]byte, 1))
	require.ErrorIs(t, err, conn.ErrPeerLost)
	t.Logf("closing took %v, and the loss was noticed after %v", took, time.Since(stopped))
	require.Less(t, time.Since(stopped), timeout*3/2)
	waiting.Abort()
}
