package multipath

import (
	"context"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Plan says which paths a dialer wants, and how to use them.
//
// The dialer opens a plain stream on one path, with the extension from Offer. If
// Agreed is true of that stream, it calls Open, Conn.AwaitPaths and Conn.Start.
type Plan struct {
	// Paths are in order of preference. There are at most MaxPaths.
	Paths []provider.Path
	// Stripe spreads data over all the paths. Otherwise all but one stand by.
	Stripe bool
	// Class is the traffic class of every path.
	Class    qos.Class
	Redialer Redialer
}

// dialerID returns the ID under which connections share their paths. It depends on what
// steers packets and may be hidden from the listener's back end.
func (p *Plan) dialerID() endID {
	var steering struct {
		provider   provider.Provider
		class      qos.Class
		flowLabels [MaxPaths]uint32
	}
	steering.provider = p.Paths[0].Provider
	steering.class = p.Class
	for i := range p.Paths {
		steering.flowLabels[i] = p.Paths[i].FlowLabel
	}
	return newEndID(steering)
}

// Offer returns the extension that proposes the plan on the path with the given
// index.
func (p *Plan) Offer(index int) stream.Extension {
	t := terms{paths: len(p.Paths), first: index, stripe: p.Stripe, dialer: p.dialerID()}
	return stream.Extension{Kind: kindOpen, Token: t.token()}
}

// Agreed reports whether the peer of s has accepted an offer. After an error, s can
// be used neither as a subflow nor as a plain stream.
func Agreed(s *stream.Conn) (bool, error) {
	e := s.Peer().Extension
	if e.Kind == kindOpen && (e.Token[0] < 1 || e.Token[0] > version) {
		return false, protocolError("chose version %d of multipath, which was not offered", e.Token[0])
	}
	return e.Kind == kindOpen, nil
}

// Open returns a connection whose first subflow is s, on which offer was agreed, and
// begins to dial the other paths. The peer's Accept does not return until Start.
func (p *Plan) Open(s *stream.Conn, offer stream.Extension, cfg Config) *Conn {
	t, _ := parseTerms(offer) // Offer made it
	c := newConn(t, newSecret(offer.Token, s.Peer().Extension.Token), cfg)
	c.redialer = p.Redialer
	for i := range c.slots {
		c.slots[i].info.Path = p.Paths[i]
		c.slots[i].redial.skipBackoff = make(chan struct{}, 1)
	}
	c.firstInfo = s.Info()
	c.watchProvider(c.firstInfo.Path.Provider)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.attachMayUnlock(&c.slots[t.first], s, 0, nil)
	return c
}

// AwaitPaths waits until each path has joined or has failed to, or until ctx ends or
// deadline passes. If all is set, the first failure ends the wait. It returns the index
// of a path that is missing, or -1, with that path's error if it has one yet.
func (c *Conn) AwaitPaths(ctx context.Context, deadline time.Time, all bool) (missing int, err error) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	stop := c.wakeWhenDone(ctx)
	defer stop()
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		missing, dialing, err := c.missingPath()
		if !dialing || (all && err != nil) || c.err != nil || ctx.Err() != nil {
			return missing, err
		}
		c.changed.Wait()
	}
}

// missingPath returns the index of a slot that has no subflow, or -1. It prefers a
// slot that has an error, and returns that too. dialing reports whether some slot
// has neither a subflow nor an error yet.
func (c *Conn) missingPath() (index int, dialing bool, err error) {
	index = -1
	for i := range c.slots {
		s := &c.slots[i]
		if s.subflow != nil {
			continue
		}
		if s.err == nil {
			dialing = true
		}
		if err == nil {
			index, err = i, s.err
		}
	}
	return index, dialing, err
}

// Start confirms the connection, which lets the peer's Accept return.
func (c *Conn) Start() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.err // a failure during the flush is left for the next call to report
	c.start()
	c.flushMayUnlock()
	return err
}
