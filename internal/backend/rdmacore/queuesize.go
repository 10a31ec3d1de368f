package rdmacore

import (
	"math/bits"
	"os"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
)

// This file finds the sizes of queue that a device takes, and the memory that they lock.

// ceilPowerOfTwo returns the least power of two that is at least n, or 0 for 0.
func ceilPowerOfTwo(n uint32) uint32 {
	if n == 0 {
		return 0
	}
	return 1 << bits.Len32(n-1)
}

// floorPowerOfTwo returns the greatest power of two that is at most n, or 0 for 0.
func floorPowerOfTwo(n uint32) uint32 { return ceilPowerOfTwo(n+1) / 2 }

// refusesSizes reports whether errno is how a driver refuses the sizes of a queue pair.
func refusesSizes(errno syscall.Errno) bool { return errno == syscall.EINVAL || errno == syscall.E2BIG }

// leastSendDepth holds one of the owner's requests and reservedSends.
const leastSendDepth = 4

// fitQueuePair returns want with its sizes lowered to ones that a device takes, for a
// device that has refused want. try creates and destroys a queue pair.
//
// A device does not say which size it refuses, and its limits may overstate what it takes:
// mlx5 counts its send queue in blocks, of which a request takes four or more. So each size
// is tried in turn, while the later ones are as small as they can be. The inline size comes
// first, so that what is found for it holds for every queue pair.
func fitQueuePair(want ffi.QPInitAttr, try func(ffi.QPInitAttr) syscall.Errno) (ffi.QPInitAttr, syscall.Errno) {
	attr := want
	attr.SendSGEs, attr.SendDepth, attr.RecvDepth = 1, min(want.SendDepth, leastSendDepth), 1
	for _, size := range []struct {
		field       *uint32
		want, least uint32
	}{
		{&attr.Inline, want.Inline, 0},
		{&attr.SendSGEs, want.SendSGEs, 1},
		{&attr.SendDepth, want.SendDepth, attr.SendDepth},
		{&attr.RecvDepth, want.RecvDepth, 1},
	} {
		for n := size.want; ; n = floorPowerOfTwo(n - 1) {
			*size.field = n
			attr.RecvSGEs = attr.SendSGEs
			errno := try(attr)
			if errno == 0 {
				break
			}
			if !refusesSizes(errno) || n <= size.least {
				return attr, errno
			}
		}
	}
	return attr, 0
}

// A queueLayout is the way in which a driver lays out its queues.
type queueLayout uint8

const (
	// userQueues are locked in the process's memory, in sizes that are not known.
	userQueues queueLayout = iota
	// mlx5Queues are locked too, in sizes that are known.
	mlx5Queues
	// kernelQueues are in the kernel's memory, which does not count as locked.
	kernelQueues
)

// The parts of mlx5's queues, in bytes. No other driver's requests have a longer header,
// so these also give an estimate for userQueues.
const (
	sendHeaderSize   = 192
	inlineHeaderSize = 4
	segmentSize      = 16
	sendBlockSize    = 64
	completionSize   = 64
)

// queuePairMemory returns how many bytes a queue pair locks.
func (l queueLayout) queuePairMemory(attr *ffi.QPInitAttr) int64 {
	data := max(int64(attr.SendSGEs)*segmentSize, inlineHeaderSize+int64(attr.Inline))
	request := roundUp(sendHeaderSize+data, sendBlockSize)
	sendBlocks := ceilPowerOfTwo(attr.SendDepth * uint32(request/sendBlockSize))
	recvSegments := int64(ceilPowerOfTwo(attr.RecvDepth)) * int64(ceilPowerOfTwo(attr.RecvSGEs))
	return l.locked(int64(sendBlocks)*sendBlockSize + recvSegments*segmentSize)
}

// completionQueueMemory returns how many bytes a completion queue locks.
func (l queueLayout) completionQueueMemory(entries int) int64 {
	return l.locked(int64(ceilPowerOfTwo(uint32(entries)+1)) * completionSize)
}

// locked returns what is locked for a queue that takes size bytes on mlx5.
func (l queueLayout) locked(size int64) int64 {
	switch l {
	case kernelQueues:
		return 0
	case userQueues:
		size *= 2 // some drivers add spare entries, and round up again
	}
	return roundUp(size, int64(os.Getpagesize()))
}

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }
