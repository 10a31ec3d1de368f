//go:build lab

package conn_test

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// A timeoutTest holds the connections of one check that uses a short failure timeout.
type timeoutTest struct {
	peer     echoPeer
	timeout  time.Duration
	port     uint16
	conns    []*conn.Conn
	accepted []time.Time
}

// openDevices keeps the devices of both guests open. Opening one takes a guest too
// long for a timed dial.
func (p echoPeer) openDevices(t *testing.T) {
	for _, b := range labDevices {
		p.dial(t, b, p.listen(t, echoRequest{FailureTimeout: time.Hour}), conn.Dialer{FailureTimeout: time.Hour})
	}
}

// dial connects through each device, and notes a time by which the peer had accepted.
func (l *timeoutTest) dial(devices ...labBackend) error {
	for _, b := range devices {
		d := conn.Dialer{Backend: b.backend, FailureTimeout: l.timeout}
		c, err := d.Dial(b.rail.Network(), l.peer.address(b, l.port))
		if err != nil {
			return err
		}
		l.conns = append(l.conns, c.(*conn.Conn))
		if err := errors.Join(c.SetDeadline(time.Now().Add(30*l.timeout)), conntest.Echo(c, []byte("hello"))); err != nil {
			return err
		}
		l.accepted = append(l.accepted, time.Now())
	}
	return nil
}

// TestLabDeviceFailureTimeout checks that a cut is noticed in time, and that a
// short outage is not taken for one.
func TestLabDeviceFailureTimeout(t *testing.T) {
	withEchoPeer(t, func(_ lab.Machine, peer echoPeer) {
		peer.openDevices(t)
		run := func(t *testing.T, check func(l *timeoutTest) error) {
			port := peer.listen(t, echoRequest{FailureTimeout: lab.GuestTimeout})
			l := &timeoutTest{peer: peer, timeout: lab.GuestTimeout, port: port}
			defer func() {
				for _, c := range l.conns {
					c.Abort()
				}
			}()
			require.NoError(t, check(l))
		}
		for name, cut := range map[string]cutFunc{"Cut": lab.Machine.Cut, "CutReturn": lab.Machine.CutOutbound} {
			t.Run(name, func(t *testing.T) {
				eachLabDevice(t, func(t *testing.T, b labBackend) {
					run(t, func(l *timeoutTest) error { return l.checkCut(t, b, cut) })
				})
			})
		}
		t.Run("ShortCut", func(t *testing.T) {
			eachLabDevice(t, func(t *testing.T, b labBackend) {
				run(t, func(l *timeoutTest) error { return l.checkShortCut(t, b) })
			})
		})
		t.Run("Close", func(t *testing.T) {
			eachLabDevice(t, func(t *testing.T, b labBackend) {
				run(t, func(l *timeoutTest) error { return l.checkClose(t, b) })
			})
		})
	})
}

type cutFunc func(lab.Machine, testing.TB, lab.Rail) (restore func())

// checkCut cuts an idle connection and a busy one.
func (l *timeoutTest) checkCut(t *testing.T, b labBackend, cut cutFunc) error {
	if err := l.dial(b, b); err != nil {
		return err
	}
	conns := l.conns
	ends := []<-chan streamEnd{awaitEnd(conns[0], false), awaitEnd(conns[1], true)}
	time.Sleep(l.timeout / 4)
	if len(ends[0])+len(ends[1]) > 0 {
		return errors.New("a connection ended before the cut")
	}
	defer cut(l.peer.Machine, t, b.rail)()
	cutAt := time.Now()

	for i, name := range []string{"idle", "busy"} {
		ours, theirs := <-ends[i], l.peer.report(t, conns[i])
		took := []time.Duration{ours.at.Sub(cutAt), l.accepted[i].Add(theirs.Lifetime).Sub(cutAt)}
		t.Logf("%s: the dialer failed after %v and the listener after at most %v", name, took[0], took[1])
		if !errors.Is(ours.err, conn.ErrPeerLost) || !theirs.PeerLost || slices.Max(took) > l.timeout*3/2 {
			return fmt.Errorf("%s: after %v, with %w and %s", name, took, ours.err, theirs.Err)
		}
	}
	return nil
}

func (l *timeoutTest) checkShortCut(t *testing.T, b labBackend) error {
	if err := l.dial(b, b); err != nil {
		return err
	}
	idle, busy := l.conns[0], l.conns[1]
	ended := awaitEnd(busy, true)
	dropped := l.peer.Outage(t, b.rail, l.timeout/4)
	time.Sleep(l.timeout)
	if len(ended) > 0 {
		return (<-ended).err
	}
	if dropped == 0 {
		return errors.New("nothing was dropped")
	}
	return conntest.Echo(idle, []byte("still there"))
}

// checkClose closes with data that a dead peer will never take. Close interrupts a Read,
// so it leaves the data to the background, which gives up in time.
func (l *timeoutTest) checkClose(t *testing.T, b labBackend) error {
	if err := l.dial(b); err != nil {
		return err
	}
	c := l.conns[0]
	// A proof of the echo that came in after Close had begun would show the peer to be alive.
	if err := c.Flush(t.Context()); err != nil {
		return err
	}
	blocked := awaitEnd(c, false)
	defer l.peer.Cut(t, b.rail)()
	if _, err := c.Write([]byte("last words")); err != nil {
		return err
	}
	began, before := time.Now(), conn.ReadProcessStats()
	err := c.Close()
	read := <-blocked
	if !errors.Is(err, conn.ErrUnproven) || !errors.Is(read.err, net.ErrClosed) {
		return fmt.Errorf("after %v Close gave %w, and Read %w", time.Since(began), err, read.err)
	}
	if err := conn.WaitForCloses(t.Context()); err != nil {
		return err
	}
	took, abandoned := time.Since(began), conn.ReadProcessStats().AbandonedCloses-before.AbandonedCloses
	if took > l.timeout*3/2 || abandoned != 1 {
		return fmt.Errorf("after %v, %d closes had been abandoned", took, abandoned)
	}
	return nil
}
