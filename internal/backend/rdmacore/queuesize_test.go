package rdmacore

import (
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
)

func queueSizes(sendDepth, recvDepth, segments, inline uint32) ffi.QPInitAttr {
	return ffi.QPInitAttr{
		SendDepth: sendDepth, RecvDepth: recvDepth, SendSGEs: segments, RecvSGEs: segments, Inline: inline,
	}
}

func TestFitQueuePairLowersOnlyWhatIsRefused(t *testing.T) {
	want := queueSizes(20000, 20000, 30, 64)
	for _, test := range []struct{ limit, fit ffi.QPInitAttr }{
		{queueSizes(8192, 32768, 30, 64), queueSizes(8192, 20000, 30, 64)},
		{queueSizes(32768, 5000, 30, 64), queueSizes(20000, 4096, 30, 64)},
		{queueSizes(32768, 32768, 20, 64), queueSizes(20000, 20000, 16, 64)},
		{queueSizes(32768, 32768, 30, 48), queueSizes(20000, 20000, 30, 32)},
		{queueSizes(4, 1, 1, 0), queueSizes(4, 1, 1, 0)},
	} {
		fit, errno := fitQueuePair(want, func(a ffi.QPInitAttr) syscall.Errno {
			switch l := test.limit; {
			case a.SendDepth > l.SendDepth, a.RecvDepth > l.RecvDepth:
				return syscall.E2BIG
			case a.SendSGEs > l.SendSGEs, a.Inline > l.Inline:
				return syscall.EINVAL
			}
			return 0
		})
		require.Zero(t, errno)
		require.Equal(t, test.fit, fit)
	}
	for _, always := range []syscall.Errno{syscall.EINVAL, syscall.ENOMEM} {
		_, errno := fitQueuePair(want, func(ffi.QPInitAttr) syscall.Errno { return always })
		require.Equal(t, always, errno)
	}
}

// The figures are worked out from mlx5_calc_wq_size and create_cq in rdma-core.
func TestMemoryOfMLX5Queues(t *testing.T) {
	pages := func(n int64) int64 { return roundUp(n, int64(os.Getpagesize())) }
	require.Equal(t, pages(66<<10), mlx5Queues.queuePairMemory(new(queueSizes(130, 128, 1, 64))))
	require.Equal(t, pages(34<<10), mlx5Queues.queuePairMemory(new(queueSizes(128, 128, 1, 60))))
	require.Equal(t, pages(40<<10), mlx5Queues.queuePairMemory(new(queueSizes(102, 128, 3, 64))))
	require.Equal(t, pages(16<<10), mlx5Queues.completionQueueMemory(255))
	require.Equal(t, pages(32<<10), mlx5Queues.completionQueueMemory(256))
	require.Zero(t, kernelQueues.completionQueueMemory(256))
}
