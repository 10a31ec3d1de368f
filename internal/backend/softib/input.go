package softib

import (
	"errors"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// inputLocked passes one packet to its queue pair or to the connection manager, or
// counts it as dropped.
func (p *port) inputLocked(a *Arrival) {
	err := a.Err
	if err == ErrPortClosed {
		p.inputRefusedLocked(a)
		return
	}
	p.counters.Received++
	packet := &p.in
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
		// A congestion notification is ignored, because no packet is sent as ECN-capable.
	case !packet.Opcode.Is(ib.HasDETH): // Only datagrams have that header.
		p.inputConnectedLocked(a, packet)
	case packet.DestQP == ib.ManagementQPN && packet.QKey == ib.ManagementQKey:
		p.markContendedLocked()
		from := p.toCMRoute(a.From, packet.PKey)
		from.SourcePort = a.SourcePort
		p.cm.Receive(p.timeLocked(), from, packet.Payload)
	default:
		d := p.datagrams[packet.DestQP]
		if d == nil || !d.inputLocked(a.From, packet) {
			p.counters.Unsolicited++
		}
	}
}

// inputConnectedLocked handles a packet for a connected queue pair.
func (p *port) inputConnectedLocked(a *Arrival, packet *ib.Packet) {
	from := &a.From
	q := p.qps[packet.DestQP]
	if q == nil || q.peer == nil || !samePartition(packet.PKey, q.pkey) || !p.sameSender(from, &q.route) {
		p.counters.Unsolicited++
		p.cm.StrayPacket(p.timeLocked(), p.toCMRoute(*from, packet.PKey), packet.DestQP)
		return
	}
	if !q.established {
		q.conn.Establish()
	}
	if len(packet.Payload) >= ib.MinMTU {
		p.senders.add(int64(p.now/senderCountPeriod), &q.peer.mark)
	}
	p.scheduler.endTurn(q)
	gaps := p.rcStats.OutOfSequence
	q.rc.Input(p.now, packet)
	if q.foreign != nil {
		q.inputForeignLocked(a, packet, p.rcStats.OutOfSequence != gaps)
	}
	p.markDirtyLocked(q)
}

// samePartition compares two partition keys, apart from the bit that tells full
// members of a partition from limited ones.
func samePartition(a, b uint16) bool {
	const membershipBit = 0x8000
	return (a^b)&^membershipBit == 0
}

func (p *port) sameSender(a, b *Route) bool {
	if p.isInfiniBand() {
		return a.RemoteLID == b.RemoteLID
	}
	return a.Addr == b.Addr || a.Addr.WithZone("") == b.Addr.WithZone("")
}

// inputRefusedLocked handles a packet that the peer's host has refused. That ends a
// handshake. An established connection ignores it, as in TCP.
func (p *port) inputRefusedLocked(a *Arrival) {
	headerLen := ib.UDSend.HeaderLen()
	if len(a.Packet) > headerLen && ib.Opcode(a.Packet[0]) == ib.UDSend {
		cause := fmt.Errorf("%w: UDP port %d is closed there, so it has no RoCE, or a firewall rejects it",
			&verbs.RejectError{Reason: verbs.RejectNoListener}, ib.UDPPort)
		p.cm.Undeliverable(p.timeLocked(), p.toCMRoute(a.From, 0), a.Packet[headerLen:], cause)
	}
}
