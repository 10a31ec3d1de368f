package doctor

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file does what a program would do with each device, short of connecting.

// trialTimeout bounds the trial of one interface.
const trialTimeout = 10 * time.Second

// streamQueues has the sizes of a stream's queues.
var streamQueues = verbs.QPConfig{
	SendDepth: stream.SendDepth, RecvDepth: stream.RecvDepth, MaxSegments: 1, MaxInline: 64, Credited: true,
}

// An Opening is the result of opening a device.
type Opening struct {
	// QueueMemory is how many bytes the queues of one stream lock there.
	QueueMemory int64
	Err         error
}

// tryAdapters opens each device, and tries each interface that is ready to be tried.
func (h *Host) tryAdapters() {
	h.Openings, h.Trials = make(map[string]Opening), make(map[string]error)
	if !h.canLoad() {
		return
	}
	// Memory is measured first, while nothing else is being locked or unlocked.
	for _, name := range h.deviceNames() {
		var o Opening
		o.QueueMemory, o.Err = rdmacore.QueueMemory(name, streamQueues)
		h.Openings[name] = o
	}
	for _, p := range h.Ports {
		if addrs := dialable(p); p.Up && len(addrs) > 0 && h.Openings[p.Name].Err == nil {
			h.Trials[interfaceName(p)] = tryAddr(p.Network, addrs[0])
		}
	}
}

// dialable returns the addresses of p that a peer can dial without a zone.
func dialable(p rdmacore.PortStatus) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(p.Addrs), netip.Addr.IsLinkLocalUnicast)
}

// tryAddr listens on addr, resolves a route to that listener, makes a queue pair for the
// route and registers a stream's memory.
func tryAddr(network string, addr netip.Addr) error {
	ctx, cancel := context.WithTimeout(context.Background(), trialTimeout)
	defer cancel()
	p := rdmacore.New(network, nil)
	l, err := p.Listen(netip.AddrPortFrom(addr, 0), verbs.ListenConfig{})
	if err != nil {
		return err
	}
	defer l.Close()
	path, err := p.Route(ctx, verbs.Query{Local: addr, Remote: l.Addr()})
	if err != nil {
		return err
	}
	qp, err := p.NewQP(ctx, path, streamQueues)
	if err != nil {
		return err
	}
	defer qp.Close()
	region, err := qp.Domain().Alloc(stream.IdleMemory, verbs.RemoteWrite|verbs.RemoteRead)
	if err != nil {
		return err
	}
	return region.Close()
}

// tryTCP listens on the loopback interface's address, which needs no interface to be up.
func tryTCP() error {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if errors.Is(err, syscall.EADDRINUSE) {
		return verbs.NoFreePort(syscall.EADDRINUSE)
	}
	if err != nil {
		return err
	}
	return l.Close()
}
