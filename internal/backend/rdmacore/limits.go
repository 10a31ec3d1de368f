package rdmacore

import (
	"cmp"
	"math"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// reservedSends are slots of the send queue for one probe and one wakeup Write.
	reservedSends = 2
	// maxInline is more inline data than any device grants. Verbs has no query for
	// the limit, so createQP finds it by trial.
	maxInline = 1024
	// maxReadDepth is the most that librdmacm takes literally.
	maxReadDepth = 254
	// unreportedMaxMessage stands in for a port's largest message if it reports none, as
	// mana does in Linux 6.12. It is the figure that mana was later given.
	unreportedMaxMessage = 16 << 20
)

// capsFor lowers the sizes in cfg to a device's limits, leaving room on the send
// queue for reservedSends.
func capsFor(cfg verbs.QPConfig, limits *ffi.DeviceAttr, q *quirks, iwarp bool) verbs.Caps {
	clamp := func(n, limit int) int { return max(min(n, limit), 1) }
	depth := min(int(limits.MaxWR), int(limits.MaxCQE)/2)
	sendDepth := min(depth, cmp.Or(q.maxSendDepth, depth))
	segments := cmp.Or(q.maxSegments, int(limits.MaxSGE))
	caps := verbs.Caps{
		Limits: verbs.Limits{
			SendDepth:   clamp(cfg.SendDepth, sendDepth-reservedSends),
			RecvDepth:   clamp(cfg.RecvDepth, depth),
			MaxSegments: clamp(cfg.MaxSegments, segments),
		},
		Features: verbs.Features{Immediate: !iwarp, ReceiverNotReady: !iwarp, Offloaded: true, RealTime: true},
		Quirks:   verbs.Quirks{EarlyCompletion: iwarp, HidesLastAck: iwarp, LateAck: !iwarp},
	}
	caps.Quirks.ReadSinkNeedsRemoteWrite = q.readSinkNeedsRemoteWrite
	caps.Quirks.SlowRevoke = q.slowRevoke
	if q.copiesInline {
		caps.MaxInline = min(max(cfg.MaxInline, 0), maxInline)
	}
	caps.MaxReadSegments = clamp(caps.MaxSegments, int(limits.MaxReadSGE))
	return caps
}

// maxMessage returns the most bytes in one request on a port.
func maxMessage(port *ffi.PortAttr) int {
	if port.MaxMessage == 0 {
		return unreportedMaxMessage
	}
	return int(min(int64(port.MaxMessage), 1<<31, math.MaxInt))
}

// completionsFor returns the size of a queue pair's completion queue. When a queue pair
// fails, every request completes, whether or not it is signaled.
func completionsFor(caps *verbs.Caps) int { return caps.SendDepth + reservedSends + caps.RecvDepth }

// queuePairAttr describes a connected queue pair with the given sizes, but for its
// completion queue.
func queuePairAttr(caps *verbs.Caps) ffi.QPInitAttr {
	return ffi.QPInitAttr{
		Type:      ffi.QPTypeRC,
		SendDepth: uint32(caps.SendDepth + reservedSends),
		RecvDepth: uint32(caps.RecvDepth),
		SendSGEs:  uint32(caps.MaxSegments),
		RecvSGEs:  uint32(caps.MaxSegments),
		Inline:    uint32(caps.MaxInline),
	}
}

// clampDepths lowers read depths to a device's limits. iWARP gets at least one
// each way, since only a Read proves that the peer is there.
func clampDepths(p verbs.Params, limits *ffi.DeviceAttr, iwarp bool) verbs.Params {
	least := 0
	if iwarp {
		least = 1
	}
	p.InitiatorDepth = min(max(p.InitiatorDepth, least), int(limits.MaxInitiator), maxReadDepth)
	p.ResponderDepth = min(max(p.ResponderDepth, least), int(limits.MaxResponder), maxReadDepth)
	return p
}

// roundReadDepths turns the read depths that the two ends agreed into ones that are safe to
// give a device. Several devices round a depth to a power of two. So this end asks for no
// more than was agreed, and serves as many as a peer that rounds up would send.
func roundReadDepths(attr *ffi.QPAttr, limits *ffi.DeviceAttr, q *quirks) {
	if q.roundsReadDepthUp {
		attr.InitiatorDepth = uint8(floorPowerOfTwo(uint32(attr.InitiatorDepth)))
	}
	served := min(ceilPowerOfTwo(uint32(attr.ResponderDepth)), uint32(limits.MaxResponder), math.MaxUint8)
	attr.ResponderDepth = max(attr.ResponderDepth, uint8(served))
}
