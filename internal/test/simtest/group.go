package simtest

import (
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// A Group runs activities on connection ends, and records how and when each fails.
type Group struct {
	Ends   []*End
	wg     sync.WaitGroup
	failed atomic.Pointer[End] // the first end that failed
}

// An End is one end of a connection in a Group.
type End struct {
	*conn.Conn
	err error
	at  time.Time
}

// Start adds c to the group, and runs activity on it in a new goroutine.
func (g *Group) Start(c *conn.Conn, activity Activity) {
	e := &End{Conn: c}
	g.Ends = append(g.Ends, e)
	g.wg.Go(func() {
		e.err = activity(c, c.Info().FailureTimeout)
		e.at = time.Now()
		g.failed.CompareAndSwap(nil, e)
	})
}

// StartLoads opens a connection for each load, and starts both of its ends.
func StartLoads(t *testing.T, s conntest.Setup, loads ...Load) *Group {
	g := new(Group)
	l := s.Listener(t)
	var conns [][2]*conn.Conn
	for range loads {
		conns = append(conns, [2]*conn.Conn{s.Dial(t, l), conntest.Accept(t, l)})
	}
	for i, load := range loads {
		g.Start(conns[i][0], load[0])
		g.Start(conns[i][1], load[1])
	}
	t.Cleanup(g.Stop)
	return g
}

// Stop aborts every connection, and waits for the activities to return.
func (g *Group) Stop() {
	for _, e := range g.Ends {
		e.Abort()
	}
	g.wg.Wait()
}

// RequireAlive checks that no end has failed.
func (g *Group) RequireAlive(t *testing.T) {
	t.Helper()
	if e := g.failed.Load(); e != nil {
		require.NoError(t, e.err)
	}
}

// RequireLost checks that a fault which has just begun fails every end in time.
func (g *Group) RequireLost(t *testing.T) {
	t.Helper()
	g.RequireAlive(t)
	start, timeout := time.Now(), g.Ends[0].Info().FailureTimeout
	time.Sleep(2 * timeout)
	g.Stop()
	for i, e := range g.Ends {
		bound := e.Info().DetectionTime
		require.LessOrEqual(t, bound, timeout)
		require.LessOrEqual(t, e.at.Sub(start), bound, "end %d: %v", i, e.err)
		require.ErrorIs(t, e.err, conn.ErrPeerLost, "end %d", i)
		require.False(t, os.IsTimeout(e.err))
	}
}

// RequireFailures waits for a group of one connection to fail. It checks the error
// and the delay of the dialing end, and then those of the accepting end.
func (g *Group) RequireFailures(t *testing.T, since time.Time, want [2]error, within [2]time.Duration) {
	t.Helper()
	g.wg.Wait()
	for i, e := range g.Ends {
		require.ErrorIs(t, e.err, want[i])
		require.LessOrEqual(t, e.at.Sub(since), within[i], e.err)
	}
}
