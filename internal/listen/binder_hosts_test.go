package listen

import (
	"fmt"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

func TestBindingsStayWhileAddressesCannotBeListed(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		device, fallback := adapter("iwarp", "10.0.0.1"), software("iwarp", "10.0.0.1", "10.0.0.2")
		b := h.bind(t, "[::]:7471", device, fallback)
		before := h.openSockets()
		h.trace.takeBound()

		device.failListing(syscall.EMFILE)
		fallback.failListing(syscall.EMFILE)
		device.setAddrs("10.0.0.1", "10.0.0.3")
		device.announce(verbs.AddressChanged)
		advance(time.Minute)
		assert.Equal(t, before, h.openSockets())
		assert.Empty(t, h.trace.takeBound())

		// Nothing announces that descriptors are free again.
		device.failListing(nil)
		fallback.failListing(nil)
		advance(rebindInterval)
		assert.Equal(t, []string{"iwarp/adapter 10.0.0.3:7471"}, h.trace.takeBound())
		assert.Len(t, served(b.Bindings()), 3)

		listed := device.timesListed()
		advance(time.Hour)
		assert.Equal(t, listed, device.timesListed(), "the retries have ended")
	})
}

func TestAnAdapterThatCannotBeListedAtFirstIsReportedAndBoundLater(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		device := adapter("roce", "10.0.0.1")
		device.failListing(syscall.EMFILE)
		b := h.bind(t, "[::]:7471", device, software("iwarp"))
		require.ErrorIs(t, b.Bindings()[0].Err, syscall.EMFILE)
		advance(time.Minute)
		assert.Equal(t, []string{
			"roce/adapter [::]:7471: too many open files; raise ulimit -n", "iwarp/software [::]:7471",
		}, h.trace.takeBound())

		device.failListing(nil)
		advance(rebindInterval)
		assert.Equal(t, []string{"roce/adapter 10.0.0.1:7471"}, h.trace.takeBound())
	})
}

// refuseProvider makes p fail to bind with err, unless that is nil.
func (h *fakeHost) refuseProvider(p verbs.Provider, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.refuse = func(other verbs.Provider, _ netip.AddrPort) error {
		if other == p {
			return err
		}
		return nil
	}
}

func TestSoftwareServesAnAddressThatItsAdapterCannot(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		device := adapter("iwarp", "10.0.0.1")
		h.refuseProvider(device, fmt.Errorf("%w: no driver", verbs.ErrNoDevice))
		b := h.bind(t, "10.0.0.1:7471", device, software("iwarp"))
		device.announce(verbs.LinkChanged)
		advance(time.Minute)
		assert.Equal(t, []string{
			"iwarp/adapter 10.0.0.1:7471: no RDMA device: no driver", "iwarp/software 10.0.0.1:7471",
		}, h.trace.takeBound())

		h.refuseProvider(device, nil)
		device.announce(verbs.DeviceChanged)
		advance(settleDelay)
		assert.Equal(t, []string{"iwarp/adapter 10.0.0.1:7471"}, served(b.Bindings()))
	})
}

func TestAnAdapterKeepsItsAddressThroughAPassingFailure(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		device := adapter("iwarp", "10.0.0.1")
		h.refuseProvider(device, verbs.Transient(verbs.ErrNoDevice))
		b := h.bind(t, "[::]:7471", device, software("iwarp", "10.0.0.1", "10.0.0.2"))
		assert.Equal(t, []string{"iwarp/software 10.0.0.2:7471"}, served(b.Bindings()))

		h.refuseProvider(device, nil)
		advance(rebindInterval)
		assert.Equal(t, []string{"iwarp/adapter 10.0.0.1:7471", "iwarp/software 10.0.0.2:7471"}, served(b.Bindings()))
	})
}

func TestCloseDoesNotWaitForADeviceThatIsSlowToOpen(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		device := adapter("roce", "10.0.0.1")
		b := h.bind(t, "[::]:7471", device)
		b.mu.Lock()
		b.open = func(p verbs.Provider, addr netip.AddrPort) (*fakeSocket, error) {
			time.Sleep(time.Minute)
			return h.open(p, addr)
		}
		b.mu.Unlock()
		device.setAddrs("10.0.0.1", "10.0.0.2", "10.0.0.3")
		device.announce(verbs.AddressChanged)
		advance(settleDelay)

		// Virtual time stands still while a goroutine waits for the Binder's mutex.
		b.beginClose()
		advance(openGrace)
		require.True(t, b.mu.TryLock(), "Close would have to wait")
		b.mu.Unlock()
		b.Close()
		assert.Empty(t, h.openSockets())
		advance(time.Hour)
		assert.Empty(t, h.openSockets(), "the late socket is closed")
	})
}

func TestAddressesThatCannotBeListedAreStillAdvertised(t *testing.T) {
	withHost(t, func(t *testing.T, h *fakeHost) {
		p := newFake("roce", provider.Simulated, "10.0.0.1")
		a := &advertiser{bindings: h.bind(t, "[::]:7471", p).Bindings}
		require.Len(t, a.addresses(), 1)
		p.failListing(syscall.EMFILE)
		advance(2 * addressesLifetime)
		assert.Len(t, a.addresses(), 1)
	})
}
