package dial_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var twoSeconds = verbs.Options{FailureTimeout: 2 * time.Second}

func TestAProbeLastsAsLongAsItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFabricDial(t, 1)
		d.listen(t)
		path := d.path(t, 0)
		d.A.LoseResolutions(2)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		c, err := dial.Probe(ctx, simtest.Provider(d.A), path, twoSeconds)
		require.NoError(t, err)
		defer c.Close()
		assert.Equal(t, path.Remote.Addr(), c.Addresses[0].Addr)

		time.Sleep(twoSeconds.FailureTimeout)
		latency, err := c.Latency()
		require.NoError(t, err, "the timeout of connecting ended the probe")
		assert.InDelta(t, 4*ms, latency, float64(ms/2))

		cancel()
		synctest.Wait()
		_, err = c.Latency()
		assert.ErrorContains(t, err, "the probe connected, and then failed")
	})
}

func TestProbeBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newFake(fails(errLostQuery))
		start := time.Now()
		_, err := dial.Probe(t.Context(), p, p.path("a"), twoSeconds)
		assert.ErrorIs(t, err, errLostQuery)
		assert.Equal(t, 2*time.Second, time.Since(start))
		requireBackoff(t, p.tried(), 4*ms, 8*ms, 16*ms, 32*ms, 64*ms, 128*ms, 200*ms)
	})
}

func TestProbeErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newFake(fails(errNoListener))
		_, err := dial.Probe(t.Context(), p, p.path("a"), twoSeconds)
		assert.ErrorIs(t, err, verbs.ErrNoListener)
		assert.Len(t, p.tried(), 1)

		p.set(hangs)
		_, err = dial.Probe(t.Context(), p, p.path("a"), twoSeconds)
		assert.EqualError(t, err, "peer unreachable: no answer within 2s")

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = dial.Probe(ctx, p, p.path("a"), twoSeconds)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.NotErrorIs(t, err, verbs.ErrUnreachable, "the caller's deadline says nothing about the path")
	})
}
