package rdmacore

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestRoundReadDepths(t *testing.T) {
	for _, test := range []struct {
		driver                       driver
		limit                        int32
		agreed, initiator, responder uint8
	}{
		{driverMLX5, 16, 0, 0, 0},
		{driverMLX5, 16, 1, 1, 1},
		{driverMLX5, 16, 6, 4, 8},
		{driverMLX5, 16, 16, 16, 16},
		{driverRXE, 128, 100, 64, 128},
		{driverBnxtRE, 126, 100, 100, 126},
		{driverIRDMA, 256, 200, 200, 255},
	} {
		attr := ffi.QPAttr{InitiatorDepth: test.agreed, ResponderDepth: test.agreed}
		roundReadDepths(&attr, &ffi.DeviceAttr{MaxResponder: test.limit}, new(quirksOf(false, test.driver)))
		require.Equal(t, []uint8{test.initiator, test.responder}, []uint8{attr.InitiatorDepth, attr.ResponderDepth}, test)
	}
}

func TestOnlyIWARPAdaptersNeedRemoteWriteForReads(t *testing.T) {
	for d, want := range map[driver]bool{driverCXGB4: true, driverSIW: false} {
		caps := capsFor(verbs.QPConfig{}, new(ffi.DeviceAttr), new(quirksOf(true, d)), true)
		require.Equal(t, want, caps.Quirks.ReadSinkNeedsRemoteWrite, d)
	}
}

func TestUsualFailureTimeoutsHoldOnConnectX(t *testing.T) {
	mlx5 := quirksOf(false, driverMLX5)
	for _, seconds := range []time.Duration{5, 10, 20, 30, 60} {
		timeout := seconds * time.Second
		timers, unapplied := effectiveTimers(verbs.Options{FailureTimeout: timeout}, RoCE, &mlx5)
		require.Empty(t, unapplied)
		require.Equal(t, timeout, detectionTime(timers, timeout, false, &mlx5))
		require.Greater(t, time.Duration(timers.QP.Retries)*timers.QP.AckTimeout, timeout/4, "the last retry")
	}
}

func TestDetectionTimeAllowsForConnectXsFloor(t *testing.T) {
	const timeout = time.Second
	timers := qos.Timers{}.Derive(timeout)
	mlx5, irdma := quirksOf(false, driverMLX5), quirksOf(false, driverIRDMA)
	require.Equal(t, timeout, detectionTime(timers, timeout, true, &mlx5))
	require.Equal(t, timeout, detectionTime(timers, timeout, false, &irdma))
	require.InDelta(t, 0.25+7*2*0.268, detectionTime(timers, timeout, false, &mlx5).Seconds(), 0.01)

	options := verbs.Options{Timers: qos.Timers{QP: qos.QPTimers{AckTimeout: qos.Timeout(14)}}}
	_, unapplied := effectiveTimers(options, RoCE, &mlx5)
	require.Equal(t, []string{"Timers.QP.AckTimeout is not in force: ConnectX's firmware may raise it to 268ms"}, unapplied)
}
