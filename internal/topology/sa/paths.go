package sa

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Query asks for the reversible paths between two ports.
type Query struct {
	// Source and Destination are GIDs.
	Source, Destination netip.Addr
	// PartitionKey is the P_Key, or zero for the SA's choice.
	PartitionKey uint16
	// ServiceID and QoSClass select a rule of the subnet's QoS policy.
	ServiceID uint64
	QoSClass  uint16
}

// ServiceID returns the service ID of a port in the RDMA connection manager's
// space for reliable connections.
func ServiceID(port uint16) uint64 { return uint64(mad.SpaceTCP.Service(port)) }

// record returns the mask and the record that ask for all of q's paths.
func (q Query) record() (samad.Mask, samad.PathRecord) {
	mask := samad.PathSGID | samad.PathDGID | samad.PathReversible | samad.PathServiceID | samad.PathQoSClass
	if q.PartitionKey != 0 {
		mask |= samad.PathPartitionKey
	}
	return mask, samad.PathRecord{
		SGID:         q.Source,
		DGID:         q.Destination,
		Reversible:   true,
		PartitionKey: q.PartitionKey,
		ServiceID:    q.ServiceID,
		QoSClass:     q.QoSClass,
	}
}

// firstChoiceRecord is like record, but asks only for the SA's first choice.
func (q Query) firstChoiceRecord() (samad.Mask, samad.PathRecord) {
	mask, want := q.record()
	want.NumPaths = 1
	return mask | samad.PathNumPaths, want
}

func (q Query) validate() error {
	if !q.Source.Is6() || !q.Destination.Is6() {
		return fmt.Errorf("paths from %v to %v: both ends must be GIDs", q.Source, q.Destination)
	}
	return nil
}

func (q Query) noPathError() error {
	return fmt.Errorf("%w: the subnet administrator has no path from GID %v to %v",
		verbs.ErrUnreachable, q.Source, q.Destination)
}

// Route returns base with the details of the SA's first choice of path, and
// without routes or figures. It costs at most one query. If there is no path,
// the error is verbs.ErrUnreachable.
func (c *Client) Route(ctx context.Context, base provider.Path, q Query) (provider.Path, error) {
	if err := q.validate(); err != nil {
		return provider.Path{}, err
	}
	epoch := c.recordAddrs(base, q)
	mask, want := q.firstChoiceRecord()
	r, err := get(ctx, c, mask, want)
	if errors.Is(err, errNoRecord) || (err == nil && !usable(r)) {
		err = q.noPathError()
	}
	if err != nil {
		return provider.Path{}, err
	}
	c.confirmPath(q, r, epoch)
	return q.path(base, r), nil
}

// Recheck asks again for Route's answer, if that is cached and older than
// negativeLifetime. It does not wait. If the answer differs, a trap was lost, so
// the client clears its cache and tells the watchers.
func (c *Client) Recheck(q Query) {
	mask, want := q.firstChoiceRecord()
	r := newRequest(samad.Get, mask, want)
	c.mu.Lock()
	defer c.mu.Unlock()
	old := c.entries[r]
	if c.Err() != nil || old == nil || old.expires.IsZero() || len(old.data) == 0 {
		return
	}
	age := cacheLifetime - time.Until(old.expires)
	if age <= negativeLifetime {
		return
	}
	c.evict(r)
	c.workers.Go(func() {
		current, err := c.ask(c.ctx, r)
		if err == nil && !bytes.Equal(current.data, old.data) {
			c.assumeChanged()
		}
	})
}

// Paths returns a copy of base for each path, the SA's first choice first, with
// its details, routes, figures and components. What could not be learned is in
// its Notes. If there is no path, the error is verbs.ErrUnreachable.
func (c *Client) Paths(ctx context.Context, base provider.Path, q Query) ([]provider.Path, error) {
	if err := q.validate(); err != nil {
		return nil, err
	}
	// If the subnet changes meanwhile, the paths may be part old and part new, so
	// they are listed once more.
	for firstTry := true; ; firstTry = false {
		epoch := c.recordAddrs(base, q)
		paths, complete, err := c.list(ctx, base, q)
		if err != nil {
			return nil, err
		}
		upToDate := c.storeListing(q, paths, complete, epoch)
		if !upToDate && firstTry {
			continue
		}
		if len(paths) == 0 {
			return nil, q.noPathError()
		}
		return paths, nil
	}
}

// list returns q's paths, and whether they are all that there are.
func (c *Client) list(
	ctx context.Context, base provider.Path, q Query,
) (paths []provider.Path, complete bool, err error) {
	records, complete, err := c.records(ctx, q)
	if err != nil || len(records) == 0 {
		return nil, complete, err
	}
	base.Notes = slices.Clip(base.Notes)
	if !complete {
		note := fmt.Sprintf("only the first %d of the subnet administrator's paths are listed", len(records))
		base.Notes = append(base.Notes, note)
	}
	if err := c.trapError(); err != nil {
		note := fmt.Sprintf("changes to the subnet are noticed late, since its traps do not arrive: %v", err)
		base.Notes = append(base.Notes, note)
	}
	t := newTracer(c, records[0])
	for _, r := range records {
		p := q.path(base, r)
		t.describe(ctx, &p)
		paths = append(paths, p)
	}
	return paths, complete, cmp.Or(ctx.Err(), c.Err())
}

// usable reports whether r has unicast LIDs and a valid MTU.
func usable(r samad.PathRecord) bool {
	const firstMulticastLID = 0xc000
	return min(r.SLID, r.DLID) > 0 && max(r.SLID, r.DLID) < firstMulticastLID && r.MTU.Bytes() > 0
}

// records returns q's PathRecords, and whether they are all that there are.
func (c *Client) records(ctx context.Context, q Query) (records []samad.PathRecord, complete bool, err error) {
	mask, want := q.record()
	want.NumPaths = samad.MaxNumPaths
	records, truncated, err := getTable(ctx, c, mask|samad.PathNumPaths, want)
	if err != nil {
		return nil, false, err
	}
	complete = !truncated && len(records) < samad.MaxNumPaths
	if !truncated && !complete {
		// There may be more paths than NumPaths can ask for. A query ought to set that
		// field, but OpenSM returns all paths if it does not.
		all, allTruncated, err := getTable(ctx, c, mask, want)
		if err == nil && !allTruncated && len(all) >= len(records) {
			records = all
			complete = true
		}
	}
	records = slices.DeleteFunc(records, func(r samad.PathRecord) bool { return !usable(r) })
	if truncated && len(records) > 0 {
		records, complete, err = c.queryLIDPairs(ctx, q, records)
		if err != nil {
			return nil, false, err
		}
	}
	slices.SortStableFunc(records, func(a, b samad.PathRecord) int { return cmp.Compare(a.Preference, b.Preference) })
	return records[:min(len(records), maxPaths)], complete && len(records) <= maxPaths, nil
}

// queryLIDPairs completes a truncated table, with a query for each pair of LIDs. It
// asks first for the pairs with equal offsets from their ports' base LIDs, because
// their routes have the least in common.
func (c *Client) queryLIDPairs(
	ctx context.Context, q Query, records []samad.PathRecord,
) (_ []samad.PathRecord, complete bool, err error) {
	src, srcErr := get(ctx, c, samad.PortInfoLID, samad.PortInfoRecord{LID: records[0].SLID})
	dst, dstErr := get(ctx, c, samad.PortInfoLID, samad.PortInfoRecord{LID: records[0].DLID})
	if srcErr != nil || dstErr != nil {
		return records, false, ctx.Err()
	}
	have := map[[2]uint16]bool{}
	for _, r := range records {
		have[[2]uint16{r.SLID, r.DLID}] = true
	}
	mask, want := q.record()
	sources, destinations := 1<<src.LMC, 1<<dst.LMC
	for n := range min(sources*destinations, maxPairQueries) {
		i, shift := n%sources, n/sources
		want.SLID = src.LID + uint16(i)
		want.DLID = dst.LID + uint16((i+shift)%destinations)
		if have[[2]uint16{want.SLID, want.DLID}] {
			continue
		}
		r, err := get(ctx, c, mask|samad.PathSLID|samad.PathDLID, want)
		switch {
		case errors.Is(err, errNoRecord):
		case err != nil:
			return nil, false, err
		case usable(r):
			// The SA gives the best preference to any path that is asked for alone,
			// so use that of the last path instead.
			r.Preference = records[len(records)-1].Preference
			records = append(records, r)
		}
	}
	return records, sources*destinations <= maxPairQueries, nil
}

// path returns a copy of p with the details in r.
func (q Query) path(p provider.Path, r samad.PathRecord) provider.Path {
	p.FlowLabel = r.FlowLabel
	p.Components = slices.Clone(p.Components)
	p.Notes = slices.Clone(p.Notes)
	p.InfiniBand = &provider.InfiniBandPath{
		SourceGID:      q.Source,
		DestinationGID: q.Destination,
		SourceLID:      r.SLID,
		DestinationLID: r.DLID,
		PartitionKey:   r.PartitionKey,
		ServiceLevel:   r.ServiceLevel,
		QoSClass:       q.QoSClass,
		TrafficClass:   r.TrafficClass,
		HopLimit:       r.HopLimit,
		MTU:            r.MTU.Bytes(),
		Rate:           r.Rate.Speed(),
		PacketLifetime: r.PacketLifetime,
	}
	return p
}

// reported returns v as a figure that the SA reported. Zero gives an unknown figure.
func reported[T int | qos.Rate](v T) qos.Figure[T] {
	if v == 0 {
		return qos.Figure[T]{}
	}
	return qos.Figure[T]{Value: v, Source: qos.Reported}
}
