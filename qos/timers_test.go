package qos_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/qos"
)

func TestTimeoutAndExponent(t *testing.T) {
	assert.Equal(t, 4096*time.Nanosecond, qos.Timeout(0))
	assert.Equal(t, 67108864*time.Nanosecond, qos.Timeout(14))
	assert.Equal(t, qos.Timeout(31), qos.Timeout(255))
	for e := uint8(1); e < 31; e++ {
		assert.Equal(t, e, qos.Exponent(qos.Timeout(e)))
		assert.Equal(t, e+1, qos.Exponent(qos.Timeout(e)+1))
	}
	assert.EqualValues(t, 1, qos.Exponent(0), "0 would turn the timer off")
	assert.EqualValues(t, 31, qos.Exponent(1000*time.Hour))
	assert.EqualValues(t, 31, qos.AckExponent(255))
}

func TestRNRDelay(t *testing.T) {
	// The delays of the RNR NAK timer field, in microseconds.
	for code, us := range []time.Duration{
		655360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920,
		2560, 3840, 5120, 7680, 10240, 15360, 20480, 30720, 40960, 61440, 81920, 122880, 163840, 245760, 327680, 491520,
	} {
		assert.Equal(t, us*time.Microsecond, qos.RNRDelay(uint8(code)))
		assert.EqualValues(t, code, qos.RNRCode(us*time.Microsecond))
		assert.EqualValues(t, code, qos.RNRCode(us*time.Microsecond-1))
	}
	assert.EqualValues(t, 0, qos.RNRCode(time.Hour))
}

func TestDeriveKeepsTheFailureTimeout(t *testing.T) {
	for limit := time.Millisecond; limit < 24*time.Hour; limit += limit / 7 {
		d := qos.Timers{}.Derive(limit)
		require.NoError(t, d.Validate(), limit)
		require.LessOrEqual(t, d.Keepalive+d.QP.GiveUp(), limit, "a dead peer is noticed")
		require.Greater(t, d.QP.GiveUp()-d.QP.AckTimeout, limit/4, "a short outage is survived")
		require.LessOrEqual(t, d.CM.GiveUp(), limit)
		require.Less(t, d.QP.Retries, 7, "rxe takes 7 to mean for ever")
		require.Equal(t, d, d.Derive(limit))
	}
}

func TestDeriveKeepsWhatWasSet(t *testing.T) {
	set := qos.Timers{Keepalive: -1, QP: qos.QPTimers{AckTimeout: 50 * time.Millisecond, Retries: -1, RNRDelay: 50 * time.Microsecond}}
	d := set.Derive(time.Second)
	assert.Equal(t, qos.QPTimers{AckTimeout: qos.Timeout(14), Retries: -1, RNRDelay: 60 * time.Microsecond, RNRRetries: 7}, d.QP)
	assert.Equal(t, qos.Timeout(14), d.QP.GiveUp())
	assert.Equal(t, time.Second, d.Patience(time.Second))
	assert.Equal(t, time.Second/2, qos.Timers{Keepalive: time.Hour}.Patience(time.Second))
}

func TestTimersValidate(t *testing.T) {
	err := qos.Timers{
		CM: qos.CMTimers{ResolveTimeout: -1, ResponseTimeout: 3 * time.Hour, Retries: 16},
		QP: qos.QPTimers{AckTimeout: -1, Retries: 8, RNRDelay: time.Second, RNRRetries: 8},
	}.Validate()
	for _, name := range []string{"CM.ResolveTimeout", "CM.ResponseTimeout", "CM.Retries", "QP.AckTimeout", "QP.Retries", "QP.RNRDelay", "QP.RNRRetries"} {
		assert.ErrorContains(t, err, name)
	}
}

func TestKeepaliveIsBroughtWithinItsRange(t *testing.T) {
	for asked, want := range map[time.Duration]time.Duration{
		1: time.Millisecond, time.Minute: time.Minute, math.MaxInt64: 24 * time.Hour, math.MinInt64: math.MinInt64,
	} {
		timers := qos.Timers{Keepalive: asked}
		assert.NoError(t, timers.Validate())
		assert.Equal(t, want, timers.Derive(qos.DefaultFailureTimeout).Keepalive)
	}
}

func TestTimerArithmeticDoesNotOverflow(t *testing.T) {
	const longest = time.Duration(math.MaxInt64)
	assert.Equal(t, longest, qos.QPTimers{AckTimeout: longest, Retries: 1}.GiveUp())
	assert.Equal(t, longest, qos.CMTimers{ResponseTimeout: time.Hour, Retries: math.MaxInt}.GiveUp())
	d := qos.Timers{CM: qos.CMTimers{Retries: math.MaxInt}, QP: qos.QPTimers{Retries: math.MinInt}}.Derive(longest)
	assert.Positive(t, d.CM.GiveUp())
	assert.Positive(t, d.Keepalive+d.QP.GiveUp())
}
