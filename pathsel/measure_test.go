package pathsel_test

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestMeasuredFigures(t *testing.T) {
	inWorld(t, rails(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		w.a.Port(0).Link().To(w.a.Port(0)).Impair(simfabric.Faults{Delay: 200 * time.Microsecond, Rate: 50 * qos.Mbps})
		p := w.list()[0]
		assert.InEpsilon(t, 200*time.Microsecond+3*hop, p.Latency.Value, 0.2)
		assert.Equal(t, reported(100*qos.Gbps), p.Bandwidth)

		w.Probe = pathsel.ProbeUnknownBandwidth
		assert.Equal(t, reported(100*qos.Gbps), w.list()[0].Bandwidth)
	})
	inWorld(t, rails(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		w.a.Port(0).Link().Impair(simfabric.Faults{Rate: 200 * qos.Mbps})
		w.b.Port(0).Link().From(w.b.Port(0)).Impair(simfabric.Faults{Rate: 50 * qos.Mbps, Queue: time.Second})
		w.Probe = pathsel.ProbeBandwidth
		p := w.list()[0]
		assert.Equal(t, qos.Measured, p.Bandwidth.Source, p.Notes)
		assert.InEpsilon(t, 50e6, float64(p.Bandwidth.Value), 0.1, "the slower direction counts")
	})
}

func TestProbesNeverSurface(t *testing.T) {
	var seen sync.Map
	lc := conn.ListenConfig{Trace: &conn.Trace{Connected: func(conn.Info) { seen.Store("connected", nil) }}}
	inWorld(t, rails(2), lc, func(t *testing.T, w *world) {
		var wg sync.WaitGroup
		for range 20 {
			wg.Go(func() {
				paths, err := w.Enumerate(t.Context(), "rdma", w.address)
				assert.NoError(t, err)
				assert.Len(t, reached(paths), 2)
			})
		}
		wg.Wait()
		time.Sleep(time.Minute)
		assert.Zero(t, w.server.accepted.Load())
		_, traced := seen.Load("connected")
		assert.False(t, traced)
		w.dialAndEcho(nil)
		assert.EqualValues(t, 1, w.server.accepted.Load())
	})
}

func TestProbesPassAFullBacklog(t *testing.T) {
	inWorld(t, rails(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		l, err := (&conn.ListenConfig{Providers: w.b.Providers(), Backlog: 1}).Listen(t.Context(), "rdma", ":7472")
		require.NoError(t, err)
		defer l.Close()
		w.address = "10.1.0.2:7472"
		d := w.dialer(nil)
		c, err := d.Dial("rdma", w.address)
		require.NoError(t, err)
		defer c.Close()
		assert.Equal(t, qos.Measured, w.list()[0].Latency.Source)
	})
}
