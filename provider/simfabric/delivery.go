package simfabric

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// send passes p through the filter, and launches a copy unless the filter drops
// it. It releases the lock while the filter runs.
func (f *Fabric) send(p *packet, now time.Duration) {
	typ, payload := classify(p.data)
	switch typ {
	case REQ:
		f.counters.ConnectRequests++
	case SIDRReq:
		f.counters.SIDRRequests++
	}
	var v Verdict
	if filter := f.filter.Load(); filter != nil {
		to := p.route
		v = f.runFilterUnlocked(filter, Packet{
			Type: typ, From: p.src, To: f.destination(to), Source: p.source, Payload: payload,
			SourceLID: to.LocalLID, DestinationLID: to.RemoteLID, ServiceLevel: to.ServiceLevel,
			TrafficClass: to.TrafficClass, FlowLabel: to.FlowLabel,
		})
	}
	if v.Drop || f.closed {
		return
	}
	if v.Duplicate {
		f.launch(p, now)
	}
	f.launch(p, now+min(max(v.Delay, 0), maxDelay))
}

// runFilterUnlocked releases the caller's lock while the user's filter runs.
func (f *Fabric) runFilterUnlocked(x *filter, p Packet) Verdict {
	f.mu.Unlock()
	defer f.mu.Lock()
	return x.run(p)
}

// receive delivers a packet that has reached the port, and reports whether a
// socket has kept it. It may release the lock, through rejectUnbound.
func (p *Port) receive(pkt *packet) bool {
	s := p.socketFor(pkt.route.Addr)
	if p.f.cfg.Kind == InfiniBand && len(p.sockets) > 0 {
		s = p.sockets[0] // An InfiniBand port has one address, and packets carry only its LID.
	}
	if s == nil && p.rejectUnbound(pkt) {
		return false
	}
	if s == nil || len(s.inbox) >= maxInbox {
		p.f.counters.Undeliverable++
		return false
	}
	s.inbox = append(s.inbox, pkt)
	if len(s.inbox) == 1 {
		s.signal()
	}
	return true
}

// returnRoute returns the route from a packet's receiver to its sender.
func (p *packet) returnRoute() softib.Route {
	r := p.route
	if r.RemoteLID != 0 {
		// Within an InfiniBand subnet a packet has no global route header, and so no addresses.
		return softib.Route{LocalLID: r.RemoteLID, RemoteLID: r.LocalLID, ServiceLevel: r.ServiceLevel}
	}
	r.Addr = p.source
	return r
}

// rejectUnbound answers a connection manager's message for an address that has no
// socket, as the kernel would. It reports whether pkt was such a message. It may
// release the lock, through send.
func (p *Port) rejectUnbound(pkt *packet) bool {
	typ, payload := classify(pkt.data)
	if typ == Data || typ == Ack || typ == Datagram || pkt.corrupt {
		return false
	}
	if p.kernelCM == nil {
		p.kernelCM = cm.New(cm.Config{InfiniBand: p.f.cfg.Kind == InfiniBand, Send: p.setKernelReply})
	}
	r := pkt.returnRoute()
	p.kernelCM.Receive(time.Now(), cm.Route{
		Local: pkt.route.Addr, Remote: r.Addr, LocalLID: r.LocalLID, RemoteLID: r.RemoteLID,
		ServiceLevel: r.ServiceLevel, FlowLabel: r.FlowLabel,
	}, payload)
	if answer := p.kernelReply; answer != nil {
		p.kernelReply = nil
		p.f.send(answer, p.f.now())
	}
	return true
}

// setKernelReply keeps a message from kernelCM for rejectUnbound to send.
func (p *Port) setKernelReply(r cm.Route, b []byte) {
	to := softib.Route{
		Addr: r.Remote, LocalLID: r.LocalLID, RemoteLID: r.RemoteLID,
		ServiceLevel: r.ServiceLevel, FlowLabel: r.FlowLabel,
	}
	p.kernelReply = &packet{data: wrapMAD(b), src: p, source: r.Local, route: to}
}

// wrapMAD returns the packet that carries the management datagram b.
func wrapMAD(b []byte) []byte {
	p := ib.Packet{
		Opcode: ib.UDSend, PKey: ib.DefaultPKey, QKey: mad.QKey,
		DestQP: mad.QPN, SourceQP: mad.QPN, Payload: b,
	}
	return p.Append(nil)
}
