package doctor

import (
	"errors"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// access checks what the process needs to use an adapter: the build, the libraries, the
// device nodes, the devices and lockable memory.
func (h Host) access() []Finding {
	findings := h.listing()
	severity := h.unlessOneWorks(Failure, Note) // of a missing piece
	if len(h.Ports) == 0 {
		severity = Note
	}
	if h.Build != nil {
		return append(findings, check{name: "build"}.failed(severity, "run it on Linux to use adapters", h.Build))
	}
	findings = append(findings, check{name: "build"}.ok("can load rdma-core"))
	for _, f := range h.Libraries {
		findings = append(findings, check{"library", f.Name}.outcome(severity, "install rdma-core", f.Err, "loaded"))
	}
	if h.NoRoCEDatagrams && h.hasPort(rdmacore.RoCE) {
		findings = append(findings, check{"library", "rdma-core"}.found(Note, "install release 32 or later",
			"is too old for datagrams on RoCE"))
	}
	if len(h.Ports) == 0 {
		return findings
	}
	for _, f := range h.Nodes {
		findings = append(findings, check{"device node", f.Name}.outcome(severity,
			"let this user read and write it, as rdma-core's udev rules do", f.Err, "can be read and written"))
	}
	for _, name := range h.deviceNames() {
		if o, tried := h.Openings[name]; tried && !h.isReported(o.Err) {
			findings = append(findings, check{"device", name}.outcome(h.unlessOneWorks(Failure, Warning),
				seeKernelLog, o.Err, "opens"))
		}
	}
	return append(findings, h.memory())
}

// seeKernelLog is the remedy for a failure of a device whose error gives none.
const seeKernelLog = "see dmesg for the driver's reason, and check that rdma-core is as new as the kernel"

// listing reports on the search for devices.
func (h Host) listing() []Finding {
	var findings []Finding
	c := check{name: "adapters"}
	switch {
	case h.Err != nil:
		findings = append(findings, c.failed(h.unlessOneWorks(Failure, Warning),
			"let this process read /sys/class/infiniband and /sys/class/net", h.Err))
	case h.NoSysfs != nil:
		findings = append(findings, c.failed(Note, "mount /sys", h.NoSysfs))
	case len(h.Ports) == 0 && len(h.Unsupported) == 0:
		findings = append(findings, c.found(Note,
			"if the host has one, load its driver, and let a container see /sys/class/infiniband and /dev/infiniband",
			"none found, so connections use software iWARP and software RoCE"))
	}
	for _, f := range h.Unsupported {
		findings = append(findings, check{"device", f.Name}.failed(Note, "use software iWARP", f.Err))
	}
	return findings
}

// isReported reports whether err only repeats the finding of a device node.
func (h Host) isReported(err error) bool {
	return err != nil && slices.ContainsFunc(h.Nodes, func(node rdmacore.Finding) bool {
		return node.Err != nil && detailOf(node.Err) == detailOf(err)
	})
}

// Under ampleMemory, busy streams get smaller windows than they could use.
const ampleMemory = 64 << 20

// IdleStreams returns how many idle streams fit in the lockable memory that is left, on
// the device whose queues lock the most. It applies only if there is a limit.
func (h Host) IdleStreams() int64 {
	var queues int64
	for _, o := range h.Openings {
		if errors.Is(o.Err, verbs.ErrNoMemory) {
			return 0
		}
		queues = max(queues, o.QueueMemory)
	}
	return max(h.MemoryLimit-h.MemoryUsed, 0) / (queues + stream.IdleMemory)
}

func (h Host) memory() Finding {
	c := check{name: "lockable memory"}
	status := Note
	streams := h.IdleStreams()
	switch {
	case h.MemoryLimit == 0:
		return c.ok("unlimited")
	case h.MemoryLimit >= ampleMemory:
		return c.ok("%d MiB", h.MemoryLimit>>20)
	case streams == 0:
		status = Failure
	case h.MemoryLimit < 8<<20:
		status = Warning
	}
	const remedy = "raise it with ulimit -l, LimitMEMLOCK in a systemd unit " +
		"or --ulimit memlock=-1 for a container, or grant CAP_IPC_LOCK"
	for _, o := range h.Openings {
		if o.Err == nil || streams == 0 {
			return c.found(status, remedy, "%d KiB, enough for about %d idle streams", h.MemoryLimit>>10, streams)
		}
	}
	return c.found(status, remedy, "%d KiB, enough for at most %d idle streams, since no device could be measured",
		h.MemoryLimit>>10, streams)
}
