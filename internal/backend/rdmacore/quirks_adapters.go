package rdmacore

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/qos"
)

// queueQuirks are what the queues and the data path must know of a driver. The zero
// value is safe for a driver of which nothing is known.
type queueQuirks struct {
	// copiesInline means that the driver's library is known to copy inline data and
	// to ignore its key. mana grants any inline size, and then uses the key. In
	// rdma-core 47 to 56, bnxt_re corrupts inline data that it pushes to the adapter.
	copiesInline bool
	// neverWaits means that posting and polling are known not to wait for firmware or
	// for a slow call, so they may bypass Go's scheduler. Other drivers do wait:
	// bnxt_re for room in its doorbell queue, cxgb4 for a lock that ibv_modify_qp
	// holds, and irdma, which flushes a stopped queue pair from inside a post.
	neverWaits bool
	// sendsNeedSegment and receivesNeedSegment mean that a request with no data gets
	// emptySegment. siw refuses a receive with none, and gives such a Read the segment
	// of an older request. Before rdma-core 49, irdma did the same to such a receive.
	// mana's hardware needs one, which its library did not always supply.
	sendsNeedSegment, receivesNeedSegment bool
	emptySegment                          ffi.SGE
	// maxSegments and maxSendDepth are limits that the device does not report, or zero.
	// In rdma-core 53 to 60, mana repeats a request's first segment in place of the
	// others. It also has room for only 128 Reads, however deep the queue.
	maxSegments, maxSendDepth int
	// checksKeysInPost means that ibv_post_send fails with EINVAL for a wrong local key.
	checksKeysInPost bool
	// emptyTakesLastLength: before rdma-core 50, bnxt_re gave a request that has no
	// segment the length of the one before it in the chain.
	emptyTakesLastLength bool
	// fusesWriteAndSend: cxgb4 makes one request of a chain of a Write and a Send of
	// fusedSendSize bytes, and then ignores the Write's inline flag.
	fusesWriteAndSend bool
	// roundsReadDepthUp means that the device keeps as many Reads in flight as the
	// next power of two, which is more than the peer has agreed to serve.
	roundsReadDepthUp bool
	// stretchesAckTimeout: see slowestTry.
	stretchesAckTimeout bool
	// software means that there is no firmware that could run out of objects.
	software bool
	// queueLayout says how much memory the queues lock.
	queueLayout queueLayout
}

func queueQuirksOf(d driver) (q queueQuirks) {
	switch d {
	case driverMLX5:
		q = queueQuirks{copiesInline: true, neverWaits: true, roundsReadDepthUp: true, stretchesAckTimeout: true}
		q.queueLayout = mlx5Queues
	case driverMLX4:
		q = queueQuirks{copiesInline: true, neverWaits: true, roundsReadDepthUp: true, stretchesAckTimeout: true}
	case driverHNS, driverMTHCA:
		q = queueQuirks{copiesInline: true, roundsReadDepthUp: true}
	case driverIRDMA:
		q = queueQuirks{copiesInline: true, receivesNeedSegment: true}
	case driverMANA:
		q = queueQuirks{sendsNeedSegment: true, receivesNeedSegment: true, emptySegment: ffi.SGE{Addr: 1}}
		q.maxSegments, q.maxSendDepth = 1, 128
	case driverQEDR, driverERDMA:
		q = queueQuirks{copiesInline: true}
	case driverBnxtRE:
		q = queueQuirks{emptyTakesLastLength: true}
	case driverCXGB4:
		q = queueQuirks{copiesInline: true, fusesWriteAndSend: true, queueLayout: kernelQueues}
	case driverHFI1, driverQIB:
		q = queueQuirks{checksKeysInPost: true, software: true, queueLayout: kernelQueues}
	case driverRXE:
		q = queueQuirks{copiesInline: true, neverWaits: true, software: true, queueLayout: kernelQueues}
		q.roundsReadDepthUp = true
	case driverSIW:
		q = queueQuirks{copiesInline: true, neverWaits: true, software: true, queueLayout: kernelQueues}
		q.sendsNeedSegment, q.receivesNeedSegment, q.emptySegment = true, true, ffi.SGE{Key: 1}
	}
	return q
}

// fusedSendSize is the size of a reply in NVMe over Fabrics.
const fusedSendSize = 16

// mustBeginChain reports whether wr, which has length bytes, must be posted in another
// call than the request before it.
func (q *queueQuirks) mustBeginChain(before, wr *ffi.SendWR, length int) bool {
	if q.emptyTakesLastLength && wr.NumSGEs == 0 && before.NumSGEs > 0 {
		return true
	}
	return q.fusesWriteAndSend && wr.Opcode == ffi.WRSend && length == fusedSendSize &&
		before.Opcode == ffi.WRWrite && before.Flags&ffi.SendInline != 0
}

// ConnectX's firmware raises a short ACK timeout to a floor, and then waits up to twice
// that long. The floor varies by model. These figures are from NVIDIA's support
// forum, and have not been measured.
const (
	connectXFloorExponent = 16 // 268 ms
	connectXMultiplier    = 2
)

// leastAckTimeout returns the ACK timeout that the device uses in place of a shorter one.
func (q *queueQuirks) leastAckTimeout() time.Duration {
	if q.stretchesAckTimeout {
		return qos.Timeout(connectXFloorExponent)
	}
	return 0
}

// slowestTry returns the longest that the device waits before it sends again.
func (q *queueQuirks) slowestTry(ackTimeout time.Duration) time.Duration {
	if q.stretchesAckTimeout {
		return connectXMultiplier * max(ackTimeout, q.leastAckTimeout())
	}
	return ackTimeout
}
