package softib

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// An outbox collects packets that take one route, end to end in one buffer.
type outbox struct {
	route   Route
	buf     []byte
	ends    []int    // where each packet ends in buf
	packets [][]byte // scratch space for the argument of Send
	psn     uint32   // the PSN of the last datagram

	// The newest packets all have the length packetLen, and form a batch of batchBytes
	// for segmentation offload.
	packetLen, batchBytes int
}

// An outbox that holds outboxFlushSize bytes is sent at the end of the present batch,
// while its data is still in the processor's cache.
const outboxFlushSize = 48 << 10

// emitLocked adds a packet to the outbox.
func (p *port) emitLocked(to Route, packet *ib.Packet) {
	o := &p.out
	size := packet.Len()
	if size != o.packetLen || o.batchBytes+size > p.info.Batch {
		o.packetLen = size
		o.batchBytes = 0
	}
	if to != o.route || (o.batchBytes == 0 && len(o.buf) >= outboxFlushSize) {
		_ = p.flushLocked() // It marks the queue pairs that its error concerns.
		o.route = to
	}
	o.batchBytes += size
	o.buf = packet.Append(o.buf)
	o.ends = append(o.ends, len(o.buf))
}

// flushLocked sends the outbox, and returns the link's error. If that is a *verbs.SizeError,
// it marks the connections with a larger MTU to fail.
func (p *port) flushLocked() error {
	o := &p.out
	if len(o.ends) == 0 {
		return nil
	}
	start := 0
	for _, end := range o.ends {
		o.packets = append(o.packets, o.buf[start:end])
		start = end
	}
	var err error
	if p.err == nil {
		p.counters.Sent += int64(len(o.packets))
		err = p.link.Send(o.route, o.packets)
	}
	o.buf = o.buf[:0]
	o.ends = o.ends[:0]
	o.packets = o.packets[:0]
	o.batchBytes = 0
	if err != nil {
		p.handleSendErrorLocked(o.route, err)
	}
	return err
}

// handleSendErrorLocked sets pendingErr on the connections whose MTU a route no longer
// carries. It cannot fail them at once, because one may be in the middle of a burst.
func (p *port) handleSendErrorLocked(r Route, err error) {
	size, ok := errors.AsType[*verbs.SizeError](err)
	if !ok {
		return
	}
	for _, q := range p.qps {
		if q.route == r && q.mtu > size.Limit && q.pendingErr == nil {
			q.pendingErr = fmt.Errorf("%w: the connection has an MTU of %d, and the path now takes only %d",
				verbs.ErrPeerLost, q.mtu, size.Limit)
			p.markDirtyLocked(q)
		}
	}
}

// sendMADLocked sends a management datagram for the connection manager.
func (p *port) sendMADLocked(r cm.Route, mad []byte) {
	p.emitLocked(fromCMRoute(r), &ib.Packet{
		Opcode:   ib.UDSend,
		Migrated: true,
		PKey:     cmp.Or(r.PKey, ib.DefaultPKey),
		DestQP:   ib.ManagementQPN,
		PSN:      p.nextDatagramPSNLocked(),
		QKey:     ib.ManagementQKey,
		SourceQP: ib.ManagementQPN,
		Payload:  mad,
	})
}

// nextDatagramPSNLocked numbers a datagram. Receivers ignore the number, but it helps
// someone who reads a packet capture.
func (p *port) nextDatagramPSNLocked() uint32 {
	p.out.psn++
	return p.out.psn
}

// noteDelayedLocked records that q is delaying an ACK or a partial batch, so that it is
// sent within rc.MaxAckDelay.
func (p *port) noteDelayedLocked(q *qp) {
	if !q.delayed {
		q.delayed = true
		p.delayed = append(p.delayed, q)
	}
	p.clock.sendDelayedAt = min(p.clock.sendDelayedAt, p.now+rc.MaxAckDelay)
}

// Once more than maxPostponed queue pairs postpone their ACKs together, none does for
// crowdedPeriod. So many would hold up the window that they share, and go cheaply in batches.
const (
	maxPostponed  = 16
	crowdedPeriod = 100 * time.Millisecond
)

// sendDelayedLocked sends the delayed ACKs and partial batches that have not gone out
// with other packets meanwhile. Until they are due, it postpones those whose owner has just been
// given a completion, and may be about to reply.
func (p *port) sendDelayedLocked() {
	if len(p.postponed) > maxPostponed {
		p.clock.crowdedUntil = p.now + crowdedPeriod
	}
	due := p.now >= p.clock.sendDelayedAt || p.now < p.clock.crowdedUntil
	for _, q := range p.delayed {
		q.delayed = false
		switch {
		case due || !q.waiter.served:
			q.rc.SendDelayed(p.now)
		case !q.postponed:
			q.postponed = true
			p.postponed = append(p.postponed, q)
		}
	}
	clear(p.delayed)
	p.delayed = p.delayed[:0]
	if due {
		for _, q := range p.postponed {
			q.postponed = false
			q.rc.SendDelayed(p.now)
		}
		clear(p.postponed)
		p.postponed = p.postponed[:0]
	}
	if len(p.postponed) == 0 {
		p.clock.sendDelayedAt = rc.Never
	}
}
