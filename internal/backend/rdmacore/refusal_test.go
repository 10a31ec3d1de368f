package rdmacore

import (
	"errors"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// failIWARPDial returns the error of a dial whose driver reports errno, in the kind of
// event that cma_iw_handler makes of it.
func failIWARPDial(d driver, errno syscall.Errno, data string) error {
	e := event{kind: ffi.EventConnectError, status: -int32(errno), data: []byte(data)}
	switch errno {
	case syscall.ECONNRESET, syscall.ECONNREFUSED:
		e.kind = ffi.EventRejected
	case syscall.ETIMEDOUT:
		e.kind = ffi.EventUnreachable
	}
	h := newHandshake(true, cmQuirksOf(d))
	h.expect(connecting)
	h.handle(e)
	return h.err
}

func TestIWARPRefusals(t *testing.T) {
	for name, test := range map[string]struct {
		driver driver
		errno  syscall.Errno
		data   string
		want   error
	}{
		"siw, rejected":              {driverSIW, syscall.ECONNRESET, "", verbs.ErrRejected},
		"siw, a reply with markers":  {driverSIW, syscall.ECONNREFUSED, "", verbs.ErrProtocol},
		"siw, a bad reply":           {driverSIW, syscall.EINVAL, "", verbs.ErrProtocol},
		"cxgb4, a closed port":       {driverCXGB4, syscall.ECONNRESET, "", verbs.ErrNoListener},
		"cxgb4, rejected":            {driverCXGB4, syscall.ECONNREFUSED, "", verbs.ErrRejected},
		"cxgb4, no neighbour":        {driverCXGB4, syscall.EHOSTUNREACH, "", verbs.ErrUnreachable},
		"cxgb4, a full table":        {driverCXGB4, syscall.ENOMEM, "", verbs.ErrNoQueuePairs},
		"cxgb4, a port in use":       {driverCXGB4, syscall.EADDRINUSE, "", syscall.EADDRINUSE},
		"irdma, a closed port":       {driverIRDMA, syscall.ECONNRESET, "the request's own", verbs.ErrNoListener},
		"irdma, rejected":            {driverIRDMA, syscall.ECONNREFUSED, "", verbs.ErrRejected},
		"qedr, a silent host":        {driverQEDR, syscall.EBUSY, "", verbs.ErrUnreachable},
		"qedr, a closed port":        {driverQEDR, syscall.ECONNRESET, "", verbs.ErrNoListener},
		"erdma, a closed port":       {driverERDMA, syscall.ECONNRESET, "", verbs.ErrNoListener},
		"erdma, rejected":            {driverERDMA, syscall.ECONNRESET, "no", verbs.ErrRejected},
		"erdma, a reply with a CRC":  {driverERDMA, syscall.ECONNREFUSED, "yes", verbs.ErrProtocol},
		"any driver, a silent host":  {driverUnknown, syscall.ETIMEDOUT, "", verbs.ErrUnreachable},
		"any driver, its own defect": {driverUnknown, syscall.EIO, "", syscall.EIO},
	} {
		err := failIWARPDial(test.driver, test.errno, test.data)
		assert.ErrorIs(t, err, test.want, name)
		if reject, ok := errors.AsType[*verbs.RejectError](err); ok {
			assert.Equal(t, test.want == verbs.ErrRejected && test.data != "", len(reject.Data) > 0, name)
		}
	}
}

func TestAFailureInAnEstablishedEventOpensNothing(t *testing.T) {
	h := newHandshake(true, cmQuirksOf(driverQEDR))
	h.expect(accepting)
	h.handle(event{kind: ffi.EventEstablished, status: -int32(syscall.ECONNRESET)})
	_, err := h.await(t.Context())
	assert.ErrorIs(t, err, verbs.ErrDisconnected)
}

func TestResolutionErrorsNameTheirCause(t *testing.T) {
	for _, test := range []struct {
		phase     phase
		errno     syscall.Errno
		want      string
		retryable bool
	}{
		{resolvingAddr, syscall.ETIMEDOUT, "peer unreachable: no answer to ARP", true},
		{resolvingAddr, syscall.ENETUNREACH, "peer unreachable: no route", false},
		{resolvingAddr, syscall.ENODEV, "no RDMA device: no port has a GID", true},
		{resolvingAddr, syscall.ENOMEM, "the kernel has no memory", true},
		{resolvingAddr, libraryFailed, "no RDMA device: librdmacm could not", false},
		{resolvingRoute, syscall.EINVAL, "no RDMA device: the interface's MTU is too small", false},
		{queryingSubnet, syscall.EINVAL, "peer unreachable: the subnet administrator gave no path", false},
		{queryingSubnet, syscall.EAGAIN, "peer unreachable: the port knows no subnet manager", true},
		{queryingSubnet, syscall.ETIMEDOUT, "peer unreachable: no answer from the subnet administrator", true},
	} {
		h := newHandshake(false, cmQuirks{})
		h.expect(test.phase)
		h.handle(event{kind: ffi.EventAddrError, status: -int32(test.errno)})
		h.handle(event{kind: ffi.EventRouteError, status: -int32(test.errno)})
		assert.Regexp(t, "^"+test.want, h.err)
		assert.Equal(t, test.retryable, verbs.Retryable(h.err), test.want)
	}
}

func TestLearnPeerMTU(t *testing.T) {
	peer := netip.MustParseAddr("192.0.2.1")
	t.Cleanup(peerMTUs.Clear)
	rejection := func(reason int, data []byte) error {
		return &verbs.RejectError{Reason: reason, Data: append(data, 0, 0)}
	}
	for _, final := range []error{
		verbs.ErrUnreachable,
		rejection(verbs.RejectApplication, []byte("1024")),
		rejection(verbs.RejectApplication, verbs.MTUData(4096)),
		rejection(verbs.RejectApplication, verbs.MTUData(100)),
	} {
		require.Equal(t, final, learnPeerMTU(final, peer, 4096))
	}
	_, learned := peerMTUs.Get(peer, peerMTUMaxAge)
	require.False(t, learned)

	err := learnPeerMTU(rejection(verbs.RejectApplication, verbs.MTUData(1024)), peer, 4096)
	assert.EqualError(t, err, "connection refused: the MTU is too large: the dialer's is 4096, and the listener's 1024")
	assert.True(t, verbs.Retryable(err))
	mtu, _ := peerMTUs.Get(peer, peerMTUMaxAge)
	assert.Equal(t, 1024, mtu.Bytes())

	assert.True(t, verbs.Retryable(learnPeerMTU(rejection(mad.RejectMTU, nil), peer, 1024)))
	mtu, _ = peerMTUs.Get(peer, peerMTUMaxAge)
	assert.Equal(t, 512, mtu.Bytes())
}
