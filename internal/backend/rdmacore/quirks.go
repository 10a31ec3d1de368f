package rdmacore

import (
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// quirks are the faults and oddities of a device's driver. This is the only
// place that decides which driver has which. The workarounds that take more than
// a line are in quirks_siw.go, quirks_siw_socket.go and quirks_rxe.go.
type quirks struct {
	// driver is for messages. Code elsewhere asks for a quirk, and not for the driver.
	driver driver
	queueQuirks
	memoryQuirks
	// cm is zero except on iWARP.
	cm cmQuirks
	// whyNoFlowLabel says why a flow label does not choose the path, if it does not.
	whyNoFlowLabel string

	// The workarounds in this group are applied to every iWARP device.

	// emptyKey is the remote key for a request of no length. Chelsio refuses 0.
	emptyKey uint32
	// zeroCopySends: see mustSignal.
	zeroCopySends bool
	// connectBlocks: siw makes its TCP connection inside rdma_connect, which takes
	// two minutes if the host is silent. See backgroundConnect.
	connectBlocks bool
	// peerMayMissFirstFrame: an acceptor that is siw may leave the dialer's first
	// frame unread until more bytes follow. See sendWakeup.
	peerMayMissFirstFrame bool

	// siw

	// acceptorSendsEarly: as the acceptor, siw does not wait for the dialer to
	// send first, as RFC 5044 requires. As the dialer, it fails if data is queued
	// behind the MPA reply. See holdLocked.
	acceptorSendsEarly bool
	// grantsRequestedDepth: siw grants the read depth that the dialer asked for,
	// whatever rdma_accept is given.
	grantsRequestedDepth bool
	// slowRevoke: siw checks the key of a Read once, and then lends TCP the pages.
	slowRevoke bool
	// reportsCloseAsError: see statusMeansStreamEnded.
	reportsCloseAsError bool
	// usesKernelSocket: siw runs on a TCP socket that sock_diag can see. That gives
	// a proof of delivery without an empty Read, which ends the connection if the
	// peer is siw and is sending. See kernelSocket.
	usesKernelSocket bool
	// needsPaddingCQ: see createPaddingCQ.
	needsPaddingCQ bool
	// whyNoClass says why the device ignores the traffic class, if it does.
	whyNoClass string

	// rxe

	// retriesForever: see limitRetries.
	retriesForever bool
	// sendsFromOwnNamespace: see checkNamespace.
	sendsFromOwnNamespace bool

	// Both

	// contextBlocksRemoval: the kernel cannot remove rxe or siw while any context
	// is open, even one that is idle. See borrowedContext.
	contextBlocksRemoval bool
}

func quirksOf(iwarp bool, d driver) quirks {
	q := quirks{driver: d, queueQuirks: queueQuirksOf(d), memoryQuirks: memoryQuirksOf(iwarp, d)}
	if !flowLabelChoosesPath(d) {
		q.whyNoFlowLabel = string(d) + " does not derive the UDP source port from it"
	}
	if iwarp {
		q.cm = cmQuirksOf(d)
		q.whyNoFlowLabel = "an iWARP device cannot be given one"
		q.emptyKey = 1
		q.zeroCopySends = true
		q.connectBlocks = true
		q.peerMayMissFirstFrame = true
	}
	switch d {
	case driverSIW:
		q.acceptorSendsEarly = true
		q.grantsRequestedDepth = true
		q.slowRevoke = true
		q.reportsCloseAsError = true
		q.usesKernelSocket = true
		q.needsPaddingCQ = true
		q.whyNoClass = "siw does not mark its packets"
		q.contextBlocksRemoval = true
	case driverRXE:
		q.retriesForever = true
		q.sendsFromOwnNamespace = true
		q.contextBlocksRemoval = true
	}
	q.addLabWorkarounds(iwarp)
	return q
}

// maxIWARPPrivateData is the limit on every iWARP device, because siw counts
// private data in one byte, together with four bytes of MPA's.
const maxIWARPPrivateData = 255 - 4

// slowPostSize is the size from which a post takes long enough that the
// scheduler should be told of it. rxe and siw send the data inside the call.
const slowPostSize = 128 << 10

// zeroCopySize is the size from which siw hands TCP the pages of an unsignaled
// request, and not a copy.
const zeroCopySize = 4096

// mustSignal reports whether a request of length bytes must ask for a completion.
// Otherwise TCP could still be reading its pages after a later completion had
// given the buffer back to its owner.
func (q *quirks) mustSignal(length int) bool { return q.zeroCopySends && length >= zeroCopySize }

// statusMeansStreamEnded reports whether the status of a completion only means
// that the TCP connection has ended. If that happens while siw is sending, it
// reports a fault of its own or of the peer's, even when all has been sent.
func (q *quirks) statusMeansStreamEnded(status uint32) bool {
	return q.reportsCloseAsError && status == ffi.WCLocalOperation
}

// eventMeansStreamEnded is like statusMeansStreamEnded, for an asynchronous event.
func (q *quirks) eventMeansStreamEnded(event uint32) bool {
	return q.reportsCloseAsError && (event == ffi.AsyncQPFatal || event == ffi.AsyncRequestError)
}

// mpaReplyError is for a dial whose device refused the peer's MPA reply. It is
// transient because siw also refuses a good reply if data follows it too closely.
func mpaReplyError() error {
	return verbs.Transient(fmt.Errorf("%w: the device did not accept the peer's MPA reply", verbs.ErrProtocol))
}

// limitRetries returns the retry count to use in place of n, and the reason if it
// differs. Every device takes 7 to mean no limit for a receiver that is not
// ready, but rxe does so for a silent peer too.
func (q *quirks) limitRetries(n int) (limited int, why string) {
	const forever = 7
	if !q.retriesForever || n != forever {
		return n, ""
	}
	return forever - 1, fmt.Sprintf("rxe takes %d to mean for ever, so it is %d", forever, forever-1)
}
