//go:build lab

package conn_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

const readerPause = 10 * lab.GuestTimeout

// TestLabPausedReaders blocks writers for ten failure timeouts, and no connection may
// fail. The subtests connect one after another, and then their pauses overlap.
func TestLabPausedReaders(t *testing.T) {
	t.Run("SoftwareIWARP", checkPauseOnSoftwareIWARP)
	t.Run("SoftwareRoCE", checkPauseOnSoftwareRoCE)
	t.Run("Devices", checkPauseOnDevices)
}

// waitOutPause lets the next subtest begin, and returns after at least readerPause.
func waitOutPause(t *testing.T) {
	over := time.After(readerPause)
	t.Parallel()
	<-over
}

// A pausedReader waits for resume to be closed before its second Read.
type pausedReader struct {
	net.Conn
	resume <-chan struct{}
	reads  int
}

func pauseReader(t *testing.T, c net.Conn, resume <-chan struct{}) *pausedReader {
	require.NoError(t, c.SetDeadline(time.Now().Add(lab.Patience+readerPause)))
	return &pausedReader{Conn: c, resume: resume}
}

func (r *pausedReader) Read(p []byte) (int, error) {
	r.reads++
	if r.reads == 2 {
		<-r.resume
	}
	return r.Conn.Read(p)
}

// checkPauseInSoftware pauses the readers of an echo and of a stream from rstream. The
// first pause blocks the echoing process's reader too.
func checkPauseInSoftware(t *testing.T, echo, fromC *conn.Conn, writer *lab.Process, run rstream.Test) {
	resume, data := make(chan struct{}), conntest.Bytes(1, 32<<20)
	pausedEcho, pausedFromC := pauseReader(t, echo, resume), pauseReader(t, fromC, resume)
	var g errgroup.Group
	g.Go(func() error { return conntest.Echo(pausedEcho, data) })
	g.Go(func() error {
		_, err := run.Server(pausedFromC)
		return errors.Join(err, fromC.Close())
	})
	waitOutPause(t)
	assert.Less(t, echo.Stats().BytesSent, int64(len(data)), "the writer was not held up")

	close(resume)
	require.NoError(t, g.Wait())
	_, err := run.Elapsed(writer.Wait())
	require.NoError(t, err)
}

// On iWARP, a stopped rstream also blocks one of our writers.
func checkPauseOnSoftwareIWARP(t *testing.T) {
	if serveSoftwareEcho(t) {
		return
	}
	s, there := iwarpWithTimeout(lab.GuestTimeout), lab.Namespace(t)
	_, port := startIWARPEcho(t, there, lab.GuestTimeout)
	echo := dialSetup(t, s, netip.AddrPortFrom(there.Addr(lab.SIW), port))
	run := rstream.Test{Size: 300_001, Count: 5, Iterations: 1, Verify: true}
	toStopped, stopped := connectSIW(t, s, lab.Machine.Addr, true, run)
	require.NoError(t, toStopped.SetDeadline(time.Now().Add(lab.Patience+readerPause)))
	stopped.Signal("STOP")
	fromC, writer := connectSIW(t, s, lab.Machine.Addr, false, run)

	var blocked errgroup.Group
	blocked.Go(func() error {
		_, err := run.Client(toStopped)
		return errors.Join(err, toStopped.Close())
	})
	checkPauseInSoftware(t, echo, fromC, writer, run)
	stopped.Signal("CONT")
	require.NoError(t, blocked.Wait())
}

func checkPauseOnSoftwareRoCE(t *testing.T) {
	if serveSoftwareEcho(t) {
		return
	}
	before, there := roce.SoftwareStats().NotReady, lab.Namespace(t)
	s := labSoftwareRoCE.setup(netip.AddrPortFrom(lab.Host.Addr(lab.RXE1), 0))
	s.Dialer.FailureTimeout, s.Listen.FailureTimeout = lab.GuestTimeout, lab.GuestTimeout
	_, port := startSoftwareEcho(t, there, "roce", lab.GuestTimeout)
	echo := dialSetup(t, s, netip.AddrPortFrom(there.Addr(lab.RXE1), port))
	run := rstream.Test{Size: 300_001, Count: 4, Iterations: 1, Verify: true}
	l := s.Listener(t)
	writer := lab.Guest(t, 1).Start(t, "%s", run.ClientCommand(l.Addr().(*net.TCPAddr).AddrPort()))

	checkPauseInSoftware(t, echo, labSoftwareRoCE.accept(t, l), writer, run)
	require.Equal(t, before, roce.SoftwareStats().NotReady, "a receiver was not ready")
}

// checkPauseOnDevices writes to the peer without reading its echo, until both ends stop reading.
func checkPauseOnDevices(t *testing.T) {
	withEchoPeer(t, func(here lab.Machine, peer echoPeer) {
		const notReady = "cat /sys/class/infiniband/rxe1/ports/1/hw_counters/{rcvd,send}_rnr_err"
		peer.openDevices(t)
		port := peer.listen(t, echoRequest{FailureTimeout: lab.GuestTimeout})
		var conns []*conn.Conn
		for _, b := range labDevices {
			c := peer.dial(t, b, port, conn.Dialer{FailureTimeout: lab.GuestTimeout})
			require.NoError(t, c.SetDeadline(time.Now().Add(lab.Patience+readerPause)))
			conns = append(conns, c)
		}
		before, data := here.Run(t, notReady), conntest.Bytes(2, 3<<20)

		var g errgroup.Group
		for _, c := range conns {
			var written atomic.Bool
			g.Go(func() error {
				defer written.Store(true)
				return conntest.WriteInPieces(c, data, 20_000)
			})
			g.Go(func() error {
				time.Sleep(readerPause)
				assert.False(t, written.Load(), "the writer did not wait")
				got := make([]byte, len(data))
				_, err := io.ReadFull(c, got)
				assert.True(t, bytes.Equal(data, got), "the bytes differ")
				return err
			})
		}
		require.NoError(t, g.Wait())
		require.Equal(t, before, here.Run(t, notReady), "a receiver was not ready")
	})
}
