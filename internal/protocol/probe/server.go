package probe

import (
	"context"
	"io"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The limits on the probes of one listener. A prober that exceeds them is refused,
// so that probes cannot starve the application's connections.
const (
	// maxProbes is the most probes at once.
	maxProbes = 64
	// MaxPerPeer is the most probes at once from one address.
	MaxPerPeer = 8

	// These bound one probe.
	lifetime    = 10 * time.Second
	maxRequests = 256
	maxBytes    = 256 << 20

	// One token bucket limits the bytes of all probes. It counts in KiB.
	bucketKiB          = 4 << 20
	refillKiBPerSecond = 128 << 10
)

// A Server answers the probes that reach one listener.
type Server struct {
	id        uint64
	addresses func() []Address
	bucket    *rate.Limiter

	mu     sync.Mutex
	active int
	byPeer map[netip.Addr]int
}

// NewServer returns a server that advertises what addresses returns.
func NewServer(addresses func() []Address) *Server {
	return &Server{
		id:        rand.Uint64() | 1, // never zero
		addresses: addresses,
		bucket:    rate.NewLimiter(refillKiBPerSecond, bucketKiB),
		byPeer:    make(map[netip.Addr]int),
	}
}

// ID returns the number that the server's greetings have as their Listener.
func (s *Server) ID() uint64 { return s.id }

// Admit returns the function that accepts and serves a probe, which the caller must
// run. That function returns when the probe or ctx ends. If there are too many
// probes, Admit rejects the request and returns nil.
func (s *Server) Admit(
	req verbs.Request, hello stream.Hello, cfg stream.Config, describe Describer,
) (serve func(ctx context.Context)) {
	local, remote := req.Addrs()
	if !s.count(remote.Addr(), +1) {
		_ = req.Reject(stream.Refusal(stream.ErrBacklog)) // the peer may have gone
		return nil
	}
	return func(ctx context.Context) {
		defer s.count(remote.Addr(), -1)
		ctx, cancel := context.WithTimeout(ctx, lifetime)
		defer cancel()
		cfg.Class = hello.ClassFor(cfg.Class)
		c, err := stream.Accept(ctx, req, hello, cfg)
		if err != nil {
			return
		}
		defer c.Abort()
		stopAbort := context.AfterFunc(ctx, c.Abort)
		defer stopAbort()
		// Only the prober cares why a probe ended.
		_ = s.converse(c, visit{local.Addr(), commonVersion(hello), describe})
	}
}

// count adds change to the number of peer's active probes, unless that would exceed
// a limit. It reports whether it did.
func (s *Server) count(peer netip.Addr, change int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.active+change > maxProbes || s.byPeer[peer]+change > MaxPerPeer {
		return false
	}
	s.active += change
	s.byPeer[peer] += change
	if s.byPeer[peer] == 0 {
		delete(s.byPeer, peer)
	}
	return true
}

// A visit is one probe, as the listener sees it.
type visit struct {
	// reached is the address that the prober connected to.
	reached netip.Addr
	version uint8
	// describe may be nil.
	describe Describer
}

// greeting encodes the greeting for v.
func (s *Server) greeting(v visit) []byte {
	g := Greeting{Listener: s.id, version: v.version}
	for _, a := range s.addresses() {
		switch {
		case a.Addr.WithZone("") == v.reached.WithZone(""):
			if v.version < describingVersion && v.describe != nil {
				// This prober cannot ask for the ports that its path really uses.
				if d, ok := v.describe(verbs.Sighting{}); ok {
					a.Components = d.Components
				}
			}
			// This address goes first, so that it is never left out for lack of room.
			g.Addresses = slices.Insert(g.Addresses, 0, a)
		case Offered(v.reached, a.Addr):
			g.Addresses = append(g.Addresses, a)
		}
	}
	return g.marshal()
}

// converse sends the greeting, and then answers the prober's requests.
func (s *Server) converse(c io.ReadWriter, v visit) error {
	if _, err := c.Write(s.greeting(v)); err != nil {
		return err
	}
	bytesLeft := uint32(maxBytes)
	for range maxRequests {
		m, err := readMessage(c)
		if err != nil {
			return err
		}
		if m.op == opDescribe && v.version >= describingVersion {
			if err := serveDescribe(c, m, v.describe); err != nil {
				return err
			}
			v.describe = nil // a description takes many queries, so a probe gets only one
			continue
		}
		m.status = statusRefused
		switch m.op {
		case opEcho:
			m.status = statusOK
		case opUpload, opDownload:
			if m.n <= bytesLeft && s.bucket.AllowN(time.Now(), int(m.n>>10)+1) {
				m.status = statusOK
				bytesLeft -= m.n
			}
		}
		if err := m.write(c); err != nil {
			return err
		}
		if m.status != statusOK {
			continue
		}
		if err := serveTransfer(c, m); err != nil {
			return err
		}
	}
	return nil
}

// serveTransfer moves the bytes that m asked for, if any. It confirms an upload by
// sending m again.
func serveTransfer(c io.ReadWriter, m message) error {
	switch m.op {
	case opDownload:
		return transfer(m.n, c.Write)
	case opUpload:
		if err := transfer(m.n, c.Read); err != nil {
			return err
		}
		return m.write(c)
	}
	return nil
}
