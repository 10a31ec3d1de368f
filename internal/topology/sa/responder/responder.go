// Package responder is a subnet administrator for simulated subnets. Package sa
// explains the terms.
//
// responder.go handles requests, subscriptions and multi-packet answers. topology.go
// describes the subnet, and records.go derives the records from that description.
//
// The package has no goroutines or timers. A lost answer is sent again when the
// client asks again, and a lost Report stays lost. Its one lock is Responder.mu.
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
	subscriptions map[samad.Trap]map[uint16]bool // the LIDs that get each trap
	transfers     map[transfer]samad.Message     // the tables that are not yet acknowledged
	reports       uint64                         // the transaction ID of the last Report
}

// A transfer identifies a multi-packet answer by the client's LID and transaction ID.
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

// Handle takes a MAD from the port with the given LID, and sends the answer.
func (r *Responder) Handle(from uint16, mad []byte) {
	m, err := samad.Parse(mad)
	if err != nil || m.Method.IsResponse() {
		return
	}
	if m.RMPP.Flags&samad.Active != 0 {
		r.handleAck(from, m)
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
		records, answer.Status = newSnapshot(r.topology).query(m)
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
		answer.Data = append(answer.Data, b...)
		answer.Stride = len(b)
	}
	if m.Method == samad.GetTable && answer.Status == 0 {
		r.startTransfer(transfer{from, m.TID}, answer)
		answer = answer.Segment(1)
	}
	r.send(from, answer.Marshal())
}

// startTransfer keeps a table until its last segment is acknowledged.
func (r *Responder) startTransfer(t transfer, answer samad.Message) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.transfers) >= maxTransfers {
		clear(r.transfers) // a client that still wants its table will ask again
	}
	r.transfers[t] = answer
}

// handleAck sends the segments that an RMPP ack makes room for. Any other RMPP
// packet ends the transfer, as does the ack of the last segment.
func (r *Responder) handleAck(from uint16, ack samad.Message) {
	t := transfer{from, ack.TID}
	r.mu.Lock()
	answer, ok := r.transfers[t]
	last := uint32(answer.Segments())
	finished := ack.RMPP.Type != samad.RMPPAck || ack.RMPP.Segment >= last
	if finished {
		delete(r.transfers, t)
	}
	r.mu.Unlock()
	if !ok || finished {
		return
	}
	for n := ack.RMPP.Segment + 1; n <= min(last, ack.RMPP.Extent); n++ {
		r.send(from, answer.Segment(int(n)).Marshal())
	}
}

// subscribe starts or ends a subscription, as the InformInfo in m asks.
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
// changes, before it has rerouted. It sends TrapPortUp or TrapPortDown for each
// host port that it finds or loses.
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
