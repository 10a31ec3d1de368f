package softiwarp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softiwarp/portmap"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/iwpm"
)

// A dial tries the plain port first, and asks the peer's port mapper only if that does not
// connect. So a dial that needs no mapper sends nothing to one, and does not wait for one.

// askAfter is how long a SYN may go unanswered before the mapper is asked beside it. A
// host's firewall may drop the plain port, and never sees the adapter's.
const askAfter = time.Second

// A portMapper is the two halves of the port mapper. The process has one.
type portMapper struct {
	client    portmap.Client
	responder portmap.Responder
}

var processMapper portMapper

// mapperFor returns the port mapper for a peer or a listener at addr, or nil for none.
func (c Config) mapperFor(addr netip.Addr) *portMapper {
	switch {
	case c.DisablePortMapper:
		return nil
	case c.mapper != nil:
		return c.mapper
	case addr.IsLoopback(): // no adapter has such an address, or dials one
		return nil
	}
	return &processMapper
}

// A lookUp is the outcome of asking the mapper.
type lookUp struct {
	portmap.Mapping
	err error
}

// dialListener opens a TCP connection to the peer's listener, on its plain port or else
// on its mapped one.
func (q activeQP) dialListener(ctx context.Context) (*net.TCPConn, error) {
	remote := q.path.Remote
	mapper := q.provider.config.mapperFor(remote.Addr())
	if mapper == nil {
		c, err := q.dialTCP(ctx, 0, remote.Port())
		return c, dialError(q.path, err)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	plainCtx, cancelPlain := context.WithCancel(ctx)
	defer cancelPlain()
	start := time.Now()
	answer := make(chan lookUp, 1)
	ask := func() {
		mapping, err := mapper.client.LookUp(ctx, portmap.Query{
			Local:     netinfo.NumberZone(q.path.Local),
			Listener:  netip.AddrPortFrom(netinfo.NumberZone(remote.Addr()), remote.Port()),
			RoundTrip: time.Since(start),
			Control: func(network, address string, raw syscall.RawConn) error {
				if err := q.followPath(network, address, raw); err != nil {
					return err
				}
				mapperAddr := netip.AddrPortFrom(remote.Addr(), iwpm.Port)
				return q.options.Control.Apply(ctx, network, mapperAddr.String(), raw)
			},
		})
		if err == nil {
			cancelPlain()
		}
		answer <- lookUp{mapping, err}
	}
	timer := time.AfterFunc(askAfter, ask)
	c, err := q.dialTCP(plainCtx, 0, remote.Port())
	asked := !timer.Stop()
	// A firewall's rejection is EHOSTUNREACH, or on IPv6 EACCES.
	refused := errors.Is(err, errRefused) || errors.Is(err, errHostUnreachable) || errors.Is(err, errAccess)
	switch {
	case err == nil:
		return c, nil
	case verbs.IsControlError(err):
		return nil, dialError(q.path, err)
	case refused && !asked:
		ask()
	case !refused && (!asked || plainCtx.Err() == nil):
		return nil, dialError(q.path, err)
	}
	found := <-answer
	if found.err == nil {
		return q.dialMapped(ctx, found.Mapping)
	}
	if verbs.DescriptorShortage(found.err) != nil {
		return nil, fmt.Errorf("cannot ask the peer's port mapper: %w", verbs.ExplainShortage(stripOp(found.err)))
	}
	return nil, dialError(q.path, err)
}

// dialMapped connects to the port that the peer's mapper has named.
func (q activeQP) dialMapped(ctx context.Context, m portmap.Mapping) (*net.TCPConn, error) {
	q.handshakeStep = fmt.Sprintf("TCP's SYN to the mapped port %d", m.Port)
	c, err := q.dialTCP(ctx, m.SourcePort, m.Port)
	if isFromSyscall(err, "bind") {
		c, err = q.dialTCP(ctx, 0, m.Port) // TCP already uses that source port
	}
	if err != nil {
		return nil, fmt.Errorf("%w, on port %d, which the peer's port mapper gave",
			dialError(q.path, err), m.Port)
	}
	return c, nil
}
