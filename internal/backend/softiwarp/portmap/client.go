package portmap

import (
	"cmp"
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/internal/wire/iwpm"
)

const (
	// A host that may have no mapper is asked twice. Each wait is minWait and one and a half
	// round trips, so that a refusal stays prompt where UDP is dropped.
	tries   = 2
	minWait = 50 * time.Millisecond
	maxWait = 500 * time.Millisecond
	// A host that is known to map ports is asked more often, and each wait is maxWait.
	// iwpmd repeats a lost Accept only once a second.
	triesIfKnown = 5

	// These say how long a host is remembered to have no mapper, or to map ports.
	absentFor = time.Second
	knownFor  = 10 * time.Minute
)

// ErrNotMapped means that the host has no mapper that answers, or that its mapper knows
// of no listener on another port.
var ErrNotMapped = errors.New("the port is not mapped")

var errNoMapper = errors.New("no port mapper answers")

// A Client asks other hosts' port mappers. The zero value is ready, and is safe for
// concurrent use.
type Client struct {
	// Port replaces iwpm.Port, and MinWait the shortest wait for an answer. Tests set them.
	Port    uint16
	MinWait time.Duration

	absent, known cache.Cache[netip.Addr, struct{}]
}

// A Query asks where a listener is.
type Query struct {
	// Local is the dialer's address. If it is not valid, the system chooses.
	Local    netip.Addr
	Listener netip.AddrPort
	// RoundTrip is an upper estimate of the time to the host and back.
	RoundTrip time.Duration
	// Control, if not nil, sets the socket's options as in net.ListenConfig.
	Control func(network, address string, raw syscall.RawConn) error
}

// A Mapping says how to reach a listener.
type Mapping struct {
	// Port is the listener's TCP port. Its IP address is the one that was asked about,
	// whatever the answer says, so that no answer can send a dial to another host.
	Port uint16
	// SourcePort is the port from which the mapper expects the connection. The peer's
	// kernel keeps a record of the query until a connection comes from there.
	SourcePort uint16
}

// LookUp returns the mapping of q.Listener, or ErrNotMapped. Any other error is ctx's,
// or means that this host could not ask.
func (c *Client) LookUp(ctx context.Context, q Query) (Mapping, error) {
	host := q.Listener.Addr()
	if _, absent := c.absent.Get(host, absentFor); absent {
		return Mapping{}, ErrNotMapped
	}
	conn, err := q.openSocket(ctx)
	if err != nil {
		return Mapping{}, err
	}
	defer conn.Close()
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	defer stop()

	// The number of the UDP port is as good a choice for TCP as any.
	source := conn.LocalAddr().(*net.UDPAddr).AddrPort()
	request := iwpm.Message{
		Type:         iwpm.Request,
		Handle:       1 + rand.Uint64N(math.MaxUint64),
		Listener:     q.Listener,
		Dialer:       source,
		MappedDialer: source,
	}
	answer, err := c.exchange(conn, request, q.RoundTrip)
	switch {
	case ctx.Err() != nil:
		return Mapping{}, ctx.Err()
	case err != nil:
		c.known.Delete(host)
		c.absent.Put(host, struct{}{})
		return Mapping{}, ErrNotMapped
	case answer.Type == iwpm.Reject, answer.Listener.Port() == q.Listener.Port(), answer.Listener.Port() == 0:
		return Mapping{}, ErrNotMapped
	}
	c.known.Put(host, struct{}{})
	return Mapping{Port: answer.Listener.Port(), SourcePort: source.Port()}, nil
}

// openSocket returns a socket that is not connected, because iwpmd answers from whichever
// of its host's addresses the route back prefers.
func (q Query) openSocket(ctx context.Context) (*net.UDPConn, error) {
	lc := net.ListenConfig{Control: func(network, address string, raw syscall.RawConn) error {
		err := raw.Control(func(fd uintptr) { reportICMP(fd, network == "udp6") })
		if err != nil || q.Control == nil {
			return err
		}
		return q.Control(network, address, raw)
	}}
	address := ":0"
	if q.Local.IsValid() {
		address = netip.AddrPortFrom(q.Local, 0).String()
	}
	conn, err := lc.ListenPacket(ctx, networkOf(q.Listener.Addr()), address)
	if err != nil {
		return nil, err
	}
	return conn.(*net.UDPConn), nil
}

func networkOf(addr netip.Addr) string {
	if addr.Is4() {
		return "udp4"
	}
	return "udp6"
}

// exchange sends request until it is answered, and returns the Accept or the Reject.
func (c *Client) exchange(conn *net.UDPConn, request iwpm.Message, roundTrip time.Duration) (iwpm.Message, error) {
	host := request.Listener.Addr()
	mapper := netip.AddrPortFrom(host, cmp.Or(c.Port, iwpm.Port))
	count, wait := tries, min(minWait+roundTrip*3/2, maxWait)
	if _, known := c.known.Get(host, knownFor); known {
		count, wait = triesIfKnown, maxWait
	}
	for range count {
		if _, err := conn.WriteToUDPAddrPort(request.Append(nil), mapper); err != nil {
			return iwpm.Message{}, err
		}
		answer, err := awaitAnswer(conn, request.Handle, max(wait, c.MinWait))
		if errors.Is(err, os.ErrDeadlineExceeded) {
			continue
		}
		if answer.Type == iwpm.Accept {
			// If the Ack is lost, iwpmd only repeats its Accept for 10 s.
			_, _ = conn.WriteToUDPAddrPort(answer.Answer(iwpm.Ack).Append(nil), mapper)
		}
		return answer, err
	}
	return iwpm.Message{}, errNoMapper
}

// awaitAnswer returns the first Accept or Reject that has the given handle.
func awaitAnswer(conn *net.UDPConn, handle uint64, wait time.Duration) (iwpm.Message, error) {
	if err := conn.SetReadDeadline(time.Now().Add(wait)); err != nil {
		return iwpm.Message{}, err
	}
	buf := make([]byte, iwpm.RequestLen+1)
	for {
		n, _, err := conn.ReadFromUDPAddrPort(buf)
		if err != nil {
			return iwpm.Message{}, err
		}
		m, err := iwpm.Parse(buf[:n])
		if err == nil && m.Handle == handle && (m.Type == iwpm.Accept || m.Type == iwpm.Reject) {
			return m, nil
		}
	}
}
