package simfabric

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func (s *socket) Resolve(ctx context.Context, path provider.Path, class qos.Class) (softib.Route, error) {
	p := s.port
	if path.Interface != "" && path.Interface != p.iface {
		return softib.Route{}, fmt.Errorf("%w: %v is no longer on %q", verbs.ErrStalePath, s.addr, path.Interface)
	}
	if s.f.cfg.Kind == InfiniBand && path.InfiniBand != nil {
		// The path was listed earlier, so it needs a check but no query.
		if err := p.checkPath(path); err != nil {
			return softib.Route{}, err
		}
		return subnetRoute(path.InfiniBand), nil
	}
	dst, err := p.resolveAddr(ctx, path.Remote.Addr())
	if err != nil {
		return softib.Route{}, verbs.AtStage(verbs.StageAddress, err)
	}
	if s.f.cfg.Kind == Ethernet {
		return softib.Route{
			Addr: path.Remote.Addr(), TrafficClass: class.TrafficClass(), FlowLabel: path.FlowLabel,
		}, nil
	}
	client, err := p.startSAClient()
	if err != nil {
		return softib.Route{}, err
	}
	path.Interface = p.iface
	path, err = client.Route(ctx, path, p.saQuery(dst, path.Remote, class))
	if err != nil {
		return softib.Route{}, err
	}
	return subnetRoute(path.InfiniBand), nil
}

func subnetRoute(p *provider.InfiniBandPath) softib.Route {
	return softib.Route{
		Addr: p.DestinationGID, LocalLID: p.SourceLID, RemoteLID: p.DestinationLID, ServiceLevel: p.ServiceLevel,
	}
}

// resolveAddr finds the port that has addr, as ARP does. It fails while the two
// ports are separated by links that are down. It sends no packets, so cuts do not
// affect it. It takes the lock.
func (p *Port) resolveAddr(ctx context.Context, addr netip.Addr) (*Port, error) {
	dst, err := p.findNeighbour(addr)
	if dst != nil || err != nil {
		return dst, err
	}
	select {
	case <-time.After(resolveTimeout):
		return nil, verbs.Transient(fmt.Errorf("%w: %v did not answer on %s", verbs.ErrUnreachable, addr, p.iface))
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// findNeighbour is resolveAddr without the wait. It returns nil and no error if
// the resolution goes unanswered. It takes the lock.
func (p *Port) findNeighbour(addr netip.Addr) (*Port, error) {
	f, h := p.f, p.device.host
	f.mu.Lock()
	defer f.mu.Unlock()
	dst := f.byAddr[addr]
	if dst != p && !p.link.carrier {
		return nil, p.errDown()
	}
	reachable := dst != nil && routed(p, dst)
	if reachable && p.neighbours[addr] {
		return dst, nil
	}
	f.counters.AddressLookups++
	if h.lookupsToLose > 0 {
		h.lookupsToLose--
		return nil, nil
	}
	if !reachable {
		return nil, nil
	}
	p.neighbours[addr] = true
	return dst, nil
}

func (p *Port) errDown() error {
	return verbs.Transient(fmt.Errorf("%w: the link of %s is down", verbs.ErrUnreachable, p.iface))
}

func (s *socket) LID() uint16 { return s.port.LID() }

func (s *socket) Recheck(path provider.Path, class qos.Class) {
	s.f.mu.Lock()
	dst := s.f.byAddr[path.Remote.Addr()]
	client := s.port.saClient
	s.f.mu.Unlock()
	if dst != nil && client != nil {
		client.Recheck(s.port.saQuery(dst, path.Remote, class))
	}
}

func (s *socket) Describe(r softib.Route) provider.Path {
	s.f.mu.Lock()
	defer s.f.mu.Unlock()
	return s.port.describe(s.addr, r)
}
