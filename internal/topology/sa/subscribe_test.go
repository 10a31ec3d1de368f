package sa

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

func TestSubscriptionsLastFromNewToClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSubnet(1, 1, 0)
		s.toSA = dropAll
		c := s.connect(t)
		changes := watch(t, c)
		time.Sleep(time.Minute)
		s.set(func() { s.toSA = nil })
		time.Sleep(time.Minute)
		assert.Equal(t, []verbs.Change{pathChanged}, changes(), "traps may have been missed")
		for _, trap := range traps {
			assert.Len(t, s.Subscribers(trap), 1)
		}

		// The subnet manager restarts.
		s.Handle(firstHostLID, samad.Message{
			Method: samad.Set, Attribute: samad.AttrInformInfo, Data: samad.Encode(samad.InformInfo{Trap: samad.TrapPortUp}),
		}.Marshal())
		require.Empty(t, s.Subscribers(samad.TrapPortUp))
		time.Sleep(2 * renewInterval)
		assert.Len(t, s.Subscribers(samad.TrapPortUp), 1)

		require.NoError(t, c.Close())
		for _, trap := range traps {
			assert.Empty(t, s.Subscribers(trap))
		}
	})
}

type queueWithoutReports struct{ *Queue }

func (queueWithoutReports) Reports() error { return errors.New("another process has them") }

func TestWithoutReportsTheClientPollsAndSaysSo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSubnet(1, 2, 0)
		c := New(queueWithoutReports{s.queue})
		changes := watch(t, c)
		assert.Contains(t, mustList(t, c, to(1))[0].Notes[0], "another process has them")
		time.Sleep(pollInterval * 5 / 4)
		assert.Equal(t, []verbs.Change{pathChanged}, changes())
		require.NoError(t, c.Close())
		assert.Zero(t, s.Requests(samad.AttrInformInfo), "the other process's subscriptions are left alone")
	})
}
