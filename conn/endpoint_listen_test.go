package conn_test

import (
	"errors"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/qos"
)

// checkFullBacklog checks that a dialer is told that the listener is busy, tries again,
// and connects once there is room.
func checkFullBacklog(t endpointTest) {
	t.Listen.Backlog = 1
	l := t.listen()
	told := make(chan error, 1)
	t.Dialer.Trace = &conn.Trace{Retry: func(a conn.Attempt, _ time.Duration) {
		if errors.Is(a.Err, conn.ErrBusy) && len(told) == 0 {
			told <- a.Err
		}
	}}
	results := make(chan error, 2)
	for range cap(results) {
		go func() {
			ep, err := t.Dialer.DialEndpoint(t.ctx, t.Network, l.Addr().String(), conn.EndpointConfig{})
			if err == nil {
				t.Cleanup(ep.Abort)
			}
			results <- err
		}()
	}
	select {
	case err := <-told:
		rejection, ok := errors.AsType[*conn.RejectError](err)
		require.True(t, ok)
		require.Empty(t, rejection.Data, "the application sent none")
	case err := <-results:
		t.Fatalf("a dial ended with %v", err)
	}
	for range cap(results) {
		req, err := l.Next(t.ctx)
		require.NoError(t, err)
		t.accept(req, conn.EndpointConfig{})
		require.NoError(t, <-results)
	}
}

func TestAFullEndpointBacklog(t *testing.T) {
	setups := map[string]conntest.Setup{"SoftwareIWARP": softwareIWARP()}
	if runtime.GOOS == "linux" {
		setups["SoftwareRoCE"] = over(roce.Software(roce.Config{}), conntest.Loopback().String()+":0")
	}
	for name, s := range setups {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			checkFullBacklog(newEndpointTest(t, s))
		})
	}
}

func TestAnEndpointListenerThatStaysBusy(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.Listen.Backlog = 1
		e := newEndpointTest(t, h.Setup)
		address := e.listen().Addr().String()
		patient := h.Dialer
		patient.FailureTimeout = time.Minute
		go func() { _, _ = patient.DialEndpoint(e.ctx, h.Network, address, conn.EndpointConfig{}) }()
		time.Sleep(handshake)

		start := time.Now()
		_, err := h.Dialer.DialEndpoint(e.ctx, h.Network, address, conn.EndpointConfig{})
		requireFatal(t, err, "dial", conn.ErrBusy)
		require.ErrorContains(t, err, "busy")
		require.InDelta(t, 10*time.Second, time.Since(start), float64(time.Second))
	})
}

func TestRequestsThatWaitForNextHoldUpNoProbeAndNoOtherPort(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		e := newEndpointTest(t, h.Setup)
		address := e.listen().Addr().String()
		for range 100 {
			go func() { _, _ = h.Dialer.DialEndpoint(e.ctx, h.Network, address, conn.EndpointConfig{}) }()
		}
		time.Sleep(handshake)

		start := time.Now()
		paths, err := (&pathsel.Config{Providers: h.a.Providers()}).Enumerate(e.ctx, h.Network, address)
		require.NoError(t, err)
		require.Equal(t, qos.Measured, paths[0].Latency.Source)
		e.pair()
		require.Less(t, time.Since(start), time.Second)
	})
}

func TestOnlyOneValueOfPrivateDataIsReserved(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		e := newEndpointTest(t, h.Setup)
		l := e.listen()
		for data, want := range map[string]error{"RDMC\x01\x02": nil, verbs.BusyData + "!": nil, verbs.BusyData: os.ErrInvalid} {
			req, outcome := e.dial(l, conn.EndpointConfig{})
			require.ErrorIs(t, req.Reject([]byte(data)), want)
			_, err := outcome()
			require.ErrorIs(t, err, conn.ErrRejected)
			require.NotErrorIs(t, err, conn.ErrBusy)
		}
	})
}
