package transfer

import (
	"fmt"
	"slices"
	"sort"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A grant is a lease that a peer has opened, or is opening. peer.mu guards it.
type grant struct {
	id     uint64
	secret secret
	// rights is zero until the owner has answered.
	rights verbs.Access
	layout layout
	keys   [maxRails]railKeys

	transfers []*transfer
	// posted counts the slices on rails that are open at this end.
	posted  int
	revoked bool
}

// railKeys are a grant's keys on one rail. Until the owner has answered, they have neither extents
// nor an error.
type railKeys struct {
	rail    uint64
	extents []extent
	err     error
}

func (g *grant) isOpen() bool { return g.rights != 0 }

// locate returns the range of the owner's pool that the lease has from position on, up to its next gap.
func (g *grant) locate(position int) verbs.Range {
	i := sort.SearchInts(g.layout.ends, position+1)
	left := g.layout.ends[i] - position
	return verbs.Range{Offset: g.layout.ranges[i].End() - left, Len: left}
}

// extentAt returns the extent that holds the pool's byte at offset, or nil.
func (k *railKeys) extentAt(offset int) *extent {
	i := sort.Search(len(k.extents), func(i int) bool { return k.extents[i].End() > offset })
	if i == len(k.extents) || k.extents[i].Offset > offset {
		return nil
	}
	return &k.extents[i]
}

// joinGrantLocked gives t the grant for a lease, which it opens unless that has been done.
func (p *peer) joinGrantLocked(t *transfer, lease secret) {
	g := p.grantsBySecret[lease]
	if g == nil {
		g = &grant{id: p.nextIDLocked(), secret: lease}
		p.grants[g.id], p.grantsBySecret[lease] = g, g
		p.out.send(header{kind: kindOpen, grant: g.id}, g.secret[:])
	}
	t.grant, t.index = g, len(g.transfers)
	g.transfers = append(g.transfers, t)
	switch {
	case g.revoked:
		p.stopLocked(t, ErrRevoked)
	case g.isOpen():
		p.startLocked(t)
	}
}

// startLocked begins a transfer whose grant is open.
func (p *peer) startLocked(t *transfer) {
	if err := t.checkLease(t.grant.rights, t.grant.layout.size()); err != nil {
		p.stopLocked(t, err)
		return
	}
	p.queueLocked(t, span{bytes: t.size})
	p.advanceLocked(t)
	p.wakeRailsLocked()
}

func (p *peer) leaveGrantLocked(t *transfer) {
	g := t.grant
	last := len(g.transfers) - 1
	g.transfers[t.index] = g.transfers[last]
	g.transfers[t.index].index = t.index
	g.transfers[last] = nil
	g.transfers = g.transfers[:last]
	p.releaseIfDueLocked(g)
}

// releaseIfDueLocked releases a grant that has been revoked and has no more slices, or an unused one
// if too many are kept. The owner reads the fences of its closed rails first.
func (p *peer) releaseIfDueLocked(g *grant) {
	isSpare := len(g.transfers) == 0 && g.isOpen() && p.keptRanges > maxKeptRanges
	isDue := isSpare || (g.revoked && g.posted == 0)
	if !isDue || p.grants[g.id] != g {
		return
	}
	delete(p.grants, g.id)
	delete(p.grantsBySecret, g.secret)
	p.keptRanges -= len(g.layout.ranges)
	p.out.send(header{kind: kindRelease, grant: g.id}, nil)
}

// handleGrantMessageLocked handles a message about g.
func (p *peer) handleGrantMessageLocked(g *grant, h header, body []byte) (err error) {
	switch h.kind {
	case kindGrant:
		return p.grantedLocked(g, decodeRights(h.code), body)
	case kindRevoke:
		g.revoked = true
		for _, t := range slices.Clone(g.transfers) {
			p.stopLocked(t, ErrRevoked)
		}
		if g.posted > 0 {
			p.out.send(header{kind: kindStopping, grant: g.id}, nil)
		}
		p.releaseIfDueLocked(g)
		p.closeIfUnwantedLocked()
		return nil
	}
	keys := &g.keys[h.id%maxRails]
	if h.id < keys.rail {
		return nil
	}
	*keys = railKeys{rail: h.id}
	if h.code == 0 {
		keys.extents, err = parseExtents(body)
	} else {
		keys.err = fmt.Errorf("the owner cannot serve its pool there: %.300q", body)
	}
	p.wakeRailsLocked()
	return err
}

func (p *peer) grantedLocked(g *grant, rights verbs.Access, body []byte) error {
	layout, err := parseLayout(body)
	switch {
	case err != nil:
		return err
	case rights == 0 || g.isOpen():
		return violation("a grant with no rights, or a second one")
	}
	g.rights, g.layout = rights, layout
	p.keptRanges += len(layout.ranges)
	p.admitted = true
	p.changed.Broadcast()
	for _, t := range slices.Clone(g.transfers) {
		p.startLocked(t)
	}
	p.releaseIfDueLocked(g)
	return nil
}
