package simfabric

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Device is an RDMA adapter.
type Device struct {
	host           *Host
	name           string
	guid           uint64
	ports          []*Port
	removed        bool
	queuePairs     int // in use
	queuePairLimit int // negative if there is none
	node           qos.NUMANode
	pcieRate       qos.Rate // zero if there is no limit
	// sendingUntil and receivingUntil are when the PCIe link will have moved all that is
	// queued in that direction.
	sendingUntil, receivingUntil time.Duration
}

// AddDevice adds a device with no ports yet. A host's devices are named "sim0",
// "sim1" and so on.
func (h *Host) AddDevice() (d *Device) {
	h.f.locked(func() {
		d = &Device{host: h, name: fmt.Sprint("sim", len(h.devices)), guid: h.f.newGUID(), queuePairLimit: -1}
		h.devices = append(h.devices, d)
	})
	return d
}

// String returns the device's name with its host's, as in "a/sim0".
func (d *Device) String() string { return d.host.name + "/" + d.name }

// Remove takes the device out of its host. All that is open on it fails, peers are
// not told, and its links go down.
func (d *Device) Remove() { d.setRemoved(true) }

// Restore undoes Remove.
func (d *Device) Restore() { d.setRemoved(false) }

func (d *Device) setRemoved(removed bool) {
	d.host.f.change(func() {
		if d.removed == removed {
			return
		}
		d.removed = removed
		for _, p := range d.ports {
			p.failSockets()
			p.queueChange(verbs.Change{Kind: verbs.DeviceChanged, Down: removed})
		}
	})
}

// SetNUMANode sets the node that the device reports. By default it is unknown.
func (d *Device) SetNUMANode(n qos.NUMANode) { d.host.f.locked(func() { d.node = n }) }

// SetPCIeRate sets the rate that the device's ports have together in each direction, and
// that its paths report. By default there is no such limit.
func (d *Device) SetPCIeRate(r qos.Rate) {
	checkRate(r)
	d.host.f.change(func() {
		d.pcieRate = r
		d.host.queueChange(verbs.Change{Kind: verbs.PathChanged})
	})
}

// crossPCIe queues a packet that has reached one direction of the PCIe link at the time
// now. It returns when the packet has crossed.
func (d *Device) crossPCIe(busyUntil *time.Duration, size int, now time.Duration) time.Duration {
	if d.pcieRate == 0 {
		return now
	}
	*busyUntil = max(*busyUntil, now) + sendTime(size, d.pcieRate)
	return max(busyUntil.Truncate(sendGranularity), now)
}

// LimitQueuePairs makes the device refuse new queue pairs while it has n or
// more. A negative n, the default, means no limit.
func (d *Device) LimitQueuePairs(n int) { d.host.f.locked(func() { d.queuePairLimit = n }) }

// QueuePairs returns the number of queue pairs in use, for connections and for
// datagrams.
func (d *Device) QueuePairs() int { return readLocked(d.host.f, &d.queuePairs) }
