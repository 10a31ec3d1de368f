package rdmacore

import (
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
)

// capsFor lowers the sizes in cfg to a device's limits, leaving room on the send
// queue for reservedSends.
func capsFor(cfg verbs.QPConfig, limits *ffi.DeviceAttr, iwarp bool) verbs.Caps {
	clamp := func(n, limit int) int { return max(min(n, limit), 1) }
	depth := min(int(limits.MaxWR), int(limits.MaxCQE)/2)
	caps := verbs.Caps{
		Limits: verbs.Limits{
			SendDepth:   clamp(cfg.SendDepth, depth-reservedSends),
			RecvDepth:   clamp(cfg.RecvDepth, depth),
			MaxSegments: clamp(cfg.MaxSegments, int(limits.MaxSGE)),
			MaxInline:   min(max(cfg.MaxInline, 0), maxInline),
		},
		Features: verbs.Features{Immediate: !iwarp, ReceiverNotReady: !iwarp, Offloaded: true, RealTime: true},
		Quirks:   verbs.Quirks{EarlyCompletion: iwarp, HidesLastAck: iwarp, LateAck: !iwarp},
	}
	caps.MaxReadSegments = clamp(caps.MaxSegments, int(limits.MaxReadSGE))
	return caps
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

// reduceCaps lowers one of the sizes that a device may have refused. It returns
// false if none can be lowered.
func reduceCaps(caps *verbs.Caps) bool {
	switch {
	case caps.MaxInline > 16:
		caps.MaxInline /= 2
	case caps.MaxInline > 0:
		caps.MaxInline = 0
	case caps.MaxSegments > 1:
		caps.MaxSegments /= 2
		caps.MaxReadSegments = min(caps.MaxReadSegments, caps.MaxSegments)
	default:
		return false
	}
	return true
}
