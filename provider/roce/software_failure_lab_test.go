//go:build lab && linux

package roce_test

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
)

// failureTimeout is for connections between two processes at the host's speed.
const failureTimeout = time.Second

// noticedWithin is how soon a failure must be reported.
func noticedWithin(timeout time.Duration) time.Duration { return timeout * 3 / 2 }

var endlessRun = rstream.Test{Size: 70_001, Count: 1, Iterations: 1 << 20, Verify: true}

// failingAfter is onHost with a failure timeout.
func failingAfter(t *testing.T, timeout time.Duration) (conntest.Setup, *softib.Provider) {
	s, p := onHost(t, softib.Config{})
	s.Dialer.FailureTimeout, s.Listen.FailureTimeout = timeout, timeout
	return s, p
}

// dialEndless connects to a new rstream in guest 1.
func dialEndless(t *testing.T, s conntest.Setup) *conn.Conn {
	addr, _ := rstreamServer(t, lab.Guest(t, 1).Addr(rail), endlessRun)
	return dialAddr(t, s, addr)
}

// A failure is how and when some work on a stream ended.
type failure struct {
	err error
	at  time.Time
}

// startWork runs work in a goroutine, and reports its end on the channel.
func startWork(work func() error) <-chan failure {
	ended := make(chan failure, 1)
	go func() {
		err := work()
		ended <- failure{err, time.Now()}
	}()
	return ended
}

func drain(c net.Conn) func() error {
	return func() error {
		_, err := io.Copy(io.Discard, c)
		return err
	}
}

func flood(c net.Conn) func() error {
	return func() (err error) {
		for block := make([]byte, 64<<10); err == nil; {
			_, err = c.Write(block)
		}
		return err
	}
}

// requireLost calls cut, and checks that all the work then ends in time with ErrPeerLost.
func requireLost(t *testing.T, timeout time.Duration, cut func(), work ...<-chan failure) (cutAt time.Time) {
	t.Helper()
	time.Sleep(timeout / 3)
	before := time.Now()
	cut()
	cutAt = time.Now()
	for _, ended := range work {
		f := <-ended
		require.ErrorIs(t, f.err, conn.ErrPeerLost)
		require.WithinRange(t, f.at, before, cutAt.Add(noticedWithin(timeout)))
		t.Logf("noticed %v after the cut", f.at.Sub(cutAt))
	}
	return cutAt
}

func TestLabSoftwareCut(t *testing.T) {
	if runIfEchoer(t) {
		return
	}
	far := lab.Namespace(t)
	e := startEchoer(t, far, failureTimeout)
	for _, test := range []struct {
		name string
		cut  func(testing.TB, lab.Rail) func()
		busy bool
	}{
		{"Idle", far.Cut, false},
		{"Busy", far.Cut, true},
		{"ReturnOnly", far.CutOutbound, true},
	} {
		t.Run(test.name, func(t *testing.T) {
			s, _ := failingAfter(t, failureTimeout)
			c := dialAddr(t, s, e.addr)
			require.Positive(t, c.Info().DetectionTime)
			require.LessOrEqual(t, c.Info().DetectionTime, failureTimeout)
			requireEcho(t, c, 100)
			work := []<-chan failure{startWork(drain(c))}
			if test.busy {
				work = append(work, startWork(flood(c)))
			}
			cutAt := requireLost(t, failureTimeout, func() { test.cut(t, rail) }, work...)
			at, why := e.ended(t)
			require.Regexp(t, "peer (lost|disconnected)", why)
			require.Less(t, at.Sub(cutAt), noticedWithin(failureTimeout))
		})
	}

	t.Run("Close", func(t *testing.T) {
		s, _ := failingAfter(t, failureTimeout)
		c := dialAddr(t, s, e.addr)
		far.Cut(t, rail)
		_, _ = c.Write([]byte("last words"))
		start := time.Now()
		require.Error(t, c.Close())
		require.Less(t, time.Since(start), noticedWithin(failureTimeout))
	})

	t.Run("Reboot", func(t *testing.T) {
		s, _ := failingAfter(t, failureTimeout)
		c := dialAddr(t, s, e.addr)
		requireEcho(t, c, 100)
		ended := startWork(drain(c))
		e.Kill()
		killed := time.Now()
		startEchoerAt(t, far, e.addr, failureTimeout)
		f := <-ended
		require.ErrorIs(t, f.err, conn.ErrPeerLost)
		require.Less(t, f.at.Sub(killed), noticedWithin(failureTimeout))
		requireEcho(t, dialAddr(t, s, e.addr), 100)
	})
}

func TestLabSoftwareCutFromRstream(t *testing.T) {
	guest := lab.Guest(t, 1)
	for name, work := range map[string]func(c net.Conn) func() error{
		"Idle": drain,
		"Busy": func(c net.Conn) func() error {
			return func() error { _, err := endlessRun.Client(c); return err }
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, _ := failingAfter(t, lab.GuestTimeout)
			requireLost(t, lab.GuestTimeout, func() { guest.Cut(t, rail) }, startWork(work(dialEndless(t, s))))
		})
	}
}

func TestLabSoftwareSurvivesOutage(t *testing.T) {
	if runIfEchoer(t) {
		return
	}
	far, guest := lab.Namespace(t), lab.Guest(t, 1)
	e := startEchoer(t, far, failureTimeout)
	s, _ := failingAfter(t, failureTimeout)
	idle, busy := dialAddr(t, s, e.addr), dialAddr(t, s, e.addr)
	s.Dialer.FailureTimeout = lab.GuestTimeout
	toRstream := dialEndless(t, s)
	work := []<-chan failure{
		startWork(func() error { _, err := endlessRun.Client(toRstream); return err }),
		// An echoer can act as the server of any rstream test.
		startWork(func() error { _, err := endlessRun.Client(busy); return err }),
	}
	require.Positive(t, far.Outage(t, rail, failureTimeout/4))
	require.Positive(t, guest.Outage(t, rail, lab.GuestTimeout/4))
	time.Sleep(lab.GuestTimeout)

	requireEcho(t, idle, 100)
	for i, c := range []*conn.Conn{toRstream, busy} {
		before := c.Stats().BytesReceived
		endedOrProgressed := func() bool { return len(work[i]) > 0 || c.Stats().BytesReceived > before }
		require.Eventually(t, endedOrProgressed, lab.Patience, time.Millisecond)
		if len(work[i]) > 0 {
			t.Fatal((<-work[i]).err)
		}
	}
}
