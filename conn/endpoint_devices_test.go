package conn_test

import (
	"context"
	"net/netip"
	"reflect"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/base/memcheck"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// An instantProvider's queue pairs finish all work at once, and have a message for
// each receive. Like a device's, they need registered memory.
type instantProvider struct{ verbs.Provider }

func (p instantProvider) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	qp, err := p.Provider.NewQP(ctx, path, cfg)
	return &instantQP{ActiveQP: qp, path: path, ready: make(chan verbs.Completion, 1024), stop: make(chan struct{}, 1)}, err
}

type instantQP struct {
	verbs.ActiveQP
	path  provider.Path
	ready chan verbs.Completion
	stop  chan struct{}
}

func (q *instantQP) Connect(context.Context, verbs.Params) (verbs.Params, error) {
	return verbs.Params{}, nil
}
func (q *instantQP) Info() verbs.Info { return verbs.Info{Path: q.path, InitiatorDepth: 16} }

func (q *instantQP) Caps() verbs.Caps {
	caps := q.ActiveQP.Caps()
	caps.Unregistered, caps.MaxInline = false, 0
	return caps
}

func (q *instantQP) PostSend(wrs []verbs.SendWR) error {
	for i := range wrs {
		if wrs[i].Flags&verbs.Signaled != 0 {
			q.ready <- verbs.Completion{ID: wrs[i].ID, Op: wrs[i].Op}
		}
	}
	return nil
}

func (q *instantQP) PostRecv(wrs []verbs.RecvWR) error {
	for range wrs {
		q.ready <- verbs.Completion{Op: verbs.OpRecv, Len: 64}
	}
	return nil
}

func (q *instantQP) Poll(cs []verbs.Completion) (n int, _ error) {
	for ; n < len(cs) && len(q.ready) > 0; n++ {
		cs[n] = <-q.ready
	}
	return n, nil
}

func (q *instantQP) Wait(cs []verbs.Completion) (int, error) {
	select {
	case cs[0] = <-q.ready:
		n, _ := q.Poll(cs[1:])
		return 1 + n, nil
	case <-q.stop:
		return 0, nil
	}
}

func (q *instantQP) Interrupt() {
	select {
	case q.stop <- struct{}{}:
	default:
	}
}

func instantEndpoint(tb testing.TB) (*conn.Endpoint, []byte) {
	s := softwareIWARP()
	s.Dialer.Providers[0] = instantProvider{verbsProvider(s.Dialer.Providers[0])}
	ep, err := s.Dialer.DialEndpoint(tb.Context(), s.Network, "127.0.0.1:1", conn.EndpointConfig{})
	require.NoError(tb, err)
	tb.Cleanup(ep.Abort)
	region, err := ep.Alloc(128)
	require.NoError(tb, err)
	return ep, region.Bytes()
}

// A minimalDevice is a model of the least that a device may offer: one segment, no
// inline data, one Read at a time, and no local memory without its key.
type minimalDevice struct {
	t *testing.T

	mu            sync.Mutex
	regions       map[uint32]minimalRegion
	registrations int
	// full makes every registration fail.
	full bool
	// iwarp makes the memory of a Read need the right RemoteWrite. It is set before use.
	iwarp bool
}

type minimalRegion struct {
	buf    []byte
	access verbs.Access
	domain verbs.Domain
}

// onMinimalDevice puts both ends of s on such a device, and checks that they free it all.
func onMinimalDevice(t *testing.T, s conntest.Setup) (conntest.Setup, *minimalDevice) {
	d := &minimalDevice{t: t, regions: make(map[uint32]minimalRegion)}
	s.Dialer.Providers = []provider.Provider{minimalProvider{verbsProvider(s.Dialer.Providers[0]), d}}
	s.Listen.Providers = []provider.Provider{minimalProvider{verbsProvider(s.Listen.Providers[0]), d}}
	t.Cleanup(func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		require.Zero(t, len(d.regions), "regions left registered")
	})
	return s, d
}

func (d *minimalDevice) check(domain verbs.Domain, segments []verbs.Segment, need verbs.Access) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(segments) > 1 {
		d.t.Errorf("a request has %d segments", len(segments))
	}
	for _, s := range segments {
		r := d.regions[s.Key]
		at := int(reflect.ValueOf(s.Buf).Pointer() - reflect.ValueOf(r.buf).Pointer())
		if at < 0 || at+len(s.Buf) > len(r.buf) || r.domain != domain || r.access&need != need {
			d.t.Errorf("key %#x does not cover a segment of %d bytes", s.Key, len(s.Buf))
		}
	}
}

type minimalProvider struct {
	verbs.Provider
	device *minimalDevice
}

func unwrapDomain(cfg verbs.QPConfig) verbs.QPConfig {
	if d, ok := cfg.Domain.(minimalDomain); ok {
		cfg.Domain = d.Domain
	}
	return cfg
}

func (p minimalProvider) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	qp, err := p.Provider.NewQP(ctx, path, unwrapDomain(cfg))
	return minimalQP{qp, p}, err
}

func (p minimalProvider) OpenDomain(ctx context.Context, device string) (verbs.OpenedDomain, error) {
	opened, err := p.Provider.OpenDomain(ctx, device)
	opened.Domain = minimalDomain{opened.Domain, p.device}
	return opened, err
}

func (p minimalProvider) Listen(addr netip.AddrPort, cfg verbs.ListenConfig) (verbs.Listener, error) {
	l, err := p.Provider.Listen(addr, cfg)
	return minimalListener{l, p}, err
}

type minimalListener struct {
	verbs.Listener
	provider minimalProvider
}

func (l minimalListener) Next(ctx context.Context) (verbs.Request, error) {
	r, err := l.Listener.Next(ctx)
	return minimalRequest{r, l.provider}, err
}

type minimalRequest struct {
	verbs.Request
	provider minimalProvider
}

func (r minimalRequest) NewQP(cfg verbs.QPConfig) (verbs.QP, error) {
	qp, err := r.Request.NewQP(unwrapDomain(cfg))
	return minimalQP{qp, r.provider}, err
}

type minimalQP struct {
	verbs.QP
	provider minimalProvider
}

func (q minimalQP) Connect(ctx context.Context, p verbs.Params) (verbs.Params, error) {
	p.InitiatorDepth, p.ResponderDepth = min(p.InitiatorDepth, 1), min(p.ResponderDepth, 1)
	return q.QP.(verbs.ActiveQP).Connect(ctx, p)
}

func (q minimalQP) Info() verbs.Info {
	info := q.QP.Info()
	info.Path.Provider = q.provider
	return info
}

func (q minimalQP) Caps() verbs.Caps {
	caps := q.QP.Caps()
	caps.MaxSegments, caps.MaxReadSegments, caps.MaxInline, caps.Unregistered = 1, 1, 0, false
	caps.Quirks.ReadSinkNeedsRemoteWrite = q.provider.device.iwarp
	return caps
}

func (q minimalQP) Domain() verbs.Domain { return minimalDomain{q.QP.Domain(), q.provider.device} }

func (q minimalQP) PostSend(wrs []verbs.SendWR) error {
	for _, wr := range wrs {
		var need verbs.Access
		if wr.Op == verbs.OpRead {
			need = q.Caps().Quirks.ReadSinkAccess()
		}
		q.provider.device.check(q.QP.Domain(), wr.Segments, need)
	}
	return q.QP.PostSend(wrs)
}

func (q minimalQP) PostRecv(wrs []verbs.RecvWR) error {
	for _, wr := range wrs {
		q.provider.device.check(q.QP.Domain(), wr.Segments, verbs.LocalWrite)
	}
	return q.QP.PostRecv(wrs)
}

type minimalDomain struct {
	verbs.Domain
	device *minimalDevice
}

func (m minimalDomain) Register(buf []byte, access verbs.Access) (*verbs.Region, error) {
	d := m.device
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.full {
		return nil, &verbs.MemoryLimitError{Need: int64(len(buf))}
	}
	check := memcheck.Readable
	if access&verbs.LocalWrite != 0 {
		check = memcheck.Writable
	}
	if err := check(buf); err != nil {
		return nil, err
	}
	r, err := m.Domain.Register(buf, access)
	if err != nil {
		return nil, err
	}
	if access&verbs.RemoteWrite != 0 {
		access |= verbs.LocalWrite
	}
	if access&verbs.RemoteOnly != 0 {
		buf = nil
	}
	d.regions[r.LocalKey] = minimalRegion{buf, access, m.Domain}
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

func (d *minimalDevice) counts() (registrations, live int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.registrations, len(d.regions)
}

// bytesOpenToWrites returns the size of the regions within b that a peer may write.
func (d *minimalDevice) bytesOpenToWrites(b []byte) (n int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, r := range d.regions {
		at := reflect.ValueOf(r.buf).Pointer() - reflect.ValueOf(b).Pointer()
		if r.access&verbs.RemoteWrite != 0 && at < uintptr(len(b)) {
			n += len(r.buf)
		}
	}
	return n
}

func (d *minimalDevice) setFull(full bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.full = full
}
