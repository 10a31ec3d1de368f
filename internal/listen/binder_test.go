package listen

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// firstFreePort is where a fakeHost starts to choose ports.
const firstFreePort = 1000

// A fakeHost gives out the sockets of a Binder. As with TCP ports under iWARP, two
// providers of one network cannot bind addresses that overlap.
type fakeHost struct {
	trace recorder

	mu      sync.Mutex
	refuse  func(verbs.Provider, netip.AddrPort) error // may be nil
	sockets []*fakeSocket                              // those that are open
	chosen  uint16                                     // how many ports have been chosen
}

type fakeSocket struct {
	host    *fakeHost
	network string
	addr    netip.AddrPort
	failure chan error // ends the serving of the socket
}

func (s *fakeSocket) Addr() netip.AddrPort { return s.addr }

func (s *fakeSocket) Close() error {
	s.host.mu.Lock()
	defer s.host.mu.Unlock()
	i := slices.Index(s.host.sockets, s)
	s.host.sockets = slices.Delete(s.host.sockets, i, i+1) // this panics on a second Close
	return nil
}

func (h *fakeHost) open(p verbs.Provider, addr netip.AddrPort) (*fakeSocket, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if addr.Port() == 0 {
		addr = netip.AddrPortFrom(addr.Addr(), firstFreePort+h.chosen)
		h.chosen++
	}
	if h.refuse != nil {
		if err := h.refuse(p, addr); err != nil {
			return nil, err
		}
	}
	for _, s := range h.sockets {
		overlaps := s.addr == addr || s.addr.Addr().IsUnspecified() || addr.Addr().IsUnspecified()
		if overlaps && s.network == p.Network() {
			return nil, syscall.EADDRINUSE
		}
	}
	s := &fakeSocket{host: h, network: p.Network(), addr: addr, failure: make(chan error)}
	h.sockets = append(h.sockets, s)
	return s, nil
}

// refuseNetwork makes the providers of one network fail to bind with err, unless
// that is nil.
func (h *fakeHost) refuseNetwork(network string, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.refuse = func(p verbs.Provider, _ netip.AddrPort) error {
		if p.Network() == network {
			return err
		}
		return nil
	}
}

func (h *fakeHost) openSockets() []*fakeSocket {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.sockets)
}

func (h *fakeHost) tryBind(address string, providers ...verbs.Provider) (*Binder[*fakeSocket], error) {
	b := newBinder[*fakeSocket](Config{Providers: providers, Tracer: &h.trace})
	b.open = h.open
	b.serve = func(ctx context.Context, _ verbs.Provider, s *fakeSocket) error {
		select {
		case err := <-s.failure:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return b, b.start(netip.MustParseAddrPort(address))
}

// bind returns a Binder that is closed when the test ends.
func (h *fakeHost) bind(t *testing.T, address string, providers ...verbs.Provider) *Binder[*fakeSocket] {
	t.Helper()
	b, err := h.tryBind(address, providers...)
	require.NoError(t, err)
	t.Cleanup(b.Close)
	return b
}

// withHost runs test in virtual time, and checks that it leaves no socket open.
func withHost(t *testing.T, test func(*testing.T, *fakeHost)) {
	synctest.Test(t, func(t *testing.T) {
		h := new(fakeHost)
		t.Cleanup(func() { assert.Empty(t, h.openSockets()) })
		test(t, h)
	})
}

// advance lets d pass, and lets everything that is then due finish.
func advance(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestEveryProviderGetsTheSamePort(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		b := h.bind(t, "0.0.0.0:0", adapter("ib"), adapter("roce", "10.0.0.1", "fd00::1"), software("iwarp"))
		want := []string{"roce/adapter 10.0.0.1:1000", "roce/adapter [fd00::1]:1000", "iwarp/software [::]:1000"}
		assert.Equal(t, "[::]:1000", b.Addr().String(), "either wildcard means both families")
		assert.Equal(t, want, served(b.Bindings()))
		assert.ErrorIs(t, b.Bindings()[0].Err, verbs.ErrNoDevice)
		assert.Equal(t, want, h.trace.takeBound(), "a missing device is not reported")
	})
}

func TestAChosenPortThatIsInUseElsewhereIsGivenUp(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		h.refuse = func(p verbs.Provider, addr netip.AddrPort) error {
			if p.Network() == "iwarp" && addr.Port() < firstFreePort+2 {
				return syscall.EADDRINUSE
			}
			return nil
		}
		b := h.bind(t, "[::]:0", software("roce"), software("iwarp"))
		assert.Equal(t, []string{"roce/software [::]:1002", "iwarp/software [::]:1002"}, served(b.Bindings()))
		assert.Len(t, h.openSockets(), 2)
	})
}

func TestTheSearchForAPortIsBounded(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		h.refuseNetwork("iwarp", syscall.EADDRINUSE)
		b := h.bind(t, "[::]:0", software("roce"), software("iwarp"))
		assert.Equal(t, []string{"roce/software [::]:1015"}, served(b.Bindings()))
	})
}

func TestAWildcardFallsBackToIPv4UnlessThePortIsInUse(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		ipv6Err := error(syscall.EADDRINUSE)
		h.refuse = func(_ verbs.Provider, addr netip.AddrPort) error {
			if addr.Addr().Is6() {
				return ipv6Err
			}
			return nil
		}
		_, err := h.tryBind("[::]:7471", software("iwarp"))
		require.ErrorIs(t, err, syscall.EADDRINUSE)

		ipv6Err = syscall.EAFNOSUPPORT
		h.bind(t, "[::]:7471", software("iwarp"))
		assert.Equal(t, "0.0.0.0:7471", h.openSockets()[0].addr.String())
	})
}

func TestBindingFailsOnlyIfNoProviderCan(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		h.refuseNetwork("iwarp", errors.New("not permitted"))
		p := software("iwarp")
		_, err := h.tryBind("10.0.0.1:80", adapter("roce"), p)
		require.IsType(t, dial.AttemptsError{}, err)
		assert.Len(t, err, 2)
		assert.EqualError(t, err, "not permitted [iwarp/software]")
		assert.Nil(t, p.notify, "the provider is still watched")
	})
}

func TestAFailedBindingIsRetriedAndEachNewErrorReportedOnce(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		h.refuseNetwork("iwarp", errors.New("busy"))
		h.bind(t, "10.0.0.1:7471", software("roce"), software("iwarp"))
		advance(5 * rebindInterval)
		want := []string{"iwarp/software 10.0.0.1:7471: busy", "roce/software 10.0.0.1:7471"}
		assert.Equal(t, want, h.trace.takeBound())

		h.refuseNetwork("iwarp", errors.New("denied"))
		advance(5 * rebindInterval)
		assert.Equal(t, []string{"iwarp/software 10.0.0.1:7471: denied"}, h.trace.takeBound())

		h.refuseNetwork("iwarp", nil)
		advance(rebindInterval)
		assert.Equal(t, []string{"iwarp/software 10.0.0.1:7471"}, h.trace.takeBound())
	})
}

func TestBindingsFollowAddresses(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		p := adapter("roce", "10.0.0.1", "10.0.0.2")
		b := h.bind(t, "[::]:7471", p)
		kept := h.openSockets()[1]
		h.trace.takeBound()

		p.setAddrs("10.0.0.2", "10.0.0.3")
		p.announce(verbs.AddressChanged)
		advance(settleDelay - time.Nanosecond)
		assert.Empty(t, h.trace.takeBound())
		advance(time.Nanosecond)
		assert.Equal(t, []string{
			"roce/adapter 10.0.0.1:7471: the address has gone, or a device now serves it",
			"roce/adapter 10.0.0.3:7471",
		}, h.trace.takeBound())
		assert.Same(t, kept, h.openSockets()[0], "an address that stays keeps its socket")

		// An address that becomes usable just after the announcement is found too.
		p.setAddrs("10.0.0.2", "10.0.0.3", "10.0.0.4")
		advance(rebindInterval)
		assert.Len(t, served(b.Bindings()), 3)
	})
}

func TestANewAdapterTakesItsAddressFromSoftware(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		device := adapter("iwarp")
		b := h.bind(t, "[::]:7471", device, software("iwarp", "10.0.0.1", "10.0.0.2"))

		device.setAddrs("10.0.0.1")
		device.announce(verbs.DeviceChanged)
		advance(settleDelay)
		assert.Equal(t, []string{"iwarp/adapter 10.0.0.1:7471", "iwarp/software 10.0.0.2:7471"}, served(b.Bindings()))

		device.setAddrs()
		device.announce(verbs.DeviceChanged)
		advance(settleDelay)
		assert.Equal(t, []string{"iwarp/software [::]:7471"}, served(b.Bindings()))
	})
}

func TestAnIdleBinderDoesNoWork(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		p := adapter("roce", "10.0.0.1")
		absent := adapter("ib")
		absent.watchErr = verbs.ErrNoDevice
		h.bind(t, "[::]:7471", p, absent)
		p.announce(verbs.NeighbourChanged)
		p.announce(verbs.PathChanged)
		advance(time.Hour)
		assert.Equal(t, 1, p.timesListed())

		p.announce(verbs.LinkChanged)
		advance(time.Hour)
		assert.Equal(t, 3, p.timesListed(), "a change is examined twice")
	})
}

func TestAProviderThatCannotBeWatchedIsPolled(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		p := adapter("roce", "10.0.0.1")
		p.watchErr = errors.ErrUnsupported
		b := h.bind(t, "[::]:7471", p)
		advance(time.Minute)
		p.setAddrs("10.0.0.2")
		advance(rebindInterval)
		assert.Equal(t, []string{"roce/adapter 10.0.0.2:7471"}, served(b.Bindings()))
	})
}

func TestASocketThatFailsIsReplaced(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		b := h.bind(t, "[::]:7471", software("iwarp"))
		h.openSockets()[0].failure <- verbs.ErrDeviceRemoved
		synctest.Wait()
		assert.Empty(t, h.openSockets())
		assert.EqualError(t, b.Bindings()[0].Err, "stopped: RDMA device removed")

		advance(settleDelay)
		assert.Equal(t, []string{"iwarp/software [::]:7471"}, served(b.Bindings()))
	})
}

func TestCloseFreesThePortForGood(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		p := software("iwarp")
		b := h.bind(t, "[::]:7471", p)
		h.trace.takeBound()
		p.announce(verbs.AddressChanged)
		synctest.Wait()

		b.Close()
		assert.Empty(t, h.openSockets())
		assert.Nil(t, p.notify, "the provider is still watched")
		assert.Equal(t, ErrClosed, b.Bindings()[0].Err)

		b.Close()
		advance(time.Minute)
		assert.Equal(t, []string{"iwarp/software [::]:7471: the listener was closed"}, h.trace.takeBound())
	})
}

func TestBoundHookMayAskForBindings(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		b := h.bind(t, "[::]:7471", software("iwarp"))
		var seen []dial.Attempt
		h.trace.onBound = func(dial.Attempt) { seen = b.Bindings() }
		b.Close()
		require.Len(t, seen, 1)
		require.Equal(t, ErrClosed, seen[0].Err)
	})
}
