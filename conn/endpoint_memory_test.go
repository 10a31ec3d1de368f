package conn_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"reflect"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func checkProtection(t endpointTest) {
	const size, n, both = 4096, 64, conn.RemoteRead | conn.RemoteWrite
	type attempt struct {
		endpointTest
		server   *conn.Endpoint
		exposed  []byte
		exposure *conn.Exposure
		need     conn.Rights
	}
	for name, spoil := range map[string]func(attempt, conn.Remote) conn.Remote{
		"WrongKey":   func(_ attempt, r conn.Remote) conn.Remote { return conn.Remote{Addr: r.Addr, Key: r.Key ^ 0x555500} },
		"BelowStart": func(_ attempt, r conn.Remote) conn.Remote { return r.At(-1) },
		"PastEnd":    func(_ attempt, r conn.Remote) conn.Remote { return r.At(size - n + 1) },
		"Wrapping":   func(_ attempt, r conn.Remote) conn.Remote { return conn.Remote{Addr: 1<<64 - n/2, Key: r.Key} },
		"MissingRight": func(a attempt, _ conn.Remote) conn.Remote {
			return a.expose(a.server, a.exposed, both&^a.need).Remote()
		},
		"Revoked": func(a attempt, r conn.Remote) conn.Remote {
			require.NoError(a, a.exposure.Revoke())
			require.NoError(a, a.exposure.Revoke(), "a second time")
			return r
		},
		"OtherDomain": func(a attempt, _ conn.Remote) conn.Remote {
			_, other := a.pair()
			return a.expose(other, a.exposed, both).Remote()
		},
	} {
		for op, need := range map[conn.Op]conn.Rights{conn.OpWrite: conn.RemoteWrite, conn.OpRead: conn.RemoteRead} {
			t.run(fmt.Sprint(name, "/", op), func(t endpointTest) {
				client, server := t.pair()
				// A region gives no rights to what lies round the exposure.
				memory, local := conntest.Bytes(1, 3*size), conntest.Bytes(2, n)
				_, err := server.Register(memory)
				require.NoError(t, err)
				x := t.expose(server, memory[size:2*size], both)
				require.NoError(t, client.Read(t.ctx, x.Remote().At(size-n), make([]byte, n)))

				remote := spoil(attempt{t, server, memory[size : 2*size], x, need}, x.Remote())
				_, err = client.Do(t.ctx, conn.Work{Op: op, Buf: local, Remote: remote})
				t.requireEnded(client, err, conn.ErrAccess)
				t.requireRefuses(server, conn.ErrAccess)
				t.same(conntest.Bytes(1, 3*size), memory)
				t.same(conntest.Bytes(2, n), local)
			})
		}
	}
}

func checkRevokeUnderReads(t endpointTest) {
	const reads, size = 64, 128 << 10
	client, server := t.pair()
	theirs := bytes.Repeat([]byte("o"), size)
	x, mine := t.expose(server, theirs, conn.RemoteRead), t.alloc(client, reads*size)
	read := func(i int) conn.Work {
		return conn.Work{Op: conn.OpRead, Buf: mine[i*size:][:size], Remote: x.Remote()}
	}
	for i := range reads {
		require.NoError(t, client.Post(read(i)))
	}
	require.NoError(t, t.collect(client, 1)[0].Err)

	require.NoError(t, x.Revoke())
	copy(theirs, bytes.Repeat([]byte("n"), size))
	t.collect(client, reads-1)
	_, err := client.Do(t.ctx, read(0))
	t.requireEnded(client, err, conn.ErrAccess)
	require.Equal(t, -1, bytes.IndexByte(mine, 'n'), "where the new contents were seen")
}

func checkSharedDomain(t endpointTest) {
	const size = 10_000
	firstClient, first := t.pair()
	domain, err := first.ShareDomain()
	require.NoError(t, err)
	defer domain.Close()
	region, err := domain.Alloc(size)
	require.NoError(t, err)
	shared, err := domain.Expose(region.Bytes(), conn.RemoteRead|conn.RemoteWrite)
	require.NoError(t, err)
	firstOnly := t.expose(first, make([]byte, 1), conn.RemoteRead)
	require.NoError(t, firstClient.Write(t.ctx, shared.Remote(), conntest.Bytes(1, size)))
	t.tell(firstClient, first)
	require.NoError(t, first.Close())

	// The domain's memory outlives the endpoint, and the endpoint's does not.
	joiner := conn.EndpointConfig{Domain: domain}
	client, server := t.pairWith(conn.EndpointConfig{ReceiveSize: size}, joiner)
	got := make([]byte, size)
	require.NoError(t, client.Read(t.ctx, shared.Remote(), got))
	t.same(conntest.Bytes(1, size), got)
	require.NoError(t, server.Send(t.ctx, region.Bytes()))
	t.receives(client, got)
	t.requireEnded(client, client.Read(t.ctx, firstOnly.Remote(), got[:1]), conn.ErrAccess)

	client, server = t.pairWith(conn.EndpointConfig{}, joiner)
	require.NoError(t, domain.Close())
	t.tell(client, server)
	t.requireEnded(client, client.Read(t.ctx, shared.Remote(), got), conn.ErrAccess)
	t.same(got, region.Bytes())
	_, err = t.Dialer.DialEndpoint(t.ctx, t.Network, t.Address, joiner)
	requireFatal(t.T, err, "dial", net.ErrClosed)
}

// A meagreDevice is a model of the least that a device may offer: one segment, no
// inline data, one Read at a time, and no local memory without its key.
type meagreDevice struct {
	t *testing.T

	mu            sync.Mutex
	regions       map[uint32]meagreRegion
	registrations int
	// full makes every registration fail.
	full bool
}

type meagreRegion struct {
	buf    []byte
	access verbs.Access
	domain verbs.Domain
}

// meagre puts both ends of s on such a device, and checks that they free it all.
func meagre(t *testing.T, s conntest.Setup) (conntest.Setup, *meagreDevice) {
	d := &meagreDevice{t: t, regions: make(map[uint32]meagreRegion)}
	s.Dialer.Providers = []provider.Provider{meagreProvider{verbsProvider(s.Dialer.Providers[0]), d}}
	s.Listen.Providers = []provider.Provider{meagreProvider{verbsProvider(s.Listen.Providers[0]), d}}
	t.Cleanup(func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		require.Zero(t, len(d.regions), "regions left registered")
	})
	return s, d
}

func (d *meagreDevice) check(domain verbs.Domain, segments []verbs.Segment, incoming bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(segments) > 1 {
		d.t.Errorf("a request has %d segments", len(segments))
	}
	for _, s := range segments {
		r := d.regions[s.Key]
		at := int(reflect.ValueOf(s.Buf).Pointer() - reflect.ValueOf(r.buf).Pointer())
		if at < 0 || at+len(s.Buf) > len(r.buf) || r.domain != domain || incoming && r.access&verbs.LocalWrite == 0 {
			d.t.Errorf("key %#x does not cover a segment of %d bytes", s.Key, len(s.Buf))
		}
	}
}

type meagreProvider struct {
	verbs.Provider
	device *meagreDevice
}

func unwrapDomain(cfg verbs.QPConfig) verbs.QPConfig {
	if d, ok := cfg.Domain.(meagreDomain); ok {
		cfg.Domain = d.Domain
	}
	return cfg
}

func (p meagreProvider) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	qp, err := p.Provider.NewQP(ctx, path, unwrapDomain(cfg))
	return meagreQP{qp, p}, err
}

func (p meagreProvider) Listen(addr netip.AddrPort, cfg verbs.ListenConfig) (verbs.Listener, error) {
	l, err := p.Provider.Listen(addr, cfg)
	return meagreListener{l, p}, err
}

type meagreListener struct {
	verbs.Listener
	provider meagreProvider
}

func (l meagreListener) Next(ctx context.Context) (verbs.Request, error) {
	r, err := l.Listener.Next(ctx)
	return meagreRequest{r, l.provider}, err
}

type meagreRequest struct {
	verbs.Request
	provider meagreProvider
}

func (r meagreRequest) NewQP(cfg verbs.QPConfig) (verbs.QP, error) {
	qp, err := r.Request.NewQP(unwrapDomain(cfg))
	return meagreQP{qp, r.provider}, err
}

type meagreQP struct {
	verbs.QP
	provider meagreProvider
}

func (q meagreQP) Connect(ctx context.Context, p verbs.Params) (verbs.Params, error) {
	p.InitiatorDepth, p.ResponderDepth = min(p.InitiatorDepth, 1), min(p.ResponderDepth, 1)
	return q.QP.(verbs.ActiveQP).Connect(ctx, p)
}

func (q meagreQP) Info() verbs.Info {
	info := q.QP.Info()
	info.Path.Provider = q.provider
	return info
}

func (q meagreQP) Caps() verbs.Caps {
	caps := q.QP.Caps()
	caps.MaxSegments, caps.MaxReadSegments, caps.MaxInline, caps.Unregistered = 1, 1, 0, false
	return caps
}

func (q meagreQP) Domain() verbs.Domain { return meagreDomain{q.QP.Domain(), q.provider.device} }

func (q meagreQP) PostSend(wrs []verbs.SendWR) error {
	for _, wr := range wrs {
		q.provider.device.check(q.QP.Domain(), wr.Segments, wr.Op == verbs.OpRead)
	}
	return q.QP.PostSend(wrs)
}

func (q meagreQP) PostRecv(wrs []verbs.RecvWR) error {
	for _, wr := range wrs {
		q.provider.device.check(q.QP.Domain(), wr.Segments, true)
	}
	return q.QP.PostRecv(wrs)
}

type meagreDomain struct {
	verbs.Domain
	device *meagreDevice
}

func (m meagreDomain) Register(buf []byte, access verbs.Access) (*verbs.Region, error) {
	d := m.device
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.full {
		return nil, &verbs.MemoryLimitError{Need: int64(len(buf))}
	}
	r, err := m.Domain.Register(buf, access)
	if err != nil {
		return nil, err
	}
	d.regions[r.LocalKey] = meagreRegion{buf, access, m.Domain}
	d.registrations++
	revoke := r.Close
	r.Close = func() error {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.regions, r.LocalKey)
		return revoke()
	}
	return r, nil
}

func (d *meagreDevice) counts() (registrations, live int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.registrations, len(d.regions)
}

func (d *meagreDevice) setFull(full bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.full = full
}

func TestEndpointRegistersOnlyWhatItMust(tt *testing.T) {
	const size = 50_000
	s, device := meagre(tt, simulated(tt, simfabric.Ethernet))
	t := newEndpointTest(tt, s)
	client, server := t.pair()
	remote := t.expose(server, make([]byte, size), conn.RemoteWrite).Remote()
	memory := make([]byte, 3*size)
	region, err := client.Register(memory[size : 2*size])
	require.NoError(t, err)
	costs := func(registrations int, b []byte) {
		t.Helper()
		before, _ := device.counts()
		for range 3 {
			require.NoError(t, client.Write(t.ctx, remote, b))
		}
		after, _ := device.counts()
		require.Equal(t, registrations, after-before)
	}
	costs(0, region.Bytes())
	costs(0, region.Bytes()[size/2:])
	costs(1, memory[:4096]) // one buffer to copy through, which stays
	costs(0, memory[:100])
	_, live := device.counts()
	costs(3, memory[size-1:][:size])
	costs(3, memory[size+1:][:size])
	require.NoError(t, region.Close())
	require.NoError(t, region.Close())
	costs(3, region.Bytes())
	_, left := device.counts()
	require.Equal(t, live-1, left)

	// At the limit on locked memory a batch is refused whole, and nothing else is lost.
	device.setFull(true)
	err = client.Post(conn.Work{Op: conn.OpSend, Buf: []byte("too soon")}, conn.Work{Op: conn.OpWrite, Remote: remote, Buf: memory[:size]})
	requireFatal(tt, err, "post", conn.ErrNoMemory)
	require.ErrorContains(t, err, "work 2 of 2")
	_, err = client.Alloc(size)
	requireFatal(tt, err, "register", conn.ErrNoMemory)
	t.tell(client, server)
}

func TestClosingARegionSparesItsWork(t *testing.T) {
	withTwoHosts(t, 1, func(tt *testing.T, h *twoHosts) {
		s, device := meagre(tt, h.Setup)
		t := newEndpointTest(tt, s)
		client, server := t.pair()
		want := conntest.Bytes(1, 10_000)
		remote := t.expose(server, want, conn.RemoteRead).Remote()
		region, err := client.Alloc(len(want))
		require.NoError(t, err)
		read := conn.Work{Op: conn.OpRead, Remote: remote, Buf: region.Bytes()}
		require.NoError(t, client.Post(read, read)) // the second waits for the first
		_, before := device.counts()
		require.NoError(t, region.Close())
		for _, c := range t.collect(client, 2) {
			require.NoError(t, c.Err)
		}
		t.same(want, region.Bytes())
		_, after := device.counts()
		require.Equal(t, before-1, after)
	})
}

func TestFailedAttemptsFreeWhatPrepareMade(tt *testing.T) {
	s, device := meagre(tt, simulated(tt, simfabric.Ethernet))
	t := newEndpointTest(tt, s)
	l, errUnready := t.listen(), errors.New("not ready")
	req, outcome := t.dial(l, conn.EndpointConfig{Prepare: func(ep *conn.Endpoint) ([]byte, error) {
		_, err := ep.Expose(make([]byte, 10), conn.RemoteWrite)
		return nil, err
	}})
	_, err := req.Accept(t.ctx, conn.EndpointConfig{Prepare: func(ep *conn.Endpoint) ([]byte, error) {
		t.alloc(ep, 10)
		require.ErrorContains(t, ep.Send(t.ctx), "the connection is not open")
		require.ErrorContains(t, ep.Post(conn.Work{Op: conn.OpSend}), "only receives")
		require.Zero(t, ep.Info())
		return nil, errUnready
	}})
	requireFatal(tt, err, "accept", errUnready)
	_, err = outcome()
	require.ErrorIs(t, err, conn.ErrRejected)
	_, live := device.counts()
	require.Zero(t, live)
}
