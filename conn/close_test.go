package conn_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// linkDelay is that of b's links. With a's, it makes a round trip of 20 ms.
const linkDelay = 9 * time.Millisecond

// A closeNet is two hosts that are 20 ms apart, and a listener on b.
type closeNet struct {
	*twoHosts
	t        *testing.T
	listener *conn.Listener
}

// eachKindOfStream runs test in virtual time on one path, on two, and with a service rate.
func eachKindOfStream(t *testing.T, test func(t *testing.T, n closeNet)) {
	for name, requirements := range map[string]*qos.Requirements{
		"single": nil, "multipath": {Survive: qos.Port}, "paced": {ServiceRate: qos.Gbps},
	} {
		t.Run(name, func(t *testing.T) {
			withTwoHosts(t, 2, func(t *testing.T, h *twoHosts) {
				h.Address = ":7471"
				if requirements != nil {
					h.Dialer.Paths = pathsel.Require(*requirements)
				}
				n := closeNet{twoHosts: h, t: t, listener: h.Listener(t)}
				n.impair(simfabric.Faults{Delay: linkDelay})
				test(t, n)
			})
		})
	}
}

func (n closeNet) eachLink(change func(*simfabric.Link)) {
	change(n.b.Port(0).Link())
	change(n.b.Port(1).Link())
}

func (n closeNet) impair(f simfabric.Faults) { n.eachLink(func(l *simfabric.Link) { l.Impair(f) }) }

func (n closeNet) cut()  { n.eachLink((*simfabric.Link).Cut) }
func (n closeNet) mend() { n.eachLink((*simfabric.Link).Mend) }

func (n closeNet) dial(ctx context.Context) (net.Conn, error) {
	return n.Dialer.DialContext(ctx, "rdma", "10.1.0.2:7471")
}

func (n closeNet) pair() (client, server *conn.Conn) {
	c, err := n.dial(n.t.Context())
	require.NoError(n.t, err)
	n.t.Cleanup(c.(*conn.Conn).Abort)
	server = conntest.Accept(n.t, n.listener)
	time.Sleep(time.Second)
	return c.(*conn.Conn), server
}

func mustWrite(t *testing.T, w io.Writer, data []byte) {
	t.Helper()
	_, err := w.Write(data)
	require.NoError(t, err)
}

// blockInRead leaves a goroutine in a Read of r, until r is closed.
func blockInRead(r io.Reader) {
	go func() { _, _ = r.Read(make([]byte, 1)) }()
	synctest.Wait()
}

func requireReadsToEOF(t *testing.T, r io.Reader, want []byte) {
	t.Helper()
	got, err := io.ReadAll(r)
	require.NoError(t, err)
	require.True(t, string(got) == string(want), "%d bytes arrived, of %d", len(got), len(want))
}

// An asyncCloser closes in a goroutine of its own. net/http holds a mutex during Close,
// and virtual time stands still while another goroutine waits for that.
type asyncCloser struct {
	net.Conn
	closing *sync.WaitGroup
}

func (c asyncCloser) Close() error {
	c.closing.Go(func() { c.Conn.Close() })
	return nil
}

type asyncListener struct{ net.Listener }

func (l asyncListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	return asyncCloser{c, new(sync.WaitGroup)}, err
}

func (n closeNet) checkHTTPTimeout(useTLS bool, timeout, cutAfter time.Duration) {
	serveHTTP(n.t, asyncListener{n.listener}, useTLS)
	var closing sync.WaitGroup
	client, err := newWebClient(func(ctx context.Context) (net.Conn, error) {
		c, err := n.dial(ctx)
		return asyncCloser{c, &closing}, err
	}, useTLS)
	require.NoError(n.t, err)
	time.AfterFunc(cutAfter, n.cut)
	synctest.Wait()
	start := time.Now()
	client.timeOut(n.t, "/hang", timeout)
	closing.Wait()
	require.Less(n.t, time.Since(start), timeout+300*time.Millisecond)
}

func TestHTTPTimeoutHolds(t *testing.T) {
	for _, useTLS := range []bool{false, true} {
		for _, timeout := range []time.Duration{100 * time.Millisecond, 300 * time.Millisecond} {
			for name, cutAfter := range map[string]time.Duration{"before": 0, "after": 60 * time.Millisecond} {
				t.Run(fmt.Sprintf("TLS=%v,%v,cut %s the request", useTLS, timeout, name), func(t *testing.T) {
					eachKindOfStream(t, func(_ *testing.T, n closeNet) { n.checkHTTPTimeout(useTLS, timeout, cutAfter) })
				})
			}
		}
	}
}

// Cutting the links as Close returns stands for the exit of the process.
func TestWriteCloseAndExitLosesNothing(t *testing.T) {
	for name, test := range map[string]struct {
		size   int
		faults simfabric.Faults
	}{
		"400 kbps": {1 << 20, simfabric.Faults{Delay: linkDelay, Rate: 400 * qos.Kbps}},
		// The last window alone takes longer than the failure timeout.
		"100 kbps": {250 << 10, simfabric.Faults{Delay: linkDelay, Rate: 100 * qos.Kbps, Queue: time.Second}},
		"5% loss":  {300 << 10, simfabric.Faults{Delay: linkDelay, Loss: 0.05}},
	} {
		for _, underTLS := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s,TLS and a reader=%v", name, underTLS), func(t *testing.T) {
				eachKindOfStream(t, func(t *testing.T, n closeNet) {
					var client, server net.Conn
					client, server = n.pair()
					if underTLS {
						client, server = tls.Client(client, anyServer), tls.Server(server, selfSigned(t))
						blockInRead(client)
						require.NoError(t, server.(*tls.Conn).Handshake())
					}
					n.impair(test.faults)
					data, closed := conntest.Bytes(1, test.size), make(chan error, 1)
					go func() {
						_, _ = client.Write(data) // the reader finds out if it fails
						closed <- client.Close()
						n.cut()
					}()
					requireReadsToEOF(t, server, data)
					require.NoError(t, <-closed)
				})
			})
		}
	}
}

func TestCloseFailsAfterTheFailureTimeoutWhateverTheDeadline(t *testing.T) {
	eachKindOfStream(t, func(t *testing.T, n closeNet) {
		client, _ := n.pair()
		n.cut()
		mustWrite(t, client, []byte("lost"))
		require.NoError(t, client.SetDeadline(time.Now()))
		start := time.Now()
		requireFatal(t, client.Close(), "close", conn.ErrPeerLost)
		require.InDelta(t, qos.DefaultFailureTimeout*3/4, time.Since(start), float64(qos.DefaultFailureTimeout/4))
	})
}

func TestCancelledCloseGoesOnInTheBackground(t *testing.T) {
	for _, mended := range []bool{true, false} {
		t.Run(fmt.Sprint("mended=", mended), func(t *testing.T) {
			eachKindOfStream(t, func(t *testing.T, n closeNet) {
				client, server := n.pair()
				change, data := statsSince(), conntest.Bytes(1, 1000)
				n.cut()
				mustWrite(t, client, data)
				blockInRead(client)
				time.Sleep(300 * time.Millisecond)
				requireFatal(t, client.Close(), "close", conn.ErrUnproven)
				require.EqualValues(t, 1, change().BackgroundCloses)

				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				require.ErrorIs(t, conn.WaitForCloses(ctx), context.DeadlineExceeded)
				if mended {
					n.mend()
				}
				require.NoError(t, conn.WaitForCloses(t.Context()))
				require.Zero(t, change().BackgroundCloses)
				if !mended {
					require.EqualValues(t, 1, change().AbandonedCloses)
					return
				}
				require.Zero(t, change().AbandonedCloses)
				n.cut()
				requireReadsToEOF(t, server, data)
			})
		})
	}
}

func TestCloseThatInterruptsAWriteDoesNotWaitForASlowLink(t *testing.T) {
	eachKindOfStream(t, func(t *testing.T, n closeNet) {
		client, _ := n.pair()
		n.impair(simfabric.Faults{Delay: linkDelay, Rate: 400 * qos.Kbps})
		go func() { _, _ = client.Write(make([]byte, 8<<20)) }() // Close ends it
		time.Sleep(300 * time.Millisecond)
		start := time.Now()
		require.ErrorIs(t, client.Close(), conn.ErrUnproven)
		require.Less(t, time.Since(start), 300*time.Millisecond)
	})
}

func TestIdleCloseDeliversItsEndThroughAnOutage(t *testing.T) {
	eachKindOfStream(t, func(t *testing.T, n closeNet) {
		client, server := n.pair()
		mustWrite(t, client, []byte("hello"))
		time.Sleep(100 * time.Millisecond)
		n.cut()
		start := time.Now()
		require.NoError(t, client.Close())
		require.Zero(t, time.Since(start))
		client.Abort()
		time.AfterFunc(time.Second, n.mend)
		requireReadsToEOF(t, server, []byte("hello"))
	})
}

func TestFlush(t *testing.T) {
	eachKindOfStream(t, func(t *testing.T, n closeNet) {
		client, server := n.pair()
		n.cut()
		require.NoError(t, client.Flush(t.Context()), "nothing has been written")
		mustWrite(t, client, []byte("hello"))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		err := client.Flush(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.True(t, os.IsTimeout(err))

		n.mend()
		require.NoError(t, client.Flush(t.Context()))
		n.cut()
		_, err = io.ReadFull(server, make([]byte, 5))
		require.NoError(t, err)
		mustWrite(t, client, []byte("lost"))
		requireFatal(t, client.Flush(t.Context()), "flush", conn.ErrPeerLost)
		client.Abort()
		requireFatal(t, client.Flush(t.Context()), "flush", net.ErrClosed)
	})
}

func TestSetLinger(t *testing.T) {
	for name, test := range map[string]struct {
		settings []int
		wantErr  string
		wantTime time.Duration
	}{
		"zero":     {[]int{0}, "SetLinger(0)", 0},
		"positive": {[]int{3}, "the time set by SetLinger", 3 * time.Second},
		"negative": {[]int{3, -1}, "in the background", 0},
	} {
		t.Run(name, func(t *testing.T) {
			eachKindOfStream(t, func(t *testing.T, n closeNet) {
				client, _ := n.pair()
				for _, sec := range test.settings {
					require.NoError(t, client.SetLinger(sec))
				}
				n.cut()
				mustWrite(t, client, []byte("lost"))
				blockInRead(client)
				time.Sleep(300 * time.Millisecond)
				start := time.Now()
				require.ErrorContains(t, client.Close(), test.wantErr)
				require.InDelta(t, test.wantTime, time.Since(start), float64(10*time.Millisecond))
				requireFatal(t, client.SetLinger(1), "set", net.ErrClosed)
			})
		})
	}
	t.Run("zero, with all delivered", func(t *testing.T) {
		eachKindOfStream(t, func(t *testing.T, n closeNet) {
			client, server := n.pair()
			mustWrite(t, client, []byte("hello"))
			require.NoError(t, client.Flush(t.Context()))
			require.NoError(t, client.SetLinger(0))
			require.NoError(t, client.Close())
			_, err := io.ReadAll(server)
			require.ErrorIs(t, err, conn.ErrPeerLost)
		})
	})
}
