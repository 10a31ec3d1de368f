package conn_test

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// A tcpProxy passes each of its TCP connections on to a server, until it is cut. It then
// discards what it reads, so each side's TCP still gets its acks.
type tcpProxy struct {
	net.Listener
	cut atomic.Bool
}

// startTCPProxy listens on address. It sends its connections to the servers in turn.
func startTCPProxy(t *testing.T, address string, servers ...string) *tcpProxy {
	l, err := net.Listen("tcp", address)
	require.NoError(t, err)
	p := &tcpProxy{Listener: l}
	var running sync.WaitGroup
	var conns []net.Conn
	accepting := make(chan struct{})
	go func() {
		defer close(accepting)
		for i := 0; ; i++ {
			front, err := l.Accept()
			if err != nil {
				return
			}
			back, err := net.Dial("tcp", servers[i%len(servers)])
			if err != nil {
				front.Close()
				continue
			}
			conns = append(conns, front, back)
			running.Go(func() { p.forward(back, front) })
			running.Go(func() { p.forward(front, back) })
		}
	}()
	t.Cleanup(func() {
		l.Close()
		<-accepting
		for _, c := range conns {
			c.Close()
		}
		running.Wait()
	})
	return p
}

func (p *tcpProxy) forward(to, from net.Conn) {
	buf := make([]byte, 32<<10)
	for {
		n, err := from.Read(buf)
		if !p.cut.Load() {
			_, writeErr := to.Write(buf[:n])
			if errors.Join(err, writeErr) != nil {
				_ = to.(*net.TCPConn).CloseWrite()
			}
		}
		if err != nil {
			return
		}
	}
}

// readError reads from c in the background, and reports how that ends.
func readError(c net.Conn) <-chan error {
	ended := make(chan error, 1)
	go func() {
		_, err := io.Copy(io.Discard, c)
		ended <- err
	}()
	return ended
}

func TestProxyDoesNotHideADeadPeer(t *testing.T) {
	const timeout = time.Second
	s := softwareIWARP()
	s.Dialer.FailureTimeout, s.Listen.FailureTimeout = timeout, timeout
	l := s.Listener(t)
	// The two processes go on hearing each other on this connection.
	s.Dial(t, l)
	conntest.Accept(t, l)

	proxy := startTCPProxy(t, "127.0.0.1:0", l.Addr().String())
	client, server := s.Dial(t, proxy), conntest.Accept(t, l)
	require.Equal(t, timeout, client.Info().DetectionTime)
	require.Equal(t, timeout, server.Info().DetectionTime)
	endings := []<-chan error{readError(client), readError(server)}

	tcpServer, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer tcpServer.Close()
	tcpProxy := startTCPProxy(t, "127.0.0.1:0", tcpServer.Addr().String())
	tcp, err := net.Dial("tcp", tcpProxy.Addr().String())
	require.NoError(t, err)
	defer tcp.Close()
	tcpEnding := readError(tcp)

	time.Sleep(timeout * 5 / 4)
	require.Zero(t, len(endings[0])+len(endings[1]), "an idle connection ended")
	proxy.cut.Store(true)
	tcpProxy.cut.Store(true)
	cut := time.Now()
	for _, ended := range endings {
		select {
		case err := <-ended:
			require.ErrorIs(t, err, conn.ErrPeerLost)
		case <-time.After(time.Until(cut.Add(3 * timeout))):
			t.Fatal("the cut has not been noticed")
		}
	}
	require.Empty(t, tcpEnding, "plain TCP cannot tell")
}
