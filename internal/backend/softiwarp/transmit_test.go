package softiwarp

import (
	"errors"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A write that fails with a reset must not hide the Terminate that came before it.
func TestTerminateIsReadAfterAFailedWrite(t *testing.T) {
	p, q := openRaw(t, listen(t, Config{}, verbs.ListenConfig{}), true)
	p.transmit(terminate(0x1101))
	p.Close()
	require.Eventually(t, func() bool {
		return q.PostSend([]verbs.SendWR{{Op: verbs.OpWrite}}) != nil
	}, testTimeout, time.Millisecond)
	want := verbs.ErrAccess
	if runtime.GOOS != "linux" {
		want = verbs.ErrDisconnected // a reset may discard input there
	}
	err := conformance.Drive(t, q).Failure()
	require.True(t, errors.Is(err, verbs.ErrAccess) || errors.Is(err, want), err)
}
