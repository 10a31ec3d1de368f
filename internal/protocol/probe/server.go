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

// What one listener spends on probes. Beyond these a prober is refused, and
// connections are not affected.
const (
	maxProbes = 64
	// MaxPerPeer is the most probes at once from one address.
	MaxPerPeer = 8

	// These bound one probe.
	lifetime    = 10 * time.Second
	maxRequests = 256
	maxBytes    = 256 << 20

	// The bytes of all probes come from one bucket, counted in KiB.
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
		id: rand.Uint64() | 1, addresses: addresses,
		bucket: rate.NewLimiter(refillKiBPerSecond, bucketKiB), byPeer: make(map[netip.Addr]int),
	}
}

// Admit takes up a request, and returns the function that serves it until ctx
// ends at the latest. If there are too many probes, it rejects the request and
// returns nil.
func (s *Server) Admit(req verbs.Request, hello stream.Hello, cfg stream.Config) (serve func(ctx context.Context)) {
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
		defer context.AfterFunc(ctx, c.Abort)()
		// How a probe ends is of interest to the prober alone.
		_ = s.converse(c, local.Addr())
	}
}

func (s *Server) count(peer netip.Addr, change int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.active+change > maxProbes || s.byPeer[peer]+change > MaxPerPeer {
		return false
	}
	s.active += change
	if s.byPeer[peer] += change; s.byPeer[peer] == 0 {
		delete(s.byPeer, peer)
	}
	return true
}

func (s *Server) greeting(reached netip.Addr) []byte {
	g := Greeting{Listener: s.id}
	for _, a := range s.addresses() {
		switch {
		case a.Addr.WithZone("") == reached.WithZone(""):
			// It goes first, so that it is never the one that does not fit.
			g.Addresses = slices.Insert(g.Addresses, 0, a)
		case Offered(reached, a.Addr):
			g.Addresses = append(g.Addresses, a)
		}
	}
	return g.marshal()
}

func (s *Server) converse(c io.ReadWriter, reached netip.Addr) error {
	if _, err := c.Write(s.greeting(reached)); err != nil {
		return err
	}
	left := uint32(maxBytes)
	for range maxRequests {
		m, err := readMessage(c)
		if err != nil {
			return err
		}
		m.status = statusOK
		switch bulk := m.op == opUpload || m.op == opDownload; {
		case bulk && m.n <= left && s.bucket.AllowN(time.Now(), int(m.n>>10)+1):
			left -= m.n
		case m.op != opEcho:
			m.status = statusRefused
		}
		if err = m.write(c); err == nil && m.status == statusOK {
			err = carryOut(c, m)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func carryOut(c io.ReadWriter, m message) error {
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
