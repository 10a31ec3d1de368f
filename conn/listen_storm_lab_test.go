//go:build lab

package conn_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
)

// requireAllSucceed calls try n times, with at most atOnce calls in progress, and
// returns how long that took.
func requireAllSucceed(t *testing.T, n, atOnce int, try func(i int) error) time.Duration {
	t.Helper()
	var next, failures atomic.Int64
	var first atomic.Pointer[error]
	var calls sync.WaitGroup
	take := func() int { return int(next.Add(1)) - 1 }
	start := time.Now()
	for range atOnce {
		calls.Go(func() {
			for i := take(); i < n; i = take() {
				if err := try(i); err != nil {
					failures.Add(1)
					first.CompareAndSwap(nil, &err)
				}
			}
		})
	}
	calls.Wait()
	if err := first.Load(); err != nil {
		t.Fatalf("%d of %d failed in %v, the first with: %v", failures.Load(), n, time.Since(start), *err)
	}
	return time.Since(start)
}

var dialsAtOnce = flag.Int("dials-at-once", 128, "dials in TestLabManyDialsAtOnceOnRXE")

func TestLabManyDialsAtOnceOnRXE(t *testing.T) {
	withEchoPeer(t, func(_ lab.Machine, peer echoPeer) {
		address := peer.address(labRXE, peer.listen(t, echoRequest{}))
		conns := make([]net.Conn, *dialsAtOnce) // they stay open until the process exits
		took := requireAllSucceed(t, len(conns), len(conns), func(i int) (err error) {
			conns[i], err = conn.Dial("rdma", address)
			if err == nil && conns[i].(*conn.Conn).Info().Backend != provider.Adapter {
				return errors.New("software carries the connection")
			}
			return err
		})
		t.Logf("%d dials took %v", len(conns), took)
		requireEchoes(t, conns[0], 1000)
		requireEchoes(t, conns[len(conns)-1], 1000)
	}, lab.Args(fmt.Sprint("-dials-at-once=", *dialsAtOnce)))
}

// siw stops listening, or crashes its kernel, if a connection ends at the wrong moment.
func TestLabSIWListenerOutlivesCancelledDials(t *testing.T) {
	withEchoPeer(t, func(_ lab.Machine, peer echoPeer) {
		port := peer.listen(t, echoRequest{})
		requireAllSucceed(t, 200, 4, func(i int) error {
			// Each dial is cancelled at its own moment, soon after it begins to connect.
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			d := conn.Dialer{Backend: provider.Software, Trace: &conn.Trace{StageStart: func(s conn.Step) {
				if s.Stage == conn.StageConnect {
					time.AfterFunc(time.Duration(i)*100*time.Microsecond, cancel)
				}
			}}}
			c, err := d.DialContext(ctx, "iwarp", peer.address(labSIW, port))
			if err == nil {
				defer c.Close()
				return conntest.Echo(c, []byte("hello"))
			}
			if errors.Is(err, context.Canceled) {
				return nil
			}
			return err
		})
		time.Sleep(5500 * time.Millisecond) // until the cancelled dials have closed their connections
		requireEchoes(t, peer.dial(t, labSIW, port, conn.Dialer{}), 1000)
	})
}

// A labTransport is plain TCP, or one of the library's back ends.
type labTransport struct {
	network string
	backend provider.Backend
}

var (
	labTCP = labTransport{network: "tcp"}
	// labOverTCP leaves out software RoCE. Its connections need no descriptors, and the
	// simulated fabric tests it on bad links.
	labOverTCP = []labTransport{labTCP, {"iwarp", provider.Software}}
)

func (x labTransport) listen(t *testing.T, address string) net.Listener {
	if x != labTCP {
		trace := &conn.Trace{AttemptFailed: func(a conn.Attempt) { t.Log(a) }}
		lc := conn.ListenConfig{Backend: x.backend, Trace: trace}
		return conntest.Setup{Network: x.network, Address: address, Listen: lc}.Listener(t)
	}
	l, err := net.Listen("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func (x labTransport) dial(ctx context.Context, from netip.Addr, address string) (net.Conn, error) {
	if x == labTCP {
		d := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(from, 0))}
		return d.DialContext(ctx, "tcp", address)
	}
	d := conn.Dialer{Backend: x.backend, Source: from}
	return d.DialContext(ctx, x.network, address)
}

func TestLabAThousandDialsOverABadLink(t *testing.T) {
	t.Parallel()
	for name, shape := range map[string]lab.Shape{
		"Distant":   {RoundTrip: 300 * time.Millisecond, LossPercent: 2},
		"Congested": {RoundTrip: 20 * time.Millisecond, BitsPerSecond: 2e6, Queue: 50 * time.Millisecond},
	} {
		for _, x := range labOverTCP {
			t.Run(name+"/"+x.network, func(t *testing.T) {
				t.Parallel()
				if !lab.Isolate(t) {
					return
				}
				const dials = 1000
				link := lab.NewLink(t, shape)
				l := x.listen(t, netip.AddrPortFrom(link.Far, 0).String())
				clients, servers := make([]net.Conn, dials), make([]net.Conn, dials)
				took := requireAllSucceed(t, dials, dials, func(i int) (err error) {
					clients[i], err = x.dial(t.Context(), link.Near, l.Addr().String())
					if err == nil {
						// If plain TCP loses its last handshake message, only data replaces it.
						_, err = clients[i].Write([]byte{1})
					}
					return err
				})
				t.Logf("%d dials took %v", dials, took)
				stop := time.AfterFunc(20*time.Second, func() { l.Close() })
				defer stop.Stop()
				requireAllSucceed(t, dials, 1, func(i int) (err error) {
					servers[i], err = l.Accept()
					return err
				})
				for _, c := range slices.Concat(clients, servers) {
					if c, ok := c.(*conn.Conn); ok {
						c.Abort()
					}
				}
			})
		}
	}
}

// A shortageCounter counts the errors of Accept, which must be those of package net.
type shortageCounter struct {
	net.Listener
	t     *testing.T
	count atomic.Int64
}

func (l *shortageCounter) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil && !errors.Is(err, net.ErrClosed) {
		assert.ErrorIs(l.t, err, syscall.EMFILE)
		l.count.Add(1)
	}
	return c, err
}

// serveWithFewDescriptors serves HTTP with at most 40 descriptors, until its input ends.
// Each request holds its connection until Accept has failed, so the limit is reached.
func serveWithFewDescriptors(t *testing.T, x labTransport) {
	l := &shortageCounter{Listener: x.listen(t, os.Getenv("ADDR")), t: t}
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 40, Max: 40}))
	server := http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for l.count.Load() == 0 && r.Context().Err() == nil {
			time.Sleep(10 * time.Millisecond)
		}
		fmt.Fprint(w, r.URL.Path)
	})}
	go func() { _ = server.Serve(l) }() // if this ends early, the clients fail
	fmt.Println("listening")
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func requireShortClientsAreServed(t *testing.T, x labTransport, server lab.Machine, from, to netip.Addr) {
	address := netip.AddrPortFrom(to, lab.Port(t)).String()
	process := server.Spawn(t, "server", lab.Env("ADDR", address))
	process.WaitFor("listening")
	client := http.Client{Timeout: lab.Patience / 2, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(ctx context.Context, _, _ string) (net.Conn, error) { return x.dial(ctx, from, address) },
	}}
	requireAllSucceed(t, 60, 60, func(i int) error {
		path := "/" + strconv.Itoa(i)
		response, err := client.Get("http://" + address + path)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		assert.Equal(t, path, string(body))
		return err
	})
	process.CloseInput()
	process.Wait()
}

func TestLabDescriptorLimit(t *testing.T) {
	for _, x := range labOverTCP {
		t.Run(x.network, func(t *testing.T) {
			t.Parallel()
			loopback := netip.MustParseAddr("127.0.0.1")
			if lab.Role() == "server" {
				serveWithFewDescriptors(t, x)
			} else if lab.Isolate(t) {
				requireShortClientsAreServed(t, x, lab.Host, loopback, loopback)
			}
		})
	}
}

func TestLabDescriptorLimitOfADevice(t *testing.T) {
	eachLabDevice(t, func(t *testing.T, b labBackend) {
		if lab.Role() == "server" {
			serveWithFewDescriptors(t, labTransport{b.rail.Network(), provider.Adapter})
			return
		}
		guest, x := lab.Guest(t, 1), labTransport{b.rail.Network(), provider.Software}
		requireShortClientsAreServed(t, x, guest, lab.Host.Addr(b.rail), guest.Addr(b.rail))
	})
}

func TestLabFullEndpointBacklog(t *testing.T) {
	if !lab.InGuest(t, 1) {
		return
	}
	eachLabDevice(t, func(t *testing.T, b labBackend) {
		checkFullBacklog(newEndpointTest(t, b.setup(netip.AddrPortFrom(lab.Guest(t, 1).Addr(b.rail), 0))))
	})
}
