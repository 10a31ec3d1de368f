package softib

import (
	"errors"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// input handles one arrival.
func (p *port) input(a *Arrival) {
	err := a.Err
	if err == ErrPortClosed {
		p.returned(a)
		return
	}
	p.counters.Received++
	packet := &p.packet
	if err == nil {
		err = packet.Parse(a.Packet)
	}
	switch {
	case err == nil:
	case errors.Is(err, ErrChecksum):
		p.counters.Corrupt++
		return
	case errors.Is(err, ib.ErrTruncated):
		p.counters.Truncated++
		return
	default:
		p.counters.Malformed++
		return
	}

	switch {
	case packet.Opcode == ib.CNP:
		// Nothing that we send is ECN-capable, so there is nothing to slow.
	case !packet.Opcode.Is(ib.HasDETH):
		p.inputConnected(&a.From, packet)
	case packet.DestQP == ib.ManagementQPN && packet.QKey == ib.ManagementQKey:
		p.crowd()
		p.cm.Receive(p.time(), p.toCM(a.From, packet.PKey), packet.Payload)
	default:
		if d := p.datagrams[packet.DestQP]; d == nil || !d.input(a.From, packet) {
			p.counters.Unsolicited++
		}
	}
}

func (p *port) inputConnected(from *Route, packet *ib.Packet) {
	const membership = 0x8000 // the bit of a P_Key that does not name the partition
	q := p.qps[packet.DestQP]
	if q == nil || q.peer == nil || (packet.PKey^q.pkey)&^membership != 0 || !p.sameSender(from, &q.route) {
		p.counters.Unsolicited++
		return
	}
	if !q.established {
		q.conn.Establish()
	}
	if len(packet.Payload) >= ib.MinMTU {
		p.count(q.peer)
	}
	p.rota.heard(q)
	q.rc.Input(p.now, packet)
	p.touch(q)
}

func (p *port) sameSender(a, b *Route) bool {
	if p.infiniBand() {
		return a.RemoteLID == b.RemoteLID
	}
	return a.Addr == b.Addr || a.Addr.WithZone("") == b.Addr.WithZone("")
}

// returned handles a packet that the peer's host has refused. That ends a
// handshake. An open connection rides it out, as one of TCP's does.
func (p *port) returned(a *Arrival) {
	header := ib.UDSend.HeaderLen()
	if len(a.Packet) > header && ib.Opcode(a.Packet[0]) == ib.UDSend {
		cause := fmt.Errorf("%w: UDP port %d is closed there, so it has no RoCE",
			&verbs.RejectError{Reason: verbs.RejectNoListener}, ib.UDPPort)
		p.cm.Undeliverable(p.time(), p.toCM(a.From, 0), a.Packet[header:], cause)
	}
}
