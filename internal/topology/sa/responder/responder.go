// Package responder is a subnet administrator for simulated subnets. It has no
// goroutines or timers: a lost answer is sent again when the client asks again,
// and a lost Report stays lost.
package responder

import (
	"maps"
	"slices"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

// maxTransfers bounds the multi-packet answers that await acknowledgement.
const maxTransfers = 1024

// A Responder answers the SA requests of a subnet's ports. It is safe for
// concurrent use, and holds no lock while it calls its Topology or sends.
type Responder struct {
	topology Topology
	send     func(to uint16, mad []byte)

	mu            sync.Mutex
	requests      map[samad.Attribute]int
	subscriptions map[samad.Trap]map[uint16]bool
	transfers     map[transfer]samad.Message
	reports       uint64
}

type transfer struct {
	to  uint16
	tid uint64
}

// New returns a responder for topology. It calls send with each 256-byte MAD
// for a port, and does not touch the MAD again.
func New(topology Topology, send func(to uint16, mad []byte)) *Responder {
	return &Responder{
		topology:      topology,
		send:          send,
		requests:      map[samad.Attribute]int{},
		subscriptions: map[samad.Trap]map[uint16]bool{},
		transfers:     map[transfer]samad.Message{},
	}
}

// Handle takes a MAD from the port with the given LID, and sends what answers it.
func (r *Responder) Handle(from uint16, mad []byte) {
	m, err := samad.Parse(mad)
	if err != nil || m.Method.IsResponse() {
		return
	}
	if m.RMPP.Flags&samad.Active != 0 {
		r.resume(from, m)
		return
	}
	r.mu.Lock()
	r.requests[m.Attribute]++
	r.mu.Unlock()

	answer := samad.Message{Method: m.Method.Response(), TID: m.TID, Attribute: m.Attribute, Mask: m.Mask}
	var records []samad.Record
	switch {
	case m.Method == samad.Set && m.Attribute == samad.AttrInformInfo:
		records, answer.Status = r.subscribe(from, m)
	case m.Method == samad.Get || m.Method == samad.GetTable:
		records, answer.Status = index(r.topology).query(m)
	default:
		answer.Status = samad.StatusUnsupported
	}
	if m.Method == samad.Get && answer.Status == 0 && len(records) != 1 {
		answer.Status = samad.StatusTooManyRecords
		if len(records) == 0 {
			answer.Status = samad.StatusNoRecords
		}
		records = nil
	}
	for _, record := range records {
		b := samad.Encode(record)
		answer.Data, answer.Stride = append(answer.Data, b...), len(b)
	}
	if m.Method == samad.GetTable && answer.Status == 0 {
		r.keep(transfer{from, m.TID}, answer)
		answer = answer.Segment(1)
	}
	r.send(from, answer.Marshal())
}

// keep holds a table until its last segment is acknowledged.
func (r *Responder) keep(t transfer, answer samad.Message) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.transfers) >= maxTransfers {
		clear(r.transfers) // the few that are still wanted are asked for again
	}
	r.transfers[t] = answer
}

// resume sends the segments that an acknowledgement makes room for.
func (r *Responder) resume(from uint16, ack samad.Message) {
	t := transfer{from, ack.TID}
	r.mu.Lock()
	answer, ok := r.transfers[t]
	last := uint32(answer.Segments())
	if ack.RMPP.Type != samad.RMPPAck || ack.RMPP.Segment >= last {
		delete(r.transfers, t)
		ok = false
	}
	r.mu.Unlock()
	for n := ack.RMPP.Segment + 1; ok && n <= min(last, ack.RMPP.Extent); n++ {
		r.send(from, answer.Segment(int(n)).Marshal())
	}
}

func (r *Responder) subscribe(from uint16, m samad.Message) ([]samad.Record, samad.Status) {
	info, err := samad.Decode[samad.InformInfo](m.Data)
	r.mu.Lock()
	defer r.mu.Unlock()
	ports := r.subscriptions[info.Trap]
	switch {
	case err != nil, !info.Subscribe && !ports[from]:
		return nil, samad.StatusInvalid
	case !info.Subscribe:
		delete(ports, from)
	case ports == nil:
		r.subscriptions[info.Trap] = map[uint16]bool{from: true}
	default:
		ports[from] = true
	}
	return []samad.Record{info}, 0
}

// Trap sends a Report to the ports that have subscribed to n's trap. A subnet
// manager sends TrapLinkState from the switch at each end of a link that
// changes, before it has rerouted, and TrapPortUp or TrapPortDown for each host
// port that it finds or loses.
func (r *Responder) Trap(n samad.Notice) {
	to := r.Subscribers(n.Trap)
	r.mu.Lock()
	r.reports++
	report := samad.Message{Method: samad.Report, TID: r.reports, Attribute: samad.AttrNotice, Data: samad.Encode(n)}
	r.mu.Unlock()
	for _, lid := range to {
		r.send(lid, report.Marshal())
	}
}

// Subscribers returns, in order, the LIDs that a trap is reported to.
func (r *Responder) Subscribers(trap samad.Trap) []uint16 {
	r.mu.Lock()
	defer r.mu.Unlock()
	ports := map[uint16]bool{}
	maps.Copy(ports, r.subscriptions[trap])
	maps.Copy(ports, r.subscriptions[samad.AnyTrap])
	return slices.Sorted(maps.Keys(ports))
}

// Requests returns how many requests for a kind of record have arrived.
func (r *Responder) Requests(a samad.Attribute) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.requests[a]
}
