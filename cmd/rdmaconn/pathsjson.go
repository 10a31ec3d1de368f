package main

import (
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

type pathsReport struct {
	Address        string            `json:"address"`
	Requirements   string            `json:"requirements"`
	Paths          []pathReport      `json:"paths"`
	Chosen         []int             `json:"chosen"`
	SharedByChosen []componentReport `json:"shared_by_chosen"`
	SharedByAll    []componentReport `json:"shared_by_all"`
	// Capacity is that of the chosen paths together. AfterFailure is what is left of it after
	// the worst failure that they must survive.
	Capacity     *capacityReport `json:"capacity,omitempty"`
	AfterFailure *capacityReport `json:"capacity_after_failure,omitempty"`
	Error        string          `json:"error,omitempty"`
}

type capacityReport struct {
	Bandwidth     figure[int64]    `json:"bandwidth_bits_per_second"`
	LimitedBy     []limitReport    `json:"limited_by"`
	Lost          *componentReport `json:"lost,omitempty"`
	SharingUnseen bool             `json:"sharing_unseen"`
}

// A limitReport has no component if the limit is a path's own.
type limitReport struct {
	Component *componentReport `json:"component,omitempty"`
	Return    bool             `json:"return"`
	From      string           `json:"from,omitempty"`
	Rate      figure[int64]    `json:"rate_bits_per_second"`
}

type pathReport struct {
	Number       int               `json:"number"`
	Provider     string            `json:"provider"`
	Device       string            `json:"device,omitempty"`
	Port         int               `json:"port,omitempty"`
	Interface    string            `json:"interface,omitempty"`
	Local        netip.Addr        `json:"local,omitzero"`
	Remote       netip.AddrPort    `json:"remote"`
	FlowLabel    uint32            `json:"flow_label,omitempty"`
	MTU          figure[int]       `json:"mtu"`
	Bandwidth    figure[int64]     `json:"bandwidth_bits_per_second"`
	Latency      figure[int64]     `json:"latency_ns"`
	Reachable    figure[bool]      `json:"reachable"`
	Components   []componentReport `json:"components"`
	NUMANode     *int              `json:"numa_node,omitempty"`
	Limits       []limitReport     `json:"limits"`
	LimitedBy    []limitReport     `json:"limited_by"`
	MiddleUnseen bool              `json:"middle_unseen"`
	Remedies     []remedyReport    `json:"remedies,omitempty"`
	Misses       []missReport      `json:"misses"`
	Notes        []string          `json:"notes,omitempty"`
	Ethernet     *ethernetReport   `json:"ethernet,omitempty"`
	InfiniBand   *infiniBandReport `json:"infiniband,omitempty"`
}

// A figure that is unknown has a null value.
type figure[T bool | int | int64] struct {
	Value  *T         `json:"value"`
	Source qos.Source `json:"source"`
}

func figureOf[T bool | int | int64](value T, source qos.Source) figure[T] {
	if source == qos.Unknown {
		return figure[T]{}
	}
	return figure[T]{&value, source}
}

type componentReport struct {
	Kind   qos.Domains `json:"kind"`
	Side   qos.Side    `json:"side"`
	Name   string      `json:"name"`
	Source qos.Source  `json:"source"`
}

type remedyReport struct {
	Side    qos.Side `json:"side"`
	Command string   `json:"command"`
}

type missReport struct {
	Requirement string `json:"requirement"`
	Reason      string `json:"reason"`
}

type ethernetReport struct {
	Gateway    netip.Addr `json:"gateway,omitzero"`
	VLAN       int        `json:"vlan,omitempty"`
	Ports      []string   `json:"ports,omitempty"`
	FlowLabels bool       `json:"flow_labels"`
}

type infiniBandReport struct {
	SourceGID      netip.Addr  `json:"source_gid"`
	DestinationGID netip.Addr  `json:"destination_gid"`
	SourceLID      uint16      `json:"source_lid"`
	DestinationLID uint16      `json:"destination_lid"`
	PartitionKey   uint16      `json:"partition_key"`
	ServiceLevel   uint8       `json:"service_level"`
	QoSClass       uint16      `json:"qos_class"`
	PacketLifetime uint8       `json:"packet_lifetime"`
	Forward        []hopReport `json:"forward,omitempty"`
	Return         []hopReport `json:"return,omitempty"`
}

type hopReport struct {
	// GUID is text, since many readers of JSON round numbers to 53 bits.
	GUID string `json:"guid"`
	Name string `json:"name"`
	In   int    `json:"in"`
	Out  int    `json:"out"`
	Rate int64  `json:"rate_bits_per_second,omitempty"`
}

// convertAll converts each item. It never returns nil, which JSON would print as null.
func convertAll[From, To any](items []From, convert func(From) To) []To {
	list := make([]To, len(items))
	for i, item := range items {
		list[i] = convert(item)
	}
	return list
}

func (d *decision) report() pathsReport {
	r := pathsReport{
		Address:        d.address,
		Requirements:   d.need.String(),
		Paths:          convertAll(d.verdicts, reportPath),
		Chosen:         append([]int{}, d.chosen...),
		SharedByChosen: reportComponents(d.sharedByChosen),
		SharedByAll:    reportComponents(d.sharedByAll),
	}
	for i := range r.Paths {
		r.Paths[i].Number = i + 1
	}
	if len(d.chosen) > 0 {
		r.Capacity = reportCapacity(d.capacity)
	}
	if d.afterFailure.Lost != (qos.Component{}) {
		r.AfterFailure = reportCapacity(d.afterFailure)
	}
	if d.err != nil {
		r.Error = d.err.Error()
	}
	return r
}

func reportComponents(parts []qos.Component) []componentReport {
	return convertAll(parts, func(c qos.Component) componentReport { return componentReport(c) })
}

// optionalComponent returns nil for the zero Component.
func optionalComponent(c qos.Component) *componentReport {
	if c == (qos.Component{}) {
		return nil
	}
	return new(componentReport(c))
}

// numaNumber returns nil for an unknown node.
func numaNumber(n qos.NUMANode) *int {
	if !n.Known() {
		return nil
	}
	return new(n.Number())
}

func reportLimit(l provider.Limit) limitReport {
	return limitReport{optionalComponent(l.Component), l.Return, l.From, figureOf(int64(l.Rate.Value), l.Rate.Source)}
}

func reportCapacity(c pathsel.Capacity) *capacityReport {
	return &capacityReport{
		Bandwidth:     figureOf(int64(c.Bandwidth.Value), c.Bandwidth.Source),
		LimitedBy:     convertAll(c.Bottlenecks, reportLimit),
		Lost:          optionalComponent(c.Lost),
		SharingUnseen: c.SharingUnseen,
	}
}

func reportPath(v pathsel.Verdict) pathReport {
	p := v.Path
	r := pathReport{
		Provider:     verbs.Name(p.Provider),
		Device:       p.Device,
		Port:         p.Port,
		Interface:    p.Interface,
		Local:        p.Local,
		Remote:       p.Remote,
		FlowLabel:    p.FlowLabel,
		MTU:          figureOf(p.MTU.Value, p.MTU.Source),
		Bandwidth:    figureOf(int64(p.Bandwidth.Value), p.Bandwidth.Source),
		Latency:      figureOf(int64(p.Latency.Value), p.Latency.Source),
		Reachable:    figureOf(p.Reachable.Value, p.Reachable.Source),
		Components:   reportComponents(p.Components),
		Misses:       convertAll(v.Misses, func(m pathsel.Miss) missReport { return missReport(m) }),
		NUMANode:     numaNumber(p.NUMANode),
		Limits:       convertAll(p.Limits, reportLimit),
		LimitedBy:    convertAll(limitedBy(&p), reportLimit),
		MiddleUnseen: p.MiddleUnseen,
		Remedies:     convertAll(p.Remedies, func(r provider.Remedy) remedyReport { return remedyReport(r) }),
		Notes:        p.Notes,
		Ethernet:     (*ethernetReport)(p.Ethernet),
	}
	if ib := p.InfiniBand; ib != nil {
		r.InfiniBand = &infiniBandReport{
			SourceGID:      ib.SourceGID,
			DestinationGID: ib.DestinationGID,
			SourceLID:      ib.SourceLID,
			DestinationLID: ib.DestinationLID,
			PartitionKey:   ib.PartitionKey,
			ServiceLevel:   ib.ServiceLevel,
			QoSClass:       ib.QoSClass,
			PacketLifetime: ib.PacketLifetime,
			Forward:        convertAll(ib.Forward, reportHop),
			Return:         convertAll(ib.Return, reportHop),
		}
	}
	return r
}

func reportHop(h provider.Hop) hopReport {
	return hopReport{GUID: guid(h.GUID), Name: h.Name, In: h.In, Out: h.Out, Rate: int64(h.Rate)}
}
