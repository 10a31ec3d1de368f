package conntest

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
)

func bound(t *testing.T, conns ...net.Conn) {
	for _, c := range conns {
		require.NoError(t, c.SetDeadline(time.Now().Add(waitLimit)))
	}
}

func boundPair(t *testing.T, s Setup) (client, server *conn.Conn) {
	client, server = s.Pair(t)
	bound(t, client, server)
	return client, server
}

// RequireStream reads r to its end, which must come right after want.
func RequireStream(tb testing.TB, r io.Reader, want []byte) {
	tb.Helper()
	got, err := io.ReadAll(r)
	require.NoError(tb, err)
	require.Equal(tb, len(want), len(got))
	require.True(tb, bytes.Equal(want, got), "the bytes differ")
}

// Echo sends data to an echo server, and checks that it comes back.
func Echo(c io.ReadWriter, data []byte) error {
	var writer errgroup.Group
	writer.Go(func() error {
		_, err := c.Write(data)
		return err
	})
	got := make([]byte, len(data))
	_, err := io.ReadFull(c, got)
	if err == nil && !bytes.Equal(data, got) {
		err = errors.New("the echo differs")
	}
	return errors.Join(err, writer.Wait())
}

// WriteInPieces writes data in pieces of random sizes up to most.
func WriteInPieces(w io.Writer, data []byte, most int) error {
	sizes := rand.New(rand.NewPCG(uint64(len(data)), uint64(most)))
	for len(data) > 0 {
		n, err := w.Write(data[:min(len(data), 1+sizes.IntN(1+sizes.IntN(most)))])
		if err != nil {
			return err
		}
		data = data[n:]
	}
	return nil
}

func checkAddresses(t *testing.T, s Setup) {
	l := s.Listener(t)
	client := s.Dial(t, l)
	server := Accept(t, l)
	addrs := []net.Addr{l.Addr(), client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr()}
	for _, addr := range addrs {
		require.IsType(t, &net.TCPAddr{}, addr)
		require.NotZero(t, addr.(*net.TCPAddr).Port)
	}
	require.Equal(t, client.RemoteAddr().String(), server.LocalAddr().String())
	require.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
}

func checkServerSpeaksFirst(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	_, err := server.Write([]byte("220 ready"))
	require.NoError(t, err)
	require.NoError(t, server.CloseWrite())
	RequireStream(t, client, []byte("220 ready"))
}

func checkHalfClose(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	request, response := Bytes(1, 50_000), Bytes(2, 600_000)
	_, err := client.Write(request)
	require.NoError(t, err)
	require.NoError(t, client.CloseWrite())
	_, err = client.Write(request)
	require.ErrorIs(t, err, syscall.EPIPE)
	RequireStream(t, server, request)

	var g errgroup.Group
	g.Go(func() error {
		if _, err := server.Write(response); err != nil {
			return err
		}
		return server.Close()
	})
	RequireStream(t, client, response)
	require.NoError(t, g.Wait())
	_, err = client.Read(make([]byte, 1))
	require.Same(t, io.EOF, err)
	require.NoError(t, client.Close())
}

func checkBothWays(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	size := testsize.Count(3 << 20)
	up, down := Bytes(3, size), Bytes(4, size)
	var g errgroup.Group
	var got []byte
	for c, data := range map[*conn.Conn][]byte{client: up, server: down} {
		g.Go(func() error {
			if err := WriteInPieces(c, data, 200_000); err != nil {
				return err
			}
			return c.CloseWrite()
		})
	}
	g.Go(func() (err error) {
		got, err = io.ReadAll(server)
		return err
	})
	RequireStream(t, client, down)
	require.NoError(t, g.Wait())
	require.True(t, bytes.Equal(up, got), "the bytes differ")
}

func checkAbsorbs(t *testing.T, s Setup) {
	l := s.Listener(t)
	data := Bytes(5, 256<<10)
	for _, most := range []int{400, len(data)} {
		client := s.Dial(t, l)
		bound(t, client)
		require.NoError(t, WriteInPieces(client, data, most))
		require.NoError(t, client.Close())
		RequireStream(t, Accept(t, l), data)
	}
}

func checkCloseDelivers(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	data := Bytes(6, 200_000)
	_, err := client.Write(data)
	require.NoError(t, err)
	require.NoError(t, client.Close())
	RequireStream(t, server, data)
	require.NoError(t, server.Close())
}

func checkBothClose(t *testing.T, s Setup) {
	l := s.Listener(t)
	for range 10 {
		var g errgroup.Group
		for _, c := range []net.Conn{s.Dial(t, l), Accept(t, l)} {
			g.Go(func() error {
				if _, err := c.Write([]byte("bye")); err != nil {
					return err
				}
				return c.Close()
			})
		}
		require.NoError(t, g.Wait())
	}
}

func checkWriteAfterPeerClose(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	require.NoError(t, server.Close())
	RequireStream(t, client, nil)
	_, err := client.Write([]byte("goodbye"))
	require.NoError(t, err, "as with TCP, the first write passes")
	_, err = client.Write([]byte("anyone?"))
	require.ErrorIs(t, err, syscall.EPIPE)
	require.IsType(t, &net.OpError{}, err)
	require.NoError(t, client.Close())
}

func checkClosed(t *testing.T, s Setup) {
	client, _ := s.Pair(t)
	require.NoError(t, client.SetReadDeadline(time.Now().Add(time.Millisecond)))
	_, err := client.Read(make([]byte, 1))
	require.Equal(t, os.ErrDeadlineExceeded, err.(*net.OpError).Err) //nolint:errorlint // nothing may wrap it
	require.NoError(t, client.SetReadDeadline(time.Time{}))

	blocked := make(chan error)
	go func() {
		_, err := client.Read(make([]byte, 1))
		blocked <- err
	}()
	require.NoError(t, client.Close())
	_, writeErr := client.Write([]byte{0})
	errs := []error{<-blocked, writeErr, client.Close(), client.CloseWrite(), client.SetDeadline(time.Time{})}
	for _, err := range errs {
		require.ErrorIs(t, err, net.ErrClosed)
		require.IsType(t, &net.OpError{}, err)
	}
}

// checkCopy sends through ReadFrom, and echoes through WriteTo.
func checkCopy(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	data := Bytes(7, testsize.Count(2<<20)+17)
	var g errgroup.Group
	var sent, echoed int64
	g.Go(func() (err error) {
		defer client.CloseWrite() //nolint:errcheck // the reader would notice
		sent, err = client.ReadFrom(bytes.NewReader(data))
		return err
	})
	g.Go(func() (err error) {
		defer server.CloseWrite() //nolint:errcheck // the reader would notice
		echoed, err = server.WriteTo(server)
		return err
	})
	RequireStream(t, client, data)
	require.NoError(t, g.Wait())
	require.EqualValues(t, len(data), sent)
	require.EqualValues(t, len(data), echoed)
}

func checkWriteBuffers(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	data := Bytes(8, 1<<20)
	var bufs net.Buffers
	sizes := []int{0, 16, 70_000, 1, 1, 0, 3000, 2000, 5, 9000}
	for i, rest := 0, data; len(rest) > 0; i++ {
		n := min(len(rest), sizes[i%len(sizes)])
		bufs, rest = append(bufs, rest[:n]), rest[n:]
	}
	var g errgroup.Group
	var sent int64
	g.Go(func() (err error) {
		defer client.Close()
		sent, err = client.WriteBuffers(bufs)
		return err
	})
	RequireStream(t, server, data)
	require.NoError(t, g.Wait())
	require.EqualValues(t, len(data), sent)
	require.True(t, bytes.Equal(data, bytes.Join(bufs, nil)), "the buffers were changed")
}

// checkConcurrentWrites checks that writes do not mix, as net.TCPConn's do not.
func checkConcurrentWrites(t *testing.T, s Setup) {
	const writers, each, size = 4, 5, 40_000
	client, server := boundPair(t, s)
	var g errgroup.Group
	for w := range writers * each {
		g.Go(func() error {
			_, err := client.Write(bytes.Repeat([]byte{byte(w % writers)}, size))
			return err
		})
	}
	record := make([]byte, size)
	for range writers * each {
		_, err := io.ReadFull(server, record)
		require.NoError(t, err)
		require.Equal(t, size, bytes.Count(record, record[:1]))
	}
	require.NoError(t, g.Wait())
}

func checkPing(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	for _, c := range []*conn.Conn{client, server} {
		before := time.Now()
		rtt, err := c.Ping(t.Context())
		if c.Info().Network == "tcp" {
			require.ErrorIs(t, err, errors.ErrUnsupported)
			continue
		}
		require.NoError(t, err)
		require.LessOrEqual(t, rtt, time.Since(before))
	}
	require.NoError(t, client.Close())
	RequireStream(t, server, nil)
	_, err := client.Ping(t.Context())
	require.ErrorIs(t, err, net.ErrClosed)
}

func checkRefused(t *testing.T, s Setup) {
	l := s.Listener(t)
	// Another listener keeps the address alive, for back ends that free it.
	s.Listener(t)
	require.NoError(t, l.Close())
	_, err := l.Accept()
	require.ErrorIs(t, err, net.ErrClosed)
	_, err = s.Dialer.Dial(s.Network, l.Addr().String())
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.IsType(t, &net.OpError{}, err)
}
