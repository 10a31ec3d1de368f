package plain_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/plain"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A chain of copies has each kind of step. Its data takes more than one.
func TestCopiesLoseNothingAndAreCounted(t *testing.T) {
	t.Parallel()
	const unread = 70_000 // more than one read takes
	data := conntest.Bytes(1, 5<<20)
	source, first := tcpPair(t)
	out1, in1 := tcpPair(t)
	out2, in2 := tcpPair(t)
	out3, sink := tcpPair(t)
	a := plain.New(first, bytes.Clone(data[:unread]), verbs.Options{})
	wrap := func(c net.Conn) *plain.Conn { return plain.New(c, nil, verbs.Options{}) }
	b, c, d := wrap(out1), wrap(out2), wrap(in2)

	var g errgroup.Group
	copyAndClose := func(to io.Closer, run func() (int64, error, error)) {
		g.Go(func() error {
			_, readErr, writeErr := run()
			return errors.Join(readErr, writeErr, to.Close())
		})
	}
	g.Go(func() error {
		_, err := source.Write(data[unread:])
		return errors.Join(err, source.Close())
	})
	copyAndClose(b, func() (int64, error, error) { return a.CopyTo(b) })
	copyAndClose(c, func() (int64, error, error) { return c.CopyFrom(in1) })
	copyAndClose(out3, func() (int64, error, error) { return d.CopyTo(out3) })
	conntest.RequireStream(t, sink, data)
	require.NoError(t, g.Wait())
	for _, n := range []int64{a.Stats().BytesReceived, b.Stats().BytesSent, c.Stats().BytesSent, d.Stats().BytesReceived} {
		require.EqualValues(t, len(data), n)
	}
}

func TestCopyFromKeepsALimit(t *testing.T) {
	data := conntest.Bytes(2, 100_000)
	name := t.TempDir() + "/data"
	require.NoError(t, os.WriteFile(name, data, 0o600))
	file, err := os.Open(name)
	require.NoError(t, err)
	defer file.Close()
	client, server := plainSetup().Pair(t)
	limited := &io.LimitedReader{R: file, N: 50_000}
	var g errgroup.Group
	g.Go(func() error {
		_, err := client.ReadFrom(limited)
		return errors.Join(err, client.Close())
	})
	conntest.RequireStream(t, server, data[:50_000])
	require.NoError(t, g.Wait())
	require.Zero(t, limited.N)
	conntest.RequireStream(t, file, data[50_000:])
}

func TestASpliceBlamesTheSideThatFailed(t *testing.T) {
	s := plainSetup()
	for _, sourceFails := range []bool{true, false} {
		source, in := s.Pair(t)
		out, sink := s.Pair(t)
		write(t, source, make([]byte, 64<<10))
		if err := source.Flush(t.Context()); !errors.Is(err, errors.ErrUnsupported) {
			require.NoError(t, err) // the copy's first read is full, so a splice follows
		}
		var copying errgroup.Group
		copying.Go(func() error {
			_, err := io.Copy(out, in)
			return errors.Join(err, in.Close())
		})
		_, err := io.ReadFull(sink, make([]byte, 64<<10))
		require.NoError(t, err)
		failed := in
		if sourceFails {
			source.Abort()
		} else {
			failed = out
			sink.Abort()
			require.NoError(t, source.SetWriteDeadline(time.Now().Add(time.Minute)))
			for err == nil {
				_, err = source.Write(make([]byte, 1000))
			}
		}
		err = copying.Wait()
		require.ErrorIs(t, err, conn.ErrPeerLost)
		op, _ := errors.AsType[*net.OpError](err)
		require.Equal(t, failed.LocalAddr(), op.Source)
	}
}
