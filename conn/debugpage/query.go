package debugpage

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A page is built in memory, and allocates about 3 KB for each socket on it.
const defaultLimit, maxLimit = 1000, 100_000

// The values that the filters take. A misspelt one is refused, because an empty list
// would look like good news.
var (
	kinds = []conn.SocketKind{
		conn.KindStream, conn.KindEndpoint, conn.KindPacket, conn.KindListener, conn.KindEndpointListener,
	}
	states = []conn.SocketState{
		conn.SocketOpen, conn.SocketWriteClosed, conn.SocketPeerClosed, conn.SocketClosing,
		conn.SocketFailed, conn.SocketListening, conn.SocketDraining, conn.SocketStuck,
	}
	networks = []string{"ib", "roce", "iwarp", "shm", "tcp"}
	backends = []provider.Backend{provider.Adapter, provider.Software, provider.Simulated, provider.Kernel}
)

// A query is what a request asks for. A filter that is zero matches everything.
type query struct {
	json  bool
	limit int

	kind    conn.SocketKind
	state   conn.SocketState
	network string
	backend provider.Backend
	prefix  netip.Prefix
	port    uint16
	after   uint64
}

func parseQuery(raw string) (query, error) {
	q := query{limit: defaultLimit}
	values, err := url.ParseQuery(raw)
	if err != nil {
		return q, err
	}
	for name, given := range values {
		if len(given) > 1 {
			return q, fmt.Errorf("%s: it is given more than once", name)
		}
		if err := q.set(name, given[0]); err != nil {
			return q, fmt.Errorf("%s=%s: %w", name, given[0], err)
		}
	}
	return q, nil
}

func (q *query) set(name, value string) (err error) {
	switch name {
	case "format":
		q.json = value == "json"
		_, err = oneOf(value, []string{"text", "json"})
	case "kind":
		q.kind, err = oneOf(value, kinds)
	case "state":
		q.state, err = oneOf(value, states)
	case "provider":
		err = q.setProvider(value)
	case "addr":
		err = q.setAddr(value)
	case "after":
		q.after, err = strconv.ParseUint(value, 10, 64)
		if err != nil {
			return errors.New("want the ID of a socket")
		}
	case "limit":
		q.limit, err = strconv.Atoi(value)
		if err != nil || q.limit < 0 || q.limit > maxLimit {
			return fmt.Errorf("want a number from 0 to %d", maxLimit)
		}
	default:
		return errors.New("the parameters are format, kind, state, provider, addr, after and limit")
	}
	return err
}

func oneOf[T ~string](value string, allowed []T) (T, error) {
	if !slices.Contains(allowed, T(value)) {
		return "", fmt.Errorf("want one of %v", allowed)
	}
	return T(value), nil
}

func (q *query) setProvider(value string) error {
	network, backend, hasBoth := strings.Cut(value, "/")
	switch {
	case slices.Contains(backends, provider.Backend(value)):
		q.backend = provider.Backend(value)
	case slices.Contains(networks, network) && (!hasBoth || slices.Contains(backends, provider.Backend(backend))):
		q.network, q.backend = network, provider.Backend(backend)
	default:
		return fmt.Errorf("want one of %v, one of %v, or both with a slash between", networks, backends)
	}
	return nil
}

func (q *query) setAddr(value string) error {
	if prefix, err := netip.ParsePrefix(value); err == nil {
		q.prefix = prefix
		return nil
	}
	if ip, err := netip.ParseAddr(value); err == nil {
		q.prefix = only(ip)
		return nil
	}
	if both, err := netip.ParseAddrPort(value); err == nil && both.Port() != 0 {
		q.prefix, q.port = only(both.Addr()), both.Port()
		return nil
	}
	digits, hasColon := strings.CutPrefix(value, ":")
	port, err := strconv.ParseUint(digits, 10, 16)
	if !hasColon || err != nil || port == 0 {
		return errors.New("want a form such as 10.0.0.2, 10.0.0.0/24, :7471 or 10.0.0.2:7471")
	}
	q.port = uint16(port)
	return nil
}

// only returns the prefix that holds ip alone.
func only(ip netip.Addr) netip.Prefix { return netip.PrefixFrom(ip.Unmap(), ip.Unmap().BitLen()) }

func (q *query) matches(s *conn.Socket) bool {
	switch {
	case s.ID <= q.after, q.kind != "" && s.Kind != q.kind, q.state != "" && s.State != q.state:
		return false
	case !q.matchesProvider(s):
		return false
	case !q.prefix.IsValid() && q.port == 0:
		return true
	}
	// An upgraded stream, or one over several paths, also uses the addresses of its paths.
	onPath := func(p conn.PathInfo) bool { return q.matchesPath(&p.Path) }
	return q.matchesAddr(addrPort(s.Local)) || q.matchesAddr(addrPort(s.Remote)) ||
		q.matchesPath(&s.Info.Path) || slices.ContainsFunc(s.Info.Paths, onPath)
}

func (q *query) matchesProvider(s *conn.Socket) bool {
	if q.network == "" && q.backend == "" {
		return true
	}
	return slices.ContainsFunc(providersOf(s), func(p provider.Provider) bool {
		return (q.network == "" || p.Network() == q.network) && (q.backend == "" || p.Backend() == q.backend)
	})
}

func (q *query) matchesPath(p *provider.Path) bool {
	return q.matchesAddr(netip.AddrPortFrom(p.Local, 0)) || q.matchesAddr(p.Remote)
}

func (q *query) matchesAddr(a netip.AddrPort) bool {
	inPrefix := !q.prefix.IsValid() || q.prefix.Contains(a.Addr().Unmap().WithZone(""))
	return inPrefix && (q.port == 0 || a.Port() == q.port)
}

// addrPort returns the zero AddrPort for anything but a TCP or UDP address.
func addrPort(a net.Addr) netip.AddrPort {
	if ip, ok := a.(interface{ AddrPort() netip.AddrPort }); ok {
		return ip.AddrPort()
	}
	return netip.AddrPort{}
}

// providersOf returns the provider of a connection, or one of each name among those that
// serve a listener or a PacketConn.
func providersOf(s *conn.Socket) (providers []provider.Provider) {
	if p := s.Info.Path.Provider; p != nil {
		return []provider.Provider{p}
	}
	for _, b := range s.Bindings {
		sameName := func(p provider.Provider) bool { return verbs.Name(p) == verbs.Name(b.Provider) }
		if b.Err == nil && !slices.ContainsFunc(providers, sameName) {
			providers = append(providers, b.Provider)
		}
	}
	return providers
}
