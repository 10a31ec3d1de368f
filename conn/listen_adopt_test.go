package conn_test

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/netutil"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func listenTCP(t *testing.T, address string) net.Listener {
	t.Helper()
	ln, err := net.Listen("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { ln.Close() })
	return ln
}

func adopt(t *testing.T, s conntest.Setup, ln net.Listener) *conn.Listener {
	t.Helper()
	l, err := s.Listen.Adopt(t.Context(), s.Network, ln)
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

// A wrappingListener passes each of its connections through wrap.
type wrappingListener struct {
	net.Listener
	wrap func(net.Conn) (net.Conn, error)
}

func (l wrappingListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return l.wrap(c)
}

// A headerConn behaves as the wrappers for the PROXY protocol do. It reads its header on
// first use, also in RemoteAddr, keeps what it has read past that, and never recovers
// from a failure to read it.
type headerConn struct {
	net.Conn
	once          sync.Once
	input         *bufio.Reader
	local, remote net.Addr
	err           error
}

func (c *headerConn) readHeader() error {
	c.once.Do(func() {
		c.input, c.local, c.remote = bufio.NewReader(c.Conn), c.Conn.LocalAddr(), c.Conn.RemoteAddr()
		var line string
		line, c.err = c.input.ReadString('\n')
		if c.err == nil {
			fields := strings.Fields(line)
			c.remote = net.TCPAddrFromAddrPort(netip.MustParseAddrPort(fields[0]))
			c.local = net.TCPAddrFromAddrPort(netip.MustParseAddrPort(fields[1]))
		}
	})
	return c.err
}

func (c *headerConn) Read(b []byte) (int, error) {
	if err := c.readHeader(); err != nil {
		return 0, err
	}
	return c.input.Read(b)
}

func (c *headerConn) LocalAddr() net.Addr {
	_ = c.readHeader() // Read reports it
	return c.local
}

func (c *headerConn) RemoteAddr() net.Addr {
	_ = c.readHeader() // Read reports it
	return c.remote
}

// An openHeaderConn also gives access to its socket.
type openHeaderConn struct{ *headerConn }

func (c openHeaderConn) Raw() net.Conn { return c.Conn }

var headerWrappers = map[string]func(net.Conn) (net.Conn, error){
	"Opaque": func(c net.Conn) (net.Conn, error) { return &headerConn{Conn: c}, nil },
	"Open":   func(c net.Conn) (net.Conn, error) { return openHeaderConn{&headerConn{Conn: c}}, nil },
}

// sendHeader sends client's addresses to server, in one write with client's first bytes.
func sendHeader(client, server net.Conn) {
	first := make([]byte, 512)
	n, _ := client.Read(first)
	fmt.Fprintf(server, "%v %v\n%s", client.RemoteAddr(), client.LocalAddr(), first[:n])
}

// startRelay relays connections to target, each after a call of begin.
func startRelay(t *testing.T, target net.Addr, begin func(client, server net.Conn)) net.Addr {
	front := listenTCP(t, "127.0.0.1:0")
	relay := func(to, from net.Conn) {
		_, _ = io.Copy(to, from) // the ends see any failure
		_ = to.(*net.TCPConn).CloseWrite()
	}
	serve := func(client net.Conn) {
		defer client.Close()
		server, err := net.Dial("tcp", target.String())
		if err != nil {
			return
		}
		defer server.Close()
		begin(client, server)
		var both sync.WaitGroup
		both.Go(func() { relay(server, client) })
		relay(client, server)
		both.Wait()
	}
	go func() {
		for {
			client, err := front.Accept()
			if err != nil {
				return
			}
			go serve(client)
		}
	}()
	return front.Addr()
}

func TestClientsBehindAProxyHeader(t *testing.T) {
	for name, wrap := range headerWrappers {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := besideTCP(time.Minute)
			l := adopt(t, s, wrappingListener{listenTCP(t, "127.0.0.1:0"), wrap})
			plainClient(t, l.Addr(), "") // this one never sends its header, and holds up no other
			front := startRelay(t, l.Addr(), sendHeader)

			old := plainClient(t, front, "GET /a/path/longer/than/the/key")
			server := conntest.Accept(t, l)
			require.Equal(t, old.LocalAddr().String(), server.RemoteAddr().String())
			requireText(t, server, "GET /a/path/longer/than/the/key")
			requireTalk(t, old, server)

			client, err := s.Dialer.DialStream(t.Context(), s.Network, front.String())
			require.NoError(t, err)
			defer client.Close()
			server = conntest.Accept(t, l)
			require.Equal(t, "iwarp", server.Info().Network)
			require.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
			require.Equal(t, front.String(), server.LocalAddr().String())
			requireTalk(t, client, server)
			data := bytes.Repeat([]byte("0123456789"), 50_000)
			go func() {
				_, _ = server.Write(data) // the client checks what arrives
				server.Close()
			}()
			conntest.RequireStream(t, client, data)
		})
	}
}

// The wrapper's header may take longer than PlainTCPWait, and must not be read under its deadline.
func TestASlowHeaderIsWaitedFor(t *testing.T) {
	for name, wrap := range headerWrappers {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := adopt(t, besideTCP(time.Millisecond), wrappingListener{listenTCP(t, "127.0.0.1:0"), wrap})
			client := plainClient(t, l.Addr(), "192.0.2.1:1")
			time.Sleep(20 * time.Millisecond)
			sendText(t, client, " 192.0.2.2:2\n")
			server := conntest.Accept(t, l)
			require.Equal(t, "192.0.2.1:1", server.RemoteAddr().String())
			requireTalk(t, server, client)
		})
	}
}

func TestAnAdoptedListenerSeesItsConnectionsClose(t *testing.T) {
	s := besideTCP(time.Minute)
	l := adopt(t, s, netutil.LimitListener(listenTCP(t, "127.0.0.1:0"), 1))
	for range 2 {
		client, server := s.Dial(t, l), conntest.Accept(t, l)
		requireTalk(t, client, server)
		require.NoError(t, client.Close())
		require.NoError(t, server.Close())
		plainClient(t, l.Addr(), "x")
		require.NoError(t, conntest.Accept(t, l).Close())
	}
}

func TestOtherProvidersShareAnAdoptedPort(t *testing.T) {
	s := conntest.Setup{Network: "rdma", Listen: conn.ListenConfig{SoftwareRoCE: true}}
	ln := listenTCP(t, conntest.Loopback().String()+":0")
	l := adopt(t, s, ln)
	require.Equal(t, ln.Addr().String(), l.Addr().String())
	for _, s.Network = range []string{"iwarp", "roce"} {
		client, server := s.Dial(t, l), conntest.Accept(t, l)
		require.Equal(t, s.Network, server.Info().Network)
		requireTalk(t, client, server)
	}
	require.NoError(t, l.Close())
	require.ErrorIs(t, ln.Close(), net.ErrClosed)
}

func TestAcceptFailsAsTheAdoptedListenerDoes(t *testing.T) {
	t.Run("Closed", func(t *testing.T) {
		ln := listenTCP(t, "127.0.0.1:0")
		l := adopt(t, softwareIWARP(), ln)
		require.NoError(t, ln.Close())
		_, err := l.Accept()
		requireFatal(t, err, "accept", net.ErrClosed)
	})
	t.Run("OnlyIfNotTemporary", func(t *testing.T) {
		errPolicy := errors.New("no policy fits")
		errs := []error{&net.DNSError{IsTemporary: true}, nil, errPolicy}
		l := adopt(t, besideTCP(0), wrappingListener{listenTCP(t, "127.0.0.1:0"), func(c net.Conn) (net.Conn, error) {
			err := errs[0]
			errs = errs[1:]
			if err != nil {
				c.Close()
			}
			return c, err
		}})
		plainClient(t, l.Addr(), "")
		plainClient(t, l.Addr(), "x")
		requireText(t, conntest.Accept(t, l), "x")
		plainClient(t, l.Addr(), "")
		_, err := l.Accept()
		requireFatal(t, err, "accept", errPolicy)
		require.NoError(t, l.Close())
	})
}

// A unixListener only claims to be one, since not every system has them.
type unixListener struct{ net.Listener }

func (unixListener) Addr() net.Addr { return &net.UnixAddr{Net: "unix", Name: "/run/socket"} }

func TestAFailedAdoptClosesTheListener(t *testing.T) {
	var lc conn.ListenConfig
	ln := listenTCP(t, "127.0.0.1:0")
	_, err := lc.Adopt(t.Context(), "rdma", unixListener{ln})
	requireFatal(t, err, "listen", os.ErrInvalid)
	require.ErrorIs(t, ln.Close(), net.ErrClosed)

	_, err = lc.Adopt(t.Context(), "rdma", nil)
	requireFatal(t, err, "listen", os.ErrInvalid)

	ln = listenTCP(t, "127.0.0.1:0")
	_, err = lc.Adopt(t.Context(), "rdma6", ln)
	require.Error(t, err)
	require.ErrorIs(t, ln.Close(), net.ErrClosed)
}

func TestAWrappersFailureIsReported(t *testing.T) {
	errNoHeader := errors.New("no header")
	failed := make(chan conn.Attempt, 1)
	s := besideTCP(0)
	s.Listen.Trace = &conn.Trace{AttemptFailed: func(a conn.Attempt) { failed <- a }}
	l := adopt(t, s, wrappingListener{listenTCP(t, "127.0.0.1:0"), func(c net.Conn) (net.Conn, error) {
		wrapper := &headerConn{Conn: c, local: c.LocalAddr(), remote: c.RemoteAddr(), err: errNoHeader}
		wrapper.once.Do(func() {})
		return wrapper, nil
	}})
	client := plainClient(t, l.Addr(), "")
	conntest.RequireStream(t, client, nil)
	a := <-failed
	require.ErrorIs(t, a.Err, errNoHeader)
	require.Equal(t, client.LocalAddr().String(), a.Addr.String())
}
