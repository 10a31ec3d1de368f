package softib

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// A port is all the state of one local address, under one lock. Whatever is
// done under the lock only notes its consequences: unlock sends the packets,
// wakes the waiters and sets the timer, once for the lot.
type port struct {
	link   Port
	info   PortInfo
	addr   netip.Addr
	cfg    Config
	origin time.Time

	mu sync.Mutex
	// now is when the lock was taken, counted from origin.
	now   time.Duration
	err   error
	users int
	done  chan struct{} // closed when err is set

	cm        *cm.Manager
	qps       map[uint32]*qp
	datagrams map[uint32]*datagramQP
	peers     map[peerKey]*peer
	watches   map[watchKey]*watch
	// touched holds the queue pairs that unlock must look at, and owing those
	// that are putting off an acknowledgement.
	touched, owing []*qp

	out outbox
	readers
	clock
	census
	rota     rota
	counters Counters
	stats    rc.Stats
}

// kinMark opens the GUID of every port of this package. Its locally
// administered bit keeps it apart from any vendor's.
const (
	kinMark  = 0x72dac1
	kinShift = 40
)

func newPort(link Port, addr netip.Addr, cfg Config) *port {
	p := &port{
		link: link, info: link.Info(), addr: addr, cfg: cfg, origin: time.Now(), users: 1, done: make(chan struct{}),
		qps: make(map[uint32]*qp), datagrams: make(map[uint32]*datagramQP),
		peers: make(map[peerKey]*peer), watches: make(map[watchKey]*watch),
	}
	p.cm = cm.New(cm.Config{
		InfiniBand: p.infiniBand(), GUID: kinMark<<kinShift | cfg.Rand()>>(64-kinShift), Rand: cfg.Rand,
		Send: p.sendMAD,
		MTU:  func(r cm.Route) int { return cmp.Or(p.mtu(fromCM(r)), p.info.MTU) },
	})
	p.rota.port, p.rota.alarm.Owner = p, &p.rota
	p.pumper.wakeup = make(chan struct{}, 1)
	p.armed, p.handoverAt, p.ackAt = rc.Never, rc.Never, rc.Never
	return p
}

func (p *port) infiniBand() bool { return p.info.GID.IsValid() }

func (p *port) lock() {
	p.mu.Lock()
	p.now = time.Since(p.origin)
}

// time returns now in the form that the connection manager takes.
func (p *port) time() time.Time { return p.origin.Add(p.now) }

func (p *port) unlock() {
	p.settle()
	if p.users == 0 && p.err == nil && (p.cfg.Exclusive || p.cm.Closing() == 0) {
		p.shutDown(net.ErrClosed)
	}
	p.setTimer()
	p.mu.Unlock()
}

// release undoes Provider.hold, for a caller without the lock.
func (p *port) release() {
	p.lock()
	p.users--
	p.unlock()
}

func (p *port) touch(q *qp) {
	if !q.touched {
		q.touched = true
		p.touched = append(p.touched, q)
	}
}

func (p *port) settle() {
	for {
		for i := 0; i < len(p.touched); i++ { // the slice grows
			q := p.touched[i]
			q.touched, p.touched[i] = false, nil
			q.settle()
		}
		p.touched = p.touched[:0]
		if _ = p.flush(); len(p.touched) == 0 {
			return
		}
	}
}

// shutDown ends everything on the port, and sends nothing more.
func (p *port) shutDown(cause error) {
	if p.err != nil {
		return
	}
	p.err = cause
	close(p.done)
	for _, q := range p.qps {
		q.fail(cause)
	}
	for _, d := range p.datagrams {
		p.wake(&d.waiter)
	}
	p.wake(&p.pumper)
	if p.timer != nil {
		p.timer.Stop()
	}
	_ = p.link.Close() // nobody is left to tell
}

// newQPN accounts for a queue pair, and returns a number for it.
func (p *port) newQPN() (uint32, error) {
	if p.err != nil {
		return 0, p.err
	}
	if len(p.qps)+len(p.datagrams) >= maxQueuePairs {
		return 0, fmt.Errorf("%w: %v has reached the limit of %d", verbs.ErrNoQueuePairs, p.addr, maxQueuePairs)
	}
	if err := p.link.Acquire(); err != nil {
		return 0, err
	}
	for {
		// The lowest numbers are for management and the highest for multicast.
		qpn := uint32(p.cfg.Rand()) & ib.Mask24
		if qpn >= 0x10 && qpn != ib.Mask24 && p.qps[qpn] == nil && p.datagrams[qpn] == nil {
			return qpn, nil
		}
	}
}

// mtu returns the largest payload that a route is thought to take, or 0 if it
// leads nowhere.
func (p *port) mtu(r Route) int {
	mtu := min(p.link.Describe(r).MTU.Value, p.info.MTU)
	if w := p.cfg.Ports.widths.get(p.addr, r.Addr); w.limit {
		return min(mtu, w.mtu)
	}
	return mtu
}

func (p *port) toCM(r Route, pkey uint16) cm.Route {
	return cm.Route{
		Local: cmp.Or(p.info.GID, p.addr), Remote: r.Addr, LocalLID: r.LocalLID, RemoteLID: r.RemoteLID,
		ServiceLevel: r.ServiceLevel, TrafficClass: r.TrafficClass, FlowLabel: r.FlowLabel, PKey: pkey,
	}
}

func fromCM(r cm.Route) Route {
	const ecnBits = 3 // nothing here reacts to a congestion mark
	return Route{
		Addr: r.Remote, LocalLID: r.LocalLID, RemoteLID: r.RemoteLID,
		ServiceLevel: r.ServiceLevel, TrafficClass: r.TrafficClass &^ ecnBits, FlowLabel: r.FlowLabel,
	}
}

func (p *port) sendMAD(r cm.Route, mad []byte) {
	p.emit(fromCM(r), &ib.Packet{
		Opcode: ib.UDSend, Migrated: true, PKey: cmp.Or(r.PKey, ib.DefaultPKey), DestQP: ib.ManagementQPN,
		PSN: p.nextPSN(), QKey: ib.ManagementQKey, SourceQP: ib.ManagementQPN, Payload: mad,
	})
}

// nextPSN numbers datagrams, for the reader of a capture.
func (p *port) nextPSN() uint32 {
	p.out.psn++
	return p.out.psn
}

// An outbox gathers packets that take one route, end to end in one buffer.
type outbox struct {
	route   Route
	buf     []byte
	ends    []int
	packets [][]byte
	psn     uint32
	// The last packets are of one length, and make a batch of so many bytes.
	length, batch int
}

// An outbox of outboxSize is sent as soon as a batch ends, while it is in cache.
const outboxSize = 48 << 10

func (p *port) emit(to Route, packet *ib.Packet) {
	o := &p.out
	size := packet.Len()
	if size != o.length || o.batch+size > p.info.Batch {
		o.length, o.batch = size, 0
	}
	if to != o.route || o.batch == 0 && len(o.buf) >= outboxSize {
		_ = p.flush()
		o.route = to
	}
	o.batch += size
	o.buf = packet.Append(o.buf)
	o.ends = append(o.ends, len(o.buf))
}

// flush sends the outbox. If the route proves too narrow, it returns a
// *verbs.SizeError, and the connections that need more are about to fail.
func (p *port) flush() error {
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
	o.buf, o.ends, o.packets, o.batch = o.buf[:0], o.ends[:0], o.packets[:0], 0
	if err != nil {
		p.narrowed(o.route, err)
	}
	return err
}

// narrowed dooms the connections on a route whose MTU has fallen below theirs.
// It cannot fail them on the spot, since one of them may be in mid-burst.
func (p *port) narrowed(r Route, err error) {
	size, ok := errors.AsType[*verbs.SizeError](err)
	if !ok {
		return
	}
	for _, q := range p.qps {
		if q.route == r && q.mtu > size.Limit && q.doom == nil {
			q.doom = fmt.Errorf("%w: the connection has an MTU of %d, and the path now takes only %d",
				verbs.ErrPeerLost, q.mtu, size.Limit)
			p.touch(q)
		}
	}
}
