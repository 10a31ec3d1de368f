package rdmacore

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// This file turns the user's timers and class into what a device will use.

// kernelCM is what Linux's connection manager uses on InfiniBand and RoCE. No
// option changes it.
var kernelCM = qos.CMTimers{ResponseTimeout: qos.Timeout(20), Retries: 15}

// effectiveTimers returns the timers that a device will use, and a sentence for
// each of the user's that it will not.
func effectiveTimers(o verbs.Options, network string, q *quirks) (t qos.Timers, unapplied []string) {
	asked := o.Timers
	t = asked.Derive(o.Timeout())
	reportIf := func(ignored bool, name, why string) {
		if ignored {
			unapplied = append(unapplied, "Timers."+name+" is not in force: "+why)
		}
	}
	why := "Linux fixes it, and the failure timeout bounds the handshake"
	t.CM.ResponseTimeout, t.CM.Retries = kernelCM.ResponseTimeout, kernelCM.Retries
	if network == IWARP {
		why = "iWARP leaves it to the device's TCP"
		t.CM.ResponseTimeout, t.CM.Retries = 0, 0
		t.QP = qos.QPTimers{}
		reportIf(asked.QP.AckTimeout != 0, "QP.AckTimeout", why)
		reportIf(asked.QP.Retries != 0, "QP.Retries", why)
		reportIf(asked.QP.RNRDelay != 0, "QP.RNRDelay", "iWARP does not wait for a receiver")
		reportIf(asked.QP.RNRRetries != 0, "QP.RNRRetries", "iWARP does not wait for a receiver")
	}
	timeoutIgnored := asked.CM.ResponseTimeout != 0 && asked.CM.ResponseTimeout != t.CM.ResponseTimeout
	reportIf(timeoutIgnored, "CM.ResponseTimeout", why)
	reportIf(asked.CM.Retries != 0 && asked.CM.Retries != t.CM.Retries, "CM.Retries", why)

	if asked.QP.AckTimeout == 0 && asked.QP.Retries == 0 {
		t.QP = shortenForDevice(t.QP, t.Patience(o.Timeout()), o.Timeout()/4, q)
	}
	least := q.leastAckTimeout()
	reportIf(asked.QP.AckTimeout != 0 && t.QP.AckTimeout < least, "QP.AckTimeout",
		"ConnectX's firmware may raise it to "+least.Round(time.Millisecond).String())
	t.QP.Retries, why = q.limitRetries(t.QP.Retries)
	reportIf(why != "", "QP.Retries", why)
	return t, unapplied
}

// shortenForDevice lowers derived timers until even a device that stretches them gives up
// within patience. It stops early if one that does not would no longer outlast an outage.
func shortenForDevice(t qos.QPTimers, patience, outage time.Duration, q *quirks) qos.QPTimers {
	for q.stretchesAckTimeout && time.Duration(t.Retries+1)*q.slowestTry(t.AckTimeout) > patience {
		half := t.AckTimeout / 2
		switch {
		case half >= q.leastAckTimeout() && time.Duration(t.Retries)*half > outage:
			t.AckTimeout = half
		case time.Duration(t.Retries-1)*t.AckTimeout > outage:
			t.Retries--
		default:
			return t
		}
	}
	return t
}

// detectionTime returns the longest that a dead peer goes unnoticed, provided that
// a live one would answer probes.
func detectionTime(t qos.Timers, failureTimeout time.Duration, timesSends bool, q *quirks) time.Duration {
	if t.Keepalive < 0 {
		return 0
	}
	wait := t.Patience(failureTimeout)
	if !timesSends {
		// Only the device can tell a dead receiver from one that is not ready, so its
		// own timeout counts too.
		t.QP.AckTimeout = q.slowestTry(t.QP.AckTimeout)
		wait = max(wait, t.QP.GiveUp())
	}
	return t.Keepalive + wait
}

// typeOfService returns the value of ffi.OptionTOS that asks for a class, or why
// there is none.
func typeOfService(class qos.Class, network string, q *quirks, ipv4 bool) (tos uint8, whyNot string) {
	switch {
	case q.whyNoClass != "":
		return 0, q.whyNoClass
	case network != InfiniBand:
		return class.TrafficClass(), ""
	case !ipv4 || class.QoSClass() > 0xff:
		return 0, "the kernel asks the subnet only for QoS classes up to 255, and only for IPv4; " +
			"choose a path with pathsel"
	}
	return uint8(class.QoSClass()), ""
}

// classOf returns the class that a packet's traffic class byte stands for.
func classOf(trafficClass uint8) qos.Class {
	dscp := trafficClass >> 2
	for _, c := range []qos.Class{qos.LowLatency, qos.Bulk, qos.Background} {
		if c.DSCP() == dscp {
			return c
		}
	}
	return qos.Class(dscp)
}
