package softiwarp

import (
	"errors"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestTimeoutsKeepTheBound(t *testing.T) {
	for timeout := 100 * ms; timeout < 1000*time.Hour; timeout += timeout / 37 {
		for _, useTCPInfo := range []bool{true, false} {
			s := newTimeouts(verbs.Options{FailureTimeout: timeout}, useTCPInfo)
			if useTCPInfo || timeout >= 1334*ms { // below that, whole seconds are too coarse
				require.LessOrEqual(t, s.limit, timeout, "%+v", s)
			}
			if s.tcpProbeInterval == 0 {
				require.True(t, timeout < qos.DefaultFailureTimeout || s.keepalive > time.Hour, "idle connections cost CPU at %v", timeout)
				continue
			}
			// When TCP alone gives up on an idle peer, and when it last probes.
			end := s.keepalive + time.Duration(s.tcpProbeCount)*s.tcpProbeInterval
			last := end - s.tcpProbeInterval
			if useTCPInfo {
				end, last = s.retransmit+s.tcpProbeInterval, s.retransmit-s.tcpProbeInterval
			} else {
				end += s.retransmit // after a write at the last moment
			}
			require.LessOrEqual(t, end, timeout, "%+v", s)
			require.Greater(t, last, s.keepalive+timeout/4, "%v: %+v", timeout, s)
			require.Zero(t, s.keepalive%time.Second)
		}
	}
}

func TestTimeoutsKeepTheUsersKeepalive(t *testing.T) {
	for keepalive, limit := range map[time.Duration]time.Duration{
		150 * ms: 10 * time.Second, 2 * time.Second: 10 * time.Second, 30 * time.Second: 35 * time.Second,
	} {
		s := newTimeouts(verbs.Options{Timers: qos.Timers{Keepalive: keepalive}}, true)
		require.Equal(t, keepalive, s.keepalive)
		require.Equal(t, limit, s.limit)
	}
}

// OpenBSD and Windows Server 2016 refuse TCP's keepalive, and gVisor's counts are zero.
func TestWritesProbeWhereTCPCannot(t *testing.T) {
	require.True(t, isCounted(tcpInfo{segmentsIn: 1}, nil))
	synctest.Test(t, func(t *testing.T) {
		refuse := func(net.KeepAliveConfig) error { return errors.ErrUnsupported }
		times := chooseTimeouts(verbs.Options{}, isCounted(tcpInfo{}, nil), refuse)
		require.False(t, times.useTCPInfo)
		require.LessOrEqual(t, times.limit, qos.DefaultFailureTimeout)
		s := &modelSocket{}
		start := time.Now()
		s.open(t, verbs.Options{}, times, negotiated{}, nil)
		time.Sleep(qos.DefaultFailureTimeout)
		probes := s.writeTimes(start)
		require.NotEmpty(t, probes)
		require.LessOrEqual(t, probes[0]+s.tcpLimit(), qos.DefaultFailureTimeout)
	})
}
