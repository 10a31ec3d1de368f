package shm

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var errDidNotAsk = errors.New("the listener serves only shared memory, which the dialer did not ask for")

// A tcpListener holds a TCP port, and answers each request there with an offer.
type tcpListener struct {
	provider Provider
	config   verbs.ListenConfig
	port     verbs.Listener
	claims   chan verbs.Request

	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	workers sync.WaitGroup
}

// Listen implements verbs.Provider.
func (p Provider) Listen(addr netip.AddrPort, cfg verbs.ListenConfig) (verbs.Listener, error) {
	if _, err := p.dirID(); err != nil {
		return nil, err
	}
	port, err := overTCP.Listen(addr, cfg)
	if err != nil {
		return nil, err
	}
	l := &tcpListener{provider: p, config: cfg, port: port}
	l.claims = make(chan verbs.Request, cmp.Or(cfg.Backlog, verbs.DefaultBacklog))
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.workers.Go(l.serve)
	return l, nil
}

func (l *tcpListener) serve() {
	defer l.cancel()
	for {
		req, err := l.port.Next(l.ctx)
		if err != nil {
			return
		}
		_, remote := req.Addrs()
		await, err := l.provider.Offer(req)
		if await == nil {
			l.refuse(req, cmp.Or(err, errDidNotAsk))
			continue
		}
		l.workers.Go(func() { l.queueClaim(await, remote) })
	}
}

func (l *tcpListener) queueClaim(await verbs.AwaitClaim, remote netip.AddrPort) {
	ctx, cancel := context.WithTimeout(l.ctx, l.config.Timeout())
	defer cancel()
	claim, err := await(ctx)
	if err != nil {
		l.reportDropped(remote, err)
		return
	}
	select {
	case l.claims <- claim:
	default:
		l.refuse(claim, verbs.ErrBusy)
	}
}

func (l *tcpListener) refuse(req verbs.Request, why error) {
	data := verbs.OnlyLocalData
	if verbs.LacksRoom(why) {
		data = verbs.BusyData
	}
	_ = req.Reject([]byte(data)) // the peer may have gone
	_, remote := req.Addrs()
	l.reportDropped(remote, why)
}

func (l *tcpListener) reportDropped(remote netip.AddrPort, why error) {
	if l.config.Dropped != nil && l.ctx.Err() == nil {
		l.config.Dropped(remote, why)
	}
}

// Next implements verbs.Listener.
func (l *tcpListener) Next(ctx context.Context) (verbs.Request, error) {
	select {
	case claim := <-l.claims:
		return claim, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
}

// Addr implements verbs.Listener.
func (l *tcpListener) Addr() netip.AddrPort { return l.port.Addr() }

// Close implements verbs.Listener.
func (l *tcpListener) Close() error {
	l.cancel()
	err := l.port.Close()
	l.workers.Wait()
	for {
		select {
		case claim := <-l.claims:
			claim.(*request).end()
		default:
			return err
		}
	}
}
