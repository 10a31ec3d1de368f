package rdmacore

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// kernelCM is what Linux's connection manager uses on InfiniBand and RoCE. No
// option changes it.
var kernelCM = qos.CMTimers{ResponseTimeout: qos.Timeout(20), Retries: 15}

// retryForever is the retry count that never runs out: for a receiver that is
// not ready on every device, and for a silent one on rxe.
const retryForever = 7

// inForce returns the timers that a device of the given kind will use, and a
// sentence for each of the user's that it will not.
func inForce(o verbs.Options, network string, vendor uint32) (t qos.Timers, unapplied []string) {
	t = o.Timers.Derive(o.Timeout())
	report := func(set bool, name, why string) {
		if set {
			unapplied = append(unapplied, "Timers."+name+" is not in force: "+why)
		}
	}
	why := "Linux fixes it, and the failure timeout bounds the handshake"
	t.CM.ResponseTimeout, t.CM.Retries = kernelCM.ResponseTimeout, kernelCM.Retries
	if network == IWARP {
		why = "iWARP leaves it to the device's TCP"
		t.CM.ResponseTimeout, t.CM.Retries, t.QP = 0, 0, qos.QPTimers{}
		report(o.Timers.QP.AckTimeout != 0, "QP.AckTimeout", why)
		report(o.Timers.QP.Retries != 0, "QP.Retries", why)
		report(o.Timers.QP.RNRDelay != 0, "QP.RNRDelay", "iWARP does not wait for a receiver")
		report(o.Timers.QP.RNRRetries != 0, "QP.RNRRetries", "iWARP does not wait for a receiver")
	}
	report(o.Timers.CM.ResponseTimeout != 0 && o.Timers.CM.ResponseTimeout != t.CM.ResponseTimeout, "CM.ResponseTimeout", why)
	report(o.Timers.CM.Retries != 0 && o.Timers.CM.Retries != t.CM.Retries, "CM.Retries", why)
	if vendor == vendorRXE && t.QP.Retries == retryForever {
		t.QP.Retries--
		report(true, "QP.Retries", fmt.Sprintf("rxe takes %d to mean for ever, so it is %d", retryForever, t.QP.Retries))
	}
	return t, unapplied
}

// detectionTime returns the longest that a dead peer goes unnoticed, given that
// probes are answered.
func detectionTime(t qos.Timers, failureTimeout time.Duration) time.Duration {
	if t.Keepalive < 0 {
		return 0
	}
	// Only the device can tell a dead receiver from one that is not ready.
	return t.Keepalive + max(t.Patience(failureTimeout), t.QP.GiveUp())
}

// serviceType returns the value of RDMA_OPTION_ID_TOS that asks for a class, or
// why there is none.
func serviceType(class qos.Class, network string, vendor uint32, ipv4 bool) (tos uint8, whyNot string) {
	switch {
	case vendor == vendorSIW:
		return 0, "siw does not mark its packets"
	case network != InfiniBand:
		return class.TrafficClass(), ""
	case !ipv4 || class.QoSClass() > 0xff:
		return 0, "the kernel asks the subnet only for QoS classes up to 255, and only for IPv4; choose a path with pathsel"
	}
	return uint8(class.QoSClass()), ""
}

// classOf returns the class that a packet's traffic class byte stands for.
func classOf(trafficClass uint8) qos.Class {
	for _, c := range []qos.Class{qos.LowLatency, qos.Bulk, qos.Background} {
		if c.DSCP() == trafficClass>>2 {
			return c
		}
	}
	return qos.Class(trafficClass >> 2)
}

// fit lowers the wishes of cfg to a device's limits, leaving room on the send
// queue for the back end's own requests.
func fit(cfg verbs.QPConfig, limits *ibvDeviceAttr, iwarp bool) verbs.Caps {
	within := func(wish, limit int) int { return max(min(wish, limit), 1) }
	depth := min(int(limits.maxWR), int(limits.maxCQE)/2)
	caps := verbs.Caps{
		Limits: verbs.Limits{
			SendDepth:   within(cfg.SendDepth, depth-reservedSends),
			RecvDepth:   within(cfg.RecvDepth, depth),
			MaxSegments: within(cfg.MaxSegments, int(limits.maxSGE)),
			MaxInline:   min(max(cfg.MaxInline, 0), maxInline),
		},
		Features: verbs.Features{Immediate: !iwarp, ReceiverNotReady: !iwarp, Offloaded: true, RealTime: true},
		Quirks:   verbs.Quirks{EarlyCompletion: iwarp, HidesLastAck: iwarp, LateAck: !iwarp},
	}
	caps.MaxReadSegments = within(caps.MaxSegments, int(limits.maxReadSGE))
	return caps
}

const (
	// reservedSends are for one probe and one nudge.
	reservedSends = 2
	// maxInline is more than any device grants. Verbs has no way to ask.
	maxInline = 1024
	// maxReadDepth is the most that librdmacm takes literally.
	maxReadDepth = 254
)

// fitDepths lowers read depths to a device's limits. iWARP gets at least one
// each way, since only a Read proves that the peer is there.
func fitDepths(p verbs.Params, limits *ibvDeviceAttr, iwarp bool) verbs.Params {
	least := 0
	if iwarp {
		least = 1
	}
	p.InitiatorDepth = min(max(p.InitiatorDepth, least), int(limits.maxInitiator), maxReadDepth)
	p.ResponderDepth = min(max(p.ResponderDepth, least), int(limits.maxResponder), maxReadDepth)
	return p
}

// lower asks for less of what a device may have refused, and reports whether
// there was anything left to give up.
func lower(caps *verbs.Caps) bool {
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
