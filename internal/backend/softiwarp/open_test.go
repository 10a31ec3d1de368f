package softiwarp

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestInfoReportsWhatTCPLacks(t *testing.T) {
	cfg := conformance.Config()
	cfg.Timers = qos.Timers{CM: qos.CMTimers{Retries: 3}, QP: qos.QPTimers{AckTimeout: time.Second}, Keepalive: -1}
	l := listen(t, Config{}, verbs.ListenConfig{})
	path, err := New(Config{}).Route(t.Context(), verbs.Query{Remote: l.Addr()})
	require.NoError(t, err)
	path.FlowLabel = 5
	q, err := New(Config{}).NewQP(t.Context(), path, cfg)
	require.NoError(t, err)
	defer q.Close()
	done := startConnect(t, q)
	server, err := acceptOne(t, l, conformance.Config())
	require.NoError(t, errors.Join(err, (<-done).err))

	info := q.Info()
	require.Len(t, info.Unapplied, 3)
	for i, name := range []string{"Timers.CM.Retries ", "Timers.QP.AckTimeout ", "Path.FlowLabel "} {
		require.Contains(t, info.Unapplied[i], name)
	}
	require.Equal(t, qos.Timers{Keepalive: -1}, info.Timers)
	require.Zero(t, info.DetectionTime)
	require.Empty(t, server.Info().Unapplied)
	require.Equal(t, qos.DefaultFailureTimeout, server.Info().DetectionTime)
}
