package conn_test

import (
	"math"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Each timer is at an end of the range that is accepted.
func TestExtremeTimersWork(t *testing.T) {
	longest := qos.Timeout(31)
	setups := map[string]func(*testing.T) conntest.Setup{
		"software iWARP": func(*testing.T) conntest.Setup { return softwareIWARP() },
		"simulated":      func(t *testing.T) conntest.Setup { return simtest.Pair(t, simfabric.Config{}, 1).Setup() },
	}
	if runtime.GOOS == "linux" {
		setups["software RoCE"] = func(*testing.T) conntest.Setup {
			return over(roce.Software(roce.Config{SocketBuffer: math.MaxInt}), conntest.Loopback().String()+":0")
		}
	}
	for name, timers := range map[string]qos.Timers{
		"longest keepalive": {Keepalive: math.MaxInt64},
		"all longest": {
			Keepalive: math.MaxInt64,
			CM:        qos.CMTimers{ResolveTimeout: longest, ResponseTimeout: longest, Retries: 15},
			QP:        qos.QPTimers{AckTimeout: longest, Retries: 7, RNRDelay: qos.RNRDelay(0), RNRRetries: 7},
		},
		"most negative": {
			Keepalive: math.MinInt64,
			CM:        qos.CMTimers{Retries: math.MinInt},
			QP:        qos.QPTimers{Retries: math.MinInt, RNRRetries: math.MinInt},
		},
	} {
		for backend, setup := range setups {
			for _, timeout := range []time.Duration{0, 24 * time.Hour} {
				t.Run(name+"/"+backend+"/"+timeout.String(), func(t *testing.T) {
					s := setup(t)
					s.Dialer.Timers, s.Listen.Timers = timers, timers
					s.Dialer.FailureTimeout, s.Listen.FailureTimeout = timeout, timeout
					client, server := s.Pair(t)
					info := client.Info()
					require.LessOrEqual(t, info.Timers.Keepalive, 24*time.Hour)
					if timers.Keepalive > 0 {
						require.Greater(t, info.DetectionTime, info.Timers.Keepalive)
					} else {
						require.Zero(t, info.DetectionTime)
					}
					simtest.Exchange(t, client, server, 1000)
				})
			}
		}
	}
}
