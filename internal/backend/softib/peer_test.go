package softib

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
)

func TestSignalsAreNegotiatedDown(t *testing.T) {
	for qkey, want := range map[uint32]rc.Signals{0: rc.Version1, 2: rc.Version2, 256: rc.Latest, math.MaxUint32: rc.Latest} {
		require.Equal(t, want, signalsOf(newGUID(1), qkey))
		require.Equal(t, rc.NoSignals, signalsOf(1, qkey))
	}
}

func TestGUIDMadeOfAMACIsNotOurs(t *testing.T) {
	const ofMAC = 0x72dac1_fffe_123456 // of 70:da:c1:12:34:56
	require.False(t, isOurStack(ofMAC))
	require.True(t, isOurStack(newGUID(0xfffe_123456<<24)))
}
