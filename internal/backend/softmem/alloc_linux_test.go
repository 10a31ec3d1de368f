package softmem

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestCloseFreesOnlyWhatAllocMade(t *testing.T) {
	var d Domain
	allocated, err := d.Alloc(mmapThreshold, 0)
	require.NoError(t, err)
	registered, err := d.Register(allocated.Buf, 0)
	require.NoError(t, err)
	allocated.Buf[mmapThreshold/2] = 1

	require.NoError(t, registered.Close())
	require.EqualValues(t, 1, allocated.Buf[mmapThreshold/2])
	require.NoError(t, allocated.Close())
	require.ErrorIs(t, unix.Msync(allocated.Buf, unix.MS_ASYNC), unix.ENOMEM, "the pages are still there")
	require.NoError(t, allocated.Close())
}
