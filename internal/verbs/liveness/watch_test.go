package liveness

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const limit = 16 * time.Second

// A member is a connection that hears its peer until a given time.
type member struct {
	Watch
	deafFrom     time.Time
	polls, wakes atomic.Int64
}

func (m *member) Wake() { m.wakes.Add(1) }

func (m *member) LastHeard() time.Time {
	m.polls.Add(1)
	if now := time.Now(); now.Before(m.deafFrom) {
		return now
	}
	return m.deafFrom
}

func join(table *Table[string], key string, hearsFor time.Duration) *member {
	m := &member{Watch: Watch{Limit: limit}, deafFrom: time.Now().Add(hearsFor)}
	table.Join(key, &m.Watch, m)
	return m
}

// check checks a member that has heard nothing since deafFrom.
func (m *member) check() (time.Duration, error) {
	return m.Check(time.Now(), Evidence{Heard: m.deafFrom, Progressed: m.deafFrom})
}

// untilLost checks m when it asks for that, and returns how long it lasted.
func (m *member) untilLost(t *testing.T) (time.Duration, error) {
	t.Helper()
	start := time.Now()
	for {
		left, err := m.check()
		if err != nil {
			require.ErrorIs(t, err, verbs.ErrPeerLost)
			return time.Since(start), err
		}
		time.Sleep(m.Schedule(time.Now(), left))
	}
}

func TestOthersKeepASilentConnection(t *testing.T) {
	for name, c := range map[string]struct {
		key            string
		hearsFor, want time.Duration
		text           string
	}{
		"DeadPeer":     {"path", 0, 15 * time.Second, "no answer for 15s"},
		"DiesLater":    {"path", 40 * time.Second, 55 * time.Second, "no answer for 15s"},
		"Stalled":      {"path", time.Hour, 92 * time.Second, "still heard from"},
		"AnotherPeers": {"other", time.Hour, 15 * time.Second, "no answer for 15s"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var table Table[string]
				join(&table, c.key, c.hearsFor)
				took, err := join(&table, "path", 0).untilLost(t)
				require.Equal(t, c.want, took)
				require.LessOrEqual(t, took, StallLimit(limit))
				require.ErrorContains(t, err, c.text)
			})
		})
	}
}

func TestEvidenceOutlivesItsConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table[string]
		m := join(&table, "path", 0)
		time.Sleep(10 * time.Second)
		table.Report("path", &member{deafFrom: time.Now()})
		table.Report("other", &member{})
		require.True(t, m.Starved(time.Now(), m.deafFrom))
		took, _ := m.untilLost(t)
		require.Equal(t, 15*time.Second, took)
		m.Leave()
		require.Empty(t, table.paths)
	})
}

func TestPausesAreNotSilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &member{Watch: Watch{Limit: limit}, deafFrom: time.Now()}
		_, err := m.check()
		require.NoError(t, err)
		time.Sleep(m.Schedule(time.Now(), 2*time.Second) + time.Hour)
		took, _ := m.untilLost(t)
		require.Equal(t, 13*time.Second, took)
	})
}

func TestSilenceCountsFromTheQuestion(t *testing.T) {
	now := time.Now()
	w := Watch{Limit: limit}
	left, err := w.Check(now, Evidence{Heard: now.Add(-time.Hour), Asked: now.Add(-time.Second)})
	require.NoError(t, err)
	require.Equal(t, 14*time.Second, left)
}

func TestOneConnectionWatchesForTheRest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table[string]
		first := join(&table, "path", 0)
		require.Equal(t, Alone, first.Duty())
		second, third := join(&table, "path", 0), join(&table, "path", 0)
		patient := &member{Watch: Watch{Limit: 2 * limit}}
		table.Join("path", &patient.Watch, patient)
		synctest.Wait()
		require.Equal(t, []Duty{Watching, Covered, Covered, Watching}, []Duty{first.Duty(), second.Duty(), third.Duty(), patient.Duty()})
		require.EqualValues(t, 1, first.wakes.Load())

		first.Leave()
		synctest.Wait()
		require.Equal(t, Watching, second.Duty())
		require.Equal(t, []int64{1, 0}, []int64{second.wakes.Load(), third.wakes.Load()})
	})
}

func TestLosingAPeerCostsEachConnectionOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table[string]
		members := make([]*member, 1000)
		for i := range members {
			members[i] = join(&table, "path", 0)
		}
		time.Sleep(limit)
		for _, m := range members {
			_, err := m.check()
			require.Error(t, err)
		}
		synctest.Wait()
		for _, m := range members[1:] {
			require.Equal(t, []int64{1, 1}, []int64{m.polls.Load(), m.wakes.Load()})
		}
	})
}
